"""Least squares with no negative unknown, by Lawson and Hanson's method.

SciPy has it too, but is too large a dependency for a system of ten unknowns.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TINY = 1e-9  # Added to the diagonal, so that two columns may be the same.
_ROUNDS_FOR_AN_UNKNOWN = 3  # It takes about one, but rounding could make it go in a circle.


def solve_nonnegative(gram: Floats, wanted: Floats, allowed: NDArray[np.bool_]) -> Floats:
    """For Ax = b, `gram` is AᵀA and `wanted` is Aᵀb. Unknowns that are not `allowed` stay zero."""
    allowed = allowed & (np.diag(gram) > 0)
    scale = np.sqrt(np.where(allowed, np.diag(gram), 1))
    gram, wanted = gram / np.outer(scale, scale) + _TINY * np.eye(len(scale)), wanted / scale
    found = np.zeros(len(wanted))
    for _ in range(_ROUNDS_FOR_AN_UNKNOWN * len(wanted)):
        gains = np.where(allowed & (found == 0), wanted - gram @ found, 0)
        if gains.max() <= 0:
            break
        free = found > 0
        free[gains.argmax()] = True
        found = _improved(gram, wanted, found, free)
    return found / scale


def _improved(gram: Floats, wanted: Floats, start: Floats, free: NDArray[np.bool_]) -> Floats:
    """Moves toward the best values of the free unknowns. One that reaches zero stays there."""
    while True:
        best = np.zeros(len(wanted))
        best[free] = np.linalg.solve(gram[np.ix_(free, free)], wanted[free])
        if not (negative := np.flatnonzero(best < 0)).size:
            return best
        shares = start[negative] / (start - best)[negative]
        start = np.maximum(start + shares.min() * (best - start), 0)
        free[negative[shares.argmin()]] = False
