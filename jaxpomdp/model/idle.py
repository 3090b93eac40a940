"""Terminal states and actions that are not allowed go nowhere, whatever the tables say.

`idle` is the [A, S] mask of those pairs, or None.
"""

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array
from jaxpomdp.model.sparse import Pattern, SparseTransition, sharing


def looped(
    transition: Array | SparseTransition, idle: np.ndarray | None
) -> Array | SparseTransition:
    """A table, traced or not, with self-loops for its idle rows."""
    if idle is None:
        return transition
    if not isinstance(transition, SparseTransition):
        stay = np.eye(idle.shape[1], dtype=bool)
        return transition.__array_namespace__().where(idle[..., None], stay, transition)
    # Entries are numbered from 2, so that the loops' weight of 1 serves as a number too.
    numbers = transition.pattern.matrix(np.arange(2, len(transition.pattern) + 2)).copy()
    numbers = looped_in_place(numbers, idle)
    xp = transition.weights.__array_namespace__()
    weights = xp.concatenate([xp.ones(2, transition.weights.dtype), transition.weights])
    return SparseTransition(weights[numbers.data], Pattern(numbers))


def looped_in_place(matrix: scipy.sparse.csr_array, idle: np.ndarray) -> scipy.sparse.csr_array:
    """The same for an [A x S, S'] matrix, which is reused if each idle row has one entry."""
    for action, mask in enumerate(idle):
        states = np.flatnonzero(mask)
        bounds = matrix.indptr[action * len(mask) :]
        entries = bounds[states]
        if (bounds[states + 1] != entries + 1).any():
            return looped_in_place(_with_one_entry(matrix, idle), idle)
        matrix.indices[entries], matrix.data[entries] = states, 1
    return matrix


def _with_one_entry(matrix: scipy.sparse.csr_array, idle: np.ndarray) -> scipy.sparse.csr_array:
    """A copy in which each idle row has one entry, yet to be filled."""
    indptr = np.zeros_like(matrix.indptr)
    np.subtract(matrix.indptr[1:], matrix.indptr[:-1], out=indptr[1:])
    indptr[1:][idle.ravel()] = 1
    np.cumsum(indptr, out=indptr)
    data, indices = np.empty(indptr[-1], matrix.dtype), np.empty(indptr[-1], matrix.indices.dtype)
    for action, mask in enumerate(idle):
        rows = slice(action * len(mask), (action + 1) * len(mask) + 1)
        old, new = matrix.indptr[rows], indptr[rows]
        kept, placed = (~mask).repeat(np.diff(old)), (~mask).repeat(np.diff(new))
        for source, target in (matrix.data, data), (matrix.indices, indices):
            target[new[0] : new[-1]][placed] = source[old[0] : old[-1]][kept]
    return sharing(data, indices, indptr, matrix.shape)
