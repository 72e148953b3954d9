"""Everything that needs a GPU, in one command of under ten minutes that leaves a summary and one archive.

It needs the standard library alone, so that it can say what the machine's Python lacks.
"""

from .command import main

__all__ = ["main"]
