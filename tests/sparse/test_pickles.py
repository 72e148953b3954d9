import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._sparse import pickles
from tests.sparse.libraries import D, M, assert_same_matrix, messy, sparse_fixture, stored

library = sparse_fixture()
STORED = Path(__file__).parents[1] / "stored" / "three_plans.pickle"


def reloaded(kind, state):
    plan = object.__new__(kind)
    plan.__setstate__(state)
    return plan


def sealed(state, **changes):
    state = state | changes
    return state | {"checksum": pickles._checksum(state)}


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("name", ["plan_add", "plan_csrgeam2", "plan_csr2csc"])
def test_a_copy_or_a_pickle_is_the_same_plan(library, name, layout):
    matrices = [messy(0, layout, (7, 9), 50), messy(1, "csr", (7, 9), 0)][: 1 if name == "plan_csr2csc" else 2]
    plan, values = getattr(acl_cupy, name)(*map(library.put, matrices)), [library.dense.put(m.data) for m in matrices]
    expected, kind = library.get(plan.matrix(plan(*values))), type(plan.indices)
    others = [copy.copy(plan), copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))]
    del plan
    for other in others:
        assert type(other.indices) is kind
        result = library.get(other.matrix(other(*values)))
        assert_same_matrix(result, expected)
        assert result.indices.dtype == expected.indices.dtype


def test_a_pickle_holds_the_operands_structure_alone():
    a = messy(2, "csr", (100, 100), 1000)
    data = pickle.dumps(acl_cupy.plan_add(a))
    assert len(data) < 4 * (101 + 1000) + 400
    assert a.indices.tobytes() in data
    assert b"acl_cupy._" not in data


def test_plans_that_were_pickled_in_version_1():
    total, pair, columns = pickle.loads(STORED.read_bytes())
    assert total(D.data, M.data, np.float32([16, 32])).tolist() == [3, 32, 7, 16, 3, 8]
    assert pair(D.data, M.data, 1, -1).tolist() == [1, 3, -3, 8]
    assert (columns(D.data).tolist(), columns.indptr.tolist()) == ([2, 1, 4, 8], [0, 1, 1, 4])


def test_a_newer_pickle_is_refused():
    with pytest.raises(ValueError, match="pickled in format 2, and needs a newer acl_cupy"):
        reloaded(acl_cupy.AddPlan, {"version": 2})


def test_any_changed_byte_of_the_structure_is_noticed():
    data = pickle.dumps(acl_cupy.plan_add(D))
    start = data.index(D.indices.tobytes())
    for place in range(start, start + D.indices.nbytes):
        with pytest.raises(ValueError, match="this pickled plan is damaged"):
            pickle.loads(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])


def arrays(pointers, indices):
    return ((np.int32(pointers).tobytes(), np.int32(indices).tobytes()),)


@pytest.mark.parametrize("kind", [acl_cupy.AddPlan, acl_cupy.Csr2cscPlan])
@pytest.mark.parametrize(
    "changes",
    [
        {"arrays": arrays([0, 3, 4], [2, 0, 2**31 - 1, 2])},
        {"arrays": arrays([0, 9, 4], [2, 0, 2, 2])},
        {"arrays": arrays([0, 3, 400], [2, 0, 2, 2])},
        {"arrays": arrays([0, 4], [2, 0, 2, 2])},
        {"arrays": arrays([0, -1], [0, 0]), "layouts": ("coo",)},
        {"arrays": ((b"abc", b""),)},
        {"arrays": (), "layouts": ()},
        {"layouts": ("csr", "csr")},
        {"layouts": ("bsr",)},
        {"shape": (2, 2)},
        {"shape": (2, -3)},
        {"shape": (2, 2**40)},
        {"shape": None},
        {"width": 3},
        {"home": "os"},
        {"flavour": "tensor"},
        {"index_bytes": 2},
        {"version": 0},
    ],
    ids=str,
)
def test_contents_that_match_their_checksum_are_checked_too(kind, changes):
    with pytest.raises(ValueError, match="this pickled plan is damaged"):
        reloaded(kind, sealed(kind(D).__getstate__(), **changes))


@pytest.mark.parametrize("state", [None, {}, {"version": 1}])
def test_a_state_of_another_form_is_refused(state):
    with pytest.raises(ValueError, match="this pickled plan is damaged"):
        reloaded(acl_cupy.Csrgeam2Plan, state)


def test_a_plan_from_a_gpu_loads_where_there_is_none(device):
    plan = reloaded(acl_cupy.AddPlan, sealed(acl_cupy.plan_add(M).__getstate__(), home="cupy"))
    assert isinstance(plan.indices, np.ndarray) == (device.name == "emulator")
    assert plan.indices.tolist() == [0, 2, 1]


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csr_array])
def test_a_pickle_remembers_the_class_of_its_matrices(kind):
    plan = pickle.loads(pickle.dumps(acl_cupy.plan_add(kind(M))))
    assert type(plan.matrix(M.data)) is kind


def test_wide_indices_stay_wide():
    plan = acl_cupy.plan_add(stored("csr", M.shape, M.indptr, M.indices, M.data, "i8"))
    assert pickle.loads(pickle.dumps(plan)).indptr.dtype == np.int64
