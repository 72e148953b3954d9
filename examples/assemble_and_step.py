"""Assembles a damped membrane with scikit-fem, and steps it in time by Newmark's method.

scikit-fem gives each matrix as element triplets, with many entries at each place. `tocsr` sums them. Every step then
solves with M + a C + b K, whose factors change with the step and whose pattern does not, so one plan serves them all.
The conjugate gradients take their dot products from this library too.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.helpers import dot, grad

import acl_cupy

FORMS = {
    "mass": lambda u, v, w: u * v,
    "damping": lambda u, v, w: 4 * (w.x[0] > 0.5) * u * v,  # only the right half is damped
    "stiffness": lambda u, v, w: dot(grad(u), grad(v)),
}


def assemble(basis: Any, form: Any) -> sp.csr_array:
    """The matrix of the nodes inside the membrane, whose edge is held at zero."""
    triplets, inside = skfem.BilinearForm(form).elemental(basis), basis.complement_dofs(basis.get_dofs())
    matrix = acl_cupy.tocsr(sp.coo_array((triplets.data, tuple(triplets.indices)), shape=triplets.shape))
    return matrix[inside][:, inside]


def conjugate_gradients(matrix: sp.csr_array, right: np.ndarray, tolerance: float = 1e-10) -> np.ndarray:
    solution, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    square = acl_cupy.dot(residual, residual)
    enough = tolerance**2 * square
    while square > enough:
        image = matrix @ direction
        length = square / acl_cupy.dot(direction, image)
        solution += length * direction
        residual -= length * image
        previous, square = square, acl_cupy.dot(residual, residual)
        direction = residual + square / previous * direction
    return solution


def vibrate(mass: Any, damping: Any, stiffness: Any, height: np.ndarray, steps: np.ndarray) -> tuple[Any, Any]:
    """The heights and velocities after the membrane is let go from rest."""
    plan = acl_cupy.plan_add(mass, damping, stiffness)
    system = plan.matrix(np.empty(plan.nnz))
    velocity, acceleration = np.zeros_like(height), conjugate_gradients(mass, -(stiffness @ height))
    for dt in steps:
        plan(mass.data, damping.data, stiffness.data, factors=(1, dt / 2, dt**2 / 4), out=system.data)
        height, velocity = height + dt * velocity + dt**2 / 4 * acceleration, velocity + dt / 2 * acceleration
        acceleration = conjugate_gradients(system, -(damping @ velocity + stiffness @ height))
        height, velocity = height + dt**2 / 4 * acceleration, velocity + dt / 2 * acceleration
    return height, velocity


def energy(mass: Any, stiffness: Any, height: np.ndarray, velocity: np.ndarray) -> float:
    return float(acl_cupy.dot(velocity, mass @ velocity) + acl_cupy.dot(height, stiffness @ height)) / 2


def main() -> None:
    basis = skfem.Basis(skfem.MeshTri().refined(4), skfem.ElementTriP1())
    mass, damping, stiffness = (assemble(basis, form) for form in FORMS.values())
    x, y = basis.doflocs[:, basis.complement_dofs(basis.get_dofs())]
    height, steps = np.sin(np.pi * x) * np.sin(np.pi * y), 0.01 * 1.1 ** np.arange(20)
    before = energy(mass, stiffness, height, np.zeros_like(height))
    after = energy(mass, stiffness, *vibrate(mass, damping, stiffness, height, steps))
    print(f"{basis.nelems} triangles and {len(height)} unknowns")
    print(f"energy: {before:.3f} at first, and {after:.3f} after {len(steps)} steps")


if __name__ == "__main__":
    main()
