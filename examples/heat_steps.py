"""Steps the heat equation by backward Euler, (M + dt K) u' = M u, with a step that keeps growing.

The matrix changes at every step, but its pattern never does. A plan finds the pattern once, and each step then
rewrites the values in place with one launch.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

import acl_cupy


def square_plate(side: int) -> tuple[sp.csr_array, sp.csr_array]:
    """The lumped mass matrix and the stiffness matrix of a unit square whose edge is held at zero."""
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.eye_array(side**2, format="csr") / (side + 1) ** 2, sp.csr_array(sp.kronsum(line, line))


def cool(mass: sp.csr_array, stiffness: sp.csr_array, heat: np.ndarray, steps: np.ndarray) -> np.ndarray:
    plan = acl_cupy.plan_csrgeam2(mass, stiffness)
    system = plan.matrix(np.empty(plan.nnz))
    for dt in steps:
        plan(mass.data, stiffness.data, beta=dt, out=system.data)
        heat, _ = cg(system, mass @ heat, x0=heat, rtol=1e-10)
    return heat


def main() -> None:
    side, steps = 31, 1e-4 * 1.1 ** np.arange(30)
    wave = np.sin(np.pi * np.arange(1, side + 1) / (side + 1))
    heat = cool(*square_plate(side), np.outer(wave, wave).ravel(), steps)
    print(f"peak after {len(steps)} steps: {heat.max():.2f}")
    print(f"peak of the exact solution: {np.exp(-2 * np.pi**2 * steps.sum()):.2f}")


if __name__ == "__main__":
    main()
