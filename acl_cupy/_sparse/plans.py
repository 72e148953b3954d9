"""Plans: the structural work done once, for sparse matrices in which only the values change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from .._core.interop import is_tensor, untraced
from .._core.interop.context import Dense
from . import pickles, sorting
from .api import checked_factors, count_terms
from .libraries.lookup import with_every_place
from .operands import Operands, describe, numbered
from .structures.permutation import Permutation
from .structures.summation import Summation


class _SparsePlan:
    """A plan is a view of a structure that never changes, so copies share it."""

    _structure: Any

    @untraced
    def _make(self, *matrices: Any) -> None:
        names = self._operand_names(len(matrices))
        matrices = tuple(map(sorting.in_coo_order, names, map(with_every_place, matrices)))
        self._adopt(self._structure_of(describe(names, matrices, reads_values=False)))

    def _adopt(self, structure: Any) -> None:
        self._structure = structure
        self._pointers, self._empty_tensor = structure.pointers.shape[0], structure.empty_gpu_tensor()
        on_host = ("pointers", "indices") if structure.home.on_host else ()
        self._on_host = {name: structure.copy_of(name) for name in on_host}  # so that reading them need not wait

    @staticmethod
    def _operand_names(count: int) -> tuple[str, ...]:
        raise NotImplementedError

    @staticmethod
    def _structure_of(operands: Operands) -> Any:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, int]:
        """The result's shape."""
        return self._structure.shape

    @property
    def nnz(self) -> int:
        """The result's number of entries."""
        return self._structure.entries

    @property
    def indptr(self) -> Any:
        """A new copy of the result's pointers, in the operands' library, with no wait."""
        return self._index_array("pointers")

    @property
    def indices(self) -> Any:
        """A new copy of the result's indices, in the operands' library, with no wait."""
        return self._index_array("indices")

    def _index_array(self, name: str) -> Any:
        """`torch.compile` traces the routes that end in a tensor or a NumPy array."""
        if self._empty_tensor is not None:
            import acl_cupy._sparse.torch.plans as of_tensors

            length = self._pointers if name == "pointers" else self._structure.entries
            return of_tensors.planned_indices(self._empty_tensor, self._structure.key, name, length)
        original = self._on_host.get(name)
        if original is None:
            return self._fetch(name)
        return original.clone() if is_tensor(original) else original.copy()

    @untraced
    def _fetch(self, name: str) -> Any:
        if not self._structure.home.on_host:
            return self._structure.copy_of(name)
        self._on_host[name] = self._structure.copy_of(name)
        return self._index_array(name)

    @untraced
    def matrix(self, values: Any) -> Any:
        """The result as a sparse matrix. Device data is not waited for, and PyTorch can differentiate it.

        Args:
            values: The `nnz` values that the plan gives, or any others. A tensor is contiguous, and may have features.

        Returns:
            A matrix of the values' library: SciPy for NumPy's. It shares `values` and has index arrays of its own. It
            is flagged canonical if it is. For PyTorch, a transpose with duplicates or unsorted indices is made
            canonical, in values of its own, so call this again for each set of values.

        Raises:
            TypeError: `values` is not a NumPy, CuPy or PyTorch array.
            ValueError: It has another length, is on another GPU, or is a tensor that a matrix cannot share.
        """
        if is_tensor(values):
            import acl_cupy._sparse.torch.matrices as of_tensors

            return of_tensors.planned_matrix(self._structure, values)
        return self._structure.matrix(values)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state_of(self._structure)

    def __setstate__(self, state: Any) -> None:
        self._adopt(pickles.restore(state, self._operand_names, self._structure_of))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for a {self.shape[0]} x {self.shape[1]} result with {self.nnz} entries>"


class AddPlan(_SparsePlan):
    """Made by `plan_add`. `indptr`, `indices`, `shape` and `nnz` describe the sum, which is canonical CSR."""

    __module__ = "acl_cupy"  # as pickles name it

    def __init__(self, *matrices: Any) -> None:
        count_terms("plan_add", matrices)
        self._make(*matrices)

    @staticmethod
    def _operand_names(count: int) -> tuple[str, ...]:
        return numbered("matrices", count)

    @staticmethod
    def _structure_of(operands: Operands) -> Summation:
        terms = len(operands.names)
        return Summation(operands, numbered("values", terms), numbered("factors", terms), None)

    def __call__(self, *values: Dense, factors: Iterable[Any] | None = None, out: Dense | None = None) -> Dense:
        """The values of `add(*matrices, factors=factors)`, had the matrices these values. One launch, and no wait.

        Args:
            values: For each matrix its values in stored order, as an array of shape `(nnz,)` or `(nnz, *features)`.
            factors: As for `add`.
            out: An array of the result's shape and type to write. It shares no memory with the other arguments.

        Returns:
            `out`, or a new array of the values' library, of shape `(plan.nnz, *features)` and of the type `add` gives.

        Raises:
            TypeError: There are too many or too few arrays, their libraries differ, or a type is wrong.
            ValueError: A shape is wrong, `out` overlaps an argument, or `out` is given where a gradient is needed.
        """
        terms = len(self._structure.stored)
        if len(values) != terms:
            raise TypeError(f"the plan takes the values of each of its {terms} matrices, but got {len(values)} arrays")
        return _sum(self._structure, values, checked_factors(factors, terms), out)


