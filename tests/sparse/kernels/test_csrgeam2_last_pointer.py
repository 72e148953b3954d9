import numpy as np

from acl_cupy._core.program import Program
from acl_cupy._sparse.kernels import csrgeam2
from acl_cupy._sparse.kernels.merge_path import SumTuning
from tests.memory import DeviceArray, junk


def test_only_the_last_block_touches_the_last_pointer(stream):
    """With a short last pointer, the middle stripe ends every row. Its block would race with the last one's -1."""
    counts = DeviceArray(stream, np.uint32([[5, 0], [3, 2], [0, 2]]))
    pointers, total, p = DeviceArray(stream, np.int32([0, 1, 3])), junk(stream, (), "i4"), Program(stream.card)
    results = {"pointers": pointers.address, "base": 0, "total": total.address, "has_long_row": None}
    p.launch(csrgeam2.OFFSET_ROWS.variant(SumTuning()), 3, counts=counts.address, rows=2, **results)
    p.run(stream, 0)
    assert pointers.get().tolist() == [0, 6, 3]
