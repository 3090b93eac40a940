"""Every (action, signal, state, next state) that has a chance."""

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import ranges
from jaxpomdp.model.exact import Exact


def count_outcomes(exact: Exact) -> int:
    return sum(
        int(np.count_nonzero(likelihood, axis=0)[move.indices].sum())
        for move, likelihood in zip(exact.moves, exact.likelihood, strict=True)
    )


def outcomes(exact: Exact) -> scipy.sparse.coo_array:
    """P(signal, next state | action, state), as [A x Z x S, S']."""
    _, signals, states = exact.likelihood.shape
    parts = []
    for action, move in enumerate(exact.moves):
        reached, seen = (exact.likelihood[action].T > 0).nonzero()
        firsts = reached.searchsorted(np.arange(states + 1))
        entries, sights = ranges(firsts[move.indices], firsts[move.indices + 1])
        sources = np.arange(states).repeat(np.diff(move.indptr))[entries]
        chances = move.data[entries] * exact.likelihood[action][seen, reached][sights]
        parts.append(
            (chances, (action * signals + seen[sights]) * states + sources, reached[sights])
        )
    chances, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return scipy.sparse.coo_array((chances, (rows, columns)), (exact.likelihood.size, states))
