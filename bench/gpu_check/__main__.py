import signal
import sys

from . import main

# Any of these stops the steps too. A background job ignores SIGINT, and its children would inherit that.
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.default_int_handler)
sys.exit(main())
