"""The best node's action at one belief after another, without reading most of the vectors.

Similar vectors of one action form a group, whose largest entries make a *roof*. No member beats
its roof at any belief, so only the groups whose roofs reach a known score have to be read.
"""

import weakref

import numpy as np

from jaxpomdp.arrays import grouped
from jaxpomdp.policy.graph import PolicyGraph

_GROUP = 16
# Below this many entries a plain product is as quick. Above it, sorting them takes seconds.
_FEWEST_ENTRIES, _MOST_ENTRIES = 1 << 16, 1 << 25
_made: "weakref.WeakKeyDictionary[PolicyGraph, Shortlist]" = weakref.WeakKeyDictionary()


class Shortlist:
    """Float32 narrows the choice, with a margin for its rounding, and float64 makes it."""

    def __init__(self, vectors: np.ndarray, actions: np.ndarray) -> None:
        self._vectors, self._actions = vectors, actions
        centred = vectors - vectors.mean(axis=0)
        centred /= max(centred.max(), -centred.min()) or 1
        rough = centred.astype(np.float32)
        groups = [group for _, nodes in grouped(actions) for group in _halved(rough, nodes)]
        self._nodes = np.stack(groups)  # [G, 16]
        self._members = rough[self._nodes]  # [G, 16, S]
        self._roofs, self._roof_actions = self._members.max(axis=1), actions[self._nodes[:, 0]]
        # Entries are at most 1 in size and weights sum to 1. Each of two scores is then off by at
        # most half an epsilon for each state, and for rounding either factor.
        self._margin = np.float32(vectors.shape[1] + 8) * np.finfo(np.float32).eps

    @classmethod
    def of(cls, policy: object) -> "Shortlist | None":
        """For a graph of one block on the host, if it is of a size to gain. It is made once."""
        if type(policy) is not PolicyGraph:
            return None
        count, states = policy.shape
        if count < 8 * _GROUP or not _FEWEST_ENTRIES <= count * states <= _MOST_ENTRIES:
            return None
        if policy not in _made:
            _made[policy] = cls(np.asarray(policy.vectors, float), np.asarray(policy.actions))
        return _made[policy]

    def action(self, belief: np.ndarray) -> np.integer:
        """For an [S] belief that is known to be one."""
        weights = belief.astype(np.float32)
        roofs = self._roofs.dot(weights)
        first = roofs.argmax()
        scores = self._members[first].dot(weights)
        (groups,) = (roofs >= scores[scores.argmax()] - self._margin).nonzero()
        if not np.count_nonzero(self._roof_actions[groups] != self._roof_actions[first]):
            return self._roof_actions[first]
        members, nodes = self._members, self._nodes
        if 3 * len(groups) < len(nodes):  # or copying them out would cost more than it saves
            members, nodes = members.take(groups, axis=0), nodes.take(groups, axis=0)
        scores = members.reshape(-1, len(weights)).dot(weights)
        close = nodes.ravel()[scores >= scores[scores.argmax()] - self._margin]
        close.sort()  # ties go to the earliest node
        return self._actions[close[self._vectors.take(close, axis=0).dot(belief).argmax()]]


def _halved(vectors: np.ndarray, nodes: np.ndarray) -> list[np.ndarray]:
    """These nodes in full groups, by cuts across the direction in which they differ most."""
    if len(nodes) <= _GROUP:
        return [np.resize(nodes, _GROUP)]
    offsets = vectors[nodes]
    offsets -= offsets.mean(axis=0)
    along = offsets @ offsets[np.einsum("ns,ns->n", offsets, offsets).argmax()]
    along = offsets @ (along @ offsets)  # one step of power iteration
    del offsets
    ordered, cut = nodes[along.argsort()], _GROUP * (-(-len(nodes) // _GROUP) // 2)
    return _halved(vectors, ordered[:cut]) + _halved(vectors, ordered[cut:])