class Csrgeam2Plan(_SparsePlan):
    """Made by `plan_csrgeam2`. `indptr`, `indices`, `shape` and `nnz` describe the sum, which is canonical CSR."""

    __module__ = "acl_cupy"

    def __init__(self, a: Any, b: Any) -> None:
        self._make(a, b)

    @staticmethod
    def _operand_names(count: int) -> tuple[str, ...]:
        return "a", "b"

    @staticmethod
    def _structure_of(operands: Operands) -> Summation:
        return Summation(operands, ("a_values", "b_values"), ("alpha", "beta"), "floating")

    def __call__(
        self, a_values: Dense, b_values: Dense, alpha: Any = 1, beta: Any = 1, out: Dense | None = None
    ) -> Dense:
        """The values of `csrgeam2(a, b, alpha, beta)`, had the matrices these values. One launch, and no wait.

        Args:
            a_values, b_values: Each matrix's values in stored order, of shape `(nnz,)` or `(nnz, *features)`.
            alpha, beta: As for `csrgeam2`.
            out: An array of the result's shape and type to write. It shares no memory with the other arguments.

        Returns:
            `out`, or a new array of the values' library, of shape `(plan.nnz, *features)` and of `csrgeam2`'s type.

        Raises:
            TypeError: The libraries differ, or a type is wrong.
            ValueError: A shape is wrong, `out` overlaps an argument, or `out` is given where a gradient is needed.
        """
        return _sum(self._structure, (a_values, b_values), (alpha, beta), out)


class Csr2cscPlan(_SparsePlan):
    """Made by `plan_csr2csc`. `indptr`, `indices`, `shape` and `nnz` describe the CSC matrix, with any duplicates."""

    __module__ = "acl_cupy"

    def __init__(self, a: Any) -> None:
        self._make(a)

    @staticmethod
    def _operand_names(count: int) -> tuple[str, ...]:
        return ("a",)

    @staticmethod
    def _structure_of(operands: Operands) -> Permutation:
        return Permutation(operands)

    @property
    def permutation(self) -> Any:
        """For each entry of the result, its place among the operand's: `plan(values)` is `values[permutation]`.

        It is a copy, like `indices`. For operands on the host, its first use waits.
        """
        return self._index_array("sources")

    def __call__(self, values: Dense, out: Dense | None = None) -> Dense:
        """The values in the CSC matrix's order. One launch, and no wait.

        Args:
            values: The operand's values in stored order, of shape `(nnz,)` or `(nnz, *features)`, and of any type of
                1 to 16 bytes.
            out: An array of that shape and type to write. It shares no memory with `values`.

        Returns:
            `out`, or a new array like `values`.

        Raises:
            TypeError: The libraries differ, or a type is wrong.
            ValueError: A shape is wrong, `out` overlaps `values`, or `out` is given where a gradient is needed.
        """
        if is_tensor(values):
            import acl_cupy._sparse.torch.plans as of_tensors

            return of_tensors.planned_permute(self._structure, values, out)
        return self._structure.apply_untraced(values, out)


def _sum(structure: Summation, values: Sequence[Any], factors: Sequence[Any] | None, out: Any) -> Any:
    if is_tensor(values[0]):
        import acl_cupy._sparse.torch.plans as of_tensors

        return of_tensors.planned_sum(structure, values, factors, out)
    return structure.apply_untraced(values, factors, out)


def plan_add(*matrices: Any) -> AddPlan:
    """Works out the structure of `add(*matrices)` once. With one matrix of triplets, it is finite-element assembly.

    Args:
        matrices: As for `add`. Only their patterns are read, so tensors may require gradients. The stored order of a
            matrix that is not CSR, CSC or COO is that of its COO form, but with a DIA matrix's zeros.

    Returns:
        A plan. `plan(*values)` gives the sum's values, and `plan.matrix` makes them a matrix. It can be copied and
        pickled.

    Raises:
        TypeError: There is no matrix, or the libraries differ.
        ValueError: The shapes differ, or an index is out of place.

    >>> import acl_cupy, numpy, scipy.sparse
    >>> plan = acl_cupy.plan_add(scipy.sparse.coo_array(([0, 0, 0], ([1, 0, 1], [0, 1, 0]))))
    >>> plan.matrix(plan(numpy.array([1.0, 2.0, 4.0]))).toarray().tolist()
    [[0.0, 2.0], [5.0, 0.0]]
    """
    return AddPlan(*matrices)


def plan_csrgeam2(a: Any, b: Any) -> Csrgeam2Plan:
    """Works out the structure of `csrgeam2(a, b)` once.

    Args:
        a, b: As for `plan_add`.

    Returns:
        A plan. `plan(a_values, b_values, alpha, beta)` gives the sum's values, in `csrgeam2`'s type.

    Raises:
        TypeError, ValueError: As `plan_add` does.

    >>> import acl_cupy, scipy.sparse
    >>> mass, stiffness = scipy.sparse.eye_array(2, format="csr"), scipy.sparse.csr_array([[2.0, -1.0], [0.0, 2.0]])
    >>> plan = acl_cupy.plan_csrgeam2(mass, stiffness)
    >>> plan(mass.data, stiffness.data, beta=0.5).tolist(), plan.indices.tolist()
    ([2.0, -0.5, 2.0], [0, 1, 1])
    """
    return Csrgeam2Plan(a, b)


def plan_csr2csc(a: Any) -> Csr2cscPlan:
    """Works out the structure of `csr2csc(a)`, and so of `transpose(a)`, once.

    Args:
        a: A sparse matrix, as for `plan_add`.

    Returns:
        A plan. `plan(values)` gives the values by columns, and `plan.matrix` makes them a CSC matrix.

    Raises:
        TypeError: `a` is not sparse.
        ValueError: Its arrays do not fit its shape, or an index is out of place.

    >>> import acl_cupy, numpy, scipy.sparse
    >>> plan = acl_cupy.plan_csr2csc(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
    >>> plan(numpy.array([10, 20, 30])).tolist(), plan.permutation.tolist()
    ([10, 30, 20], [0, 2, 1])
    """
    return Csr2cscPlan(a)
