"""The one lock for the library's own tables and for the emulator.

A fork waits for it, so a child inherits neither a held lock nor a half-made change. Several locks would need an order.
"""

import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
