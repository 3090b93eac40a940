"""Signals: an observation together with just enough of the observed state to tell which it is.

Observed states that one (observed state, action) can lead to get different colours, and
signal = colour x Z + observation. A belief inside one observed state then stays inside one after
any action and signal, so code that plans over signals needs to know nothing of observed states.
"""

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array
from jaxpomdp.model.limits import check_entries
from jaxpomdp.model.sparse import Pattern


def joined(patterns: list[Pattern]) -> Pattern:
    """The moves that any of these has."""
    if len(patterns) == 1:
        return patterns[0]
    return Pattern(sum(pattern.matrix(np.ones(len(pattern))) for pattern in set(patterns)))


def colouring(pattern: Pattern, observed: np.ndarray, observations: int) -> np.ndarray | None:
    """[S] the colour of each state's observed state, or None if one colour is enough.

    In index order, each observed state takes the lowest colour that no earlier rival has. Saved
    policies depend on this rule.
    """
    count = int(observed.max()) + 1
    forks = [_forks(move, observed, count) for move in pattern.by_action()]
    if not any(fork is not None for fork in forks):
        return None
    together = scipy.sparse.vstack([fork for fork in forks if fork is not None], format="csr")
    least_colours = int(np.diff(together.indptr).max())
    check_entries("signal", pattern.num_actions * len(observed) * observations * least_colours)
    earlier_rivals = scipy.sparse.tril(together.T @ together, k=-1, format="csr")
    bounds, colours = earlier_rivals.indptr, np.zeros(count, np.int32)
    for label in np.flatnonzero(np.diff(bounds)).tolist():
        taken = colours[earlier_rivals.indices[bounds[label] : bounds[label + 1]]]
        colours[label] = np.bincount(taken, minlength=len(taken) + 1).argmin()
    return colours[observed]


def _forks(
    move: tuple[np.ndarray, np.ndarray], observed: np.ndarray, count: int
) -> scipy.sparse.csr_array | None:
    """[X, X'] where one action leads from those observed states that it can leave several ways."""
    bounds, reached = move
    # No row is empty, so as many entries as rows means one in each.
    sources = observed if len(reached) == len(observed) else observed.repeat(np.diff(bounds))
    targets, usual = observed.take(reached), np.zeros(count, np.int32)
    usual[sources] = targets
    is_unusual = usual.take(sources) != targets
    if not is_unusual.any():
        return None
    sources, targets = sources[is_unusual], targets[is_unusual]
    pairs = np.tile(sources, 2), np.concatenate([targets, usual[sources]])
    return scipy.sparse.csr_array((np.ones(2 * len(sources), bool), pairs), (count, count))


def num_colours(colours: np.ndarray | None) -> int:
    return 1 if colours is None else int(colours.max()) + 1


def over_signals(likelihood: Array, colours: np.ndarray | None) -> Array:
    """[A, Z, S'] to [A, Z', S']."""
    if colours is None:
        return likelihood
    actions, _, states = likelihood.shape
    check_entries("signal", likelihood.size * num_colours(colours))
    has_colour = colours == np.arange(num_colours(colours))[:, None]  # [C, S']
    return (likelihood[:, None] * has_colour[:, None]).reshape(actions, -1, states)
