"""Operands in blocks. Each function here builds a Dask graph whose tasks call the eager function that it is given.

The array API imports this package, and so Dask, when the first Dask array arrives.
"""

from .columns import in_column_blocks
from .dots import blockwise_dot
from .sparse import blockwise

__all__ = ["blockwise", "blockwise_dot", "in_column_blocks"]
