"""Almost-sure objectives on an MDP, which depend only on what can follow each action."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.almost_sure.search import (
    adjacency,
    distinct,
    pieces,
    run_starts,
    spans,
    strong_components,
)
from jaxpomdp.model import Model, Names, require_model
from jaxpomdp.model.structure import checked_priorities, subset


class Region(NamedTuple):
    """Where an objective can be met with probability 1, and a memoryless strategy that does."""

    winning: np.ndarray  # [N] bool
    actions: np.ndarray  # [N], or -1 where it is not winning


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """N nodes. A *choice* is an action at a node, and a *link* one of its outcomes.

    Each objective gives a region: `winning`, [N] bool, is exactly where it can be met with
    probability 1, and `actions`, [N], is a memoryless strategy that does so, or -1.
    """

    nodes: Names
    owners: np.ndarray  # [C] the node of each choice, rising
    actions: np.ndarray  # [C]
    bounds: np.ndarray  # [C + 1] of each choice's links
    targets: np.ndarray  # [E]

    @staticmethod
    def of(model: Model) -> "MDP":
        """The model with its states in full view."""
        require_model(model)
        model.require_one_stage()
        shape = model.num_states, model.num_actions
        allowed = np.ones(shape, bool) if model.allowed is None else model.allowed.T
        states, actions = allowed.nonzero()
        rows = model.exact.transition[actions * model.num_states + states]
        return MDP(model.states, states, actions, rows.indptr, rows.indices)

    def __len__(self) -> int:
        return len(self.nodes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nodes={len(self)}, links={len(self.targets)})"

    def successors(self, node: int | str, action: int) -> np.ndarray:
        """The nodes that can follow; none if the action is not allowed."""
        own = np.arange(*self.owners.searchsorted(self.nodes.index(node) + np.arange(2)))
        return distinct(self.targets[spans(self.bounds, own[self.actions[own] == action])[1]])

    def avoid(self, nodes: Any) -> Region:
        """Never visit these nodes: names, indices or a mask."""
        inside, live = self.staying(~subset("avoid", nodes, self.nodes))
        return self._region(inside, self.first_choices(live))

    def reach(self, nodes: Any) -> Region:
        """Visit one of these nodes."""
        goal = subset("reach", nodes, self.nodes)
        winning, choices = self._reaching(goal)
        anything = self.first_choices(np.ones(len(self.owners), bool))
        return self._region(winning, np.where(goal, anything, choices))

    def buchi(self, nodes: Any) -> Region:
        """Visit these nodes infinitely often."""
        return self.parity(1 + subset("buchi", nodes, self.nodes))

    def cobuchi(self, nodes: Any) -> Region:
        """Visit these nodes only finitely often."""
        return self.parity(0 + subset("cobuchi", nodes, self.nodes))

    def parity(self, priorities: Any) -> Region:
        """Make the largest of the [N] priorities that recurs an even one."""
        ranks = normalised(checked_priorities(priorities, self.nodes))
        kept, choices = np.zeros(len(self), bool), np.full(len(self), -1)
        for even in range(ranks.max() // 2 * 2, ranks.min() - 1, -2):
            inside, live = self._end_components((ranks <= even) & ~kept)
            goal = inside & (ranks == even)
            good, nearer = self._approaching(goal, live)  # the components that hold such a node
            choices[good] = np.where(goal, self.first_choices(live), nearer)[good]
            kept |= good
        winning, nearer = self._reaching(kept)
        return self._region(winning, np.where(kept, choices, nearer))

    def _region(self, winning: np.ndarray, choices: np.ndarray) -> Region:
        return Region(winning, np.where(winning & (choices >= 0), self.actions[choices], -1))

    def first_choices(self, live: np.ndarray) -> np.ndarray:
        """[N] each node's first choice in a [C] mask, or -1."""
        firsts, listed = np.full(len(self), -1), np.flatnonzero(live)
        listed = listed[run_starts(self.owners[listed])]
        firsts[self.owners[listed]] = listed
        return firsts

    @functools.cached_property
    def incoming(self) -> scipy.sparse.csc_array:
        """[C, N], holding the index of each link."""
        parts = np.arange(len(self.targets), dtype=np.int32), self.targets, self.bounds
        return scipy.sparse.csr_array(parts, (len(self.owners), len(self))).tocsc()

    def _into(self, nodes: np.ndarray, live: np.ndarray) -> np.ndarray:
        """The live choices that can lead to these nodes, rising."""
        bounds, found = self.incoming.indptr, []
        for piece in pieces(bounds[nodes + 1] - bounds[nodes]):
            choices = self.incoming.indices[spans(bounds, nodes[piece])[1]]
            found.append(choices[live[choices]])
        return distinct(np.concatenate(found))

    def staying(
        self, inside: np.ndarray, live: Any = True, exempt: Any = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The [N] part of `inside` that `live` choices can stay in, and the [C] ones that do.

        An `exempt` node needs no choice.
        """
        live = inside[self.owners] & live
        left = np.bincount(self.owners[live], minlength=len(self)) + exempt
        gone = np.flatnonzero(left == 0)
        while len(gone):
            lost = self._into(gone, live)
            live[lost], owners = False, self.owners[lost]
            np.subtract.at(left, owners, 1)
            gone = distinct(owners[left[owners] == 0])
        return left > 0, live

    def _approaching(self, goal: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The [N] nodes with a path of live choices to `goal`, and the first choice on each."""
        reached, choices, frontier = goal.copy(), np.full(len(self), -1), np.flatnonzero(goal)
        while len(frontier):
            found = self._into(frontier, live)
            found = found[~reached[self.owners[found]]]
            found = found[run_starts(self.owners[found])]
            frontier = self.owners[found]
            reached[frontier], choices[frontier] = True, found
        return reached, choices

    def _reaching(self, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside, live = np.ones(len(self), bool), np.ones(len(self.owners), bool)
        while True:
            reached, choices = self._approaching(goal, live)
            if np.array_equal(reached, inside):
                return inside, choices
            inside, live = self.staying(reached, live, goal)

    def graph(self, live: np.ndarray) -> scipy.sparse.csr_array:
        """[N, N] the links of these choices."""
        sizes = np.diff(self.bounds)
        sources = self.owners[live].repeat(sizes[live])
        return adjacency(sources, self.targets[live.repeat(sizes)], len(self))

    def _end_components(self, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The [N] nodes and [C] choices of the maximal end components within `inside`."""
        inside, live = self.staying(inside)
        while live.any():
            parts = strong_components(self.graph(live))
            strays = parts[self.targets] != parts[self.owners].repeat(np.diff(self.bounds))
            leaving = live & np.logical_or.reduceat(strays, self.bounds[:-1])
            if not leaving.any():
                break
            inside, live = self.staying(inside, live & ~leaving)
        return inside, live


def normalised(priorities: np.ndarray) -> np.ndarray:
    """The smallest priorities that every run judges alike: {4, 5, 12} become {0, 1, 2}."""
    levels = distinct(priorities)
    ranks = (np.diff(levels, prepend=0) % 2).cumsum()
    return ranks[levels.searchsorted(priorities)]
