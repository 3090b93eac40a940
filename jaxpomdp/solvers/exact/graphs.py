"""A finite-state controller while it is being improved, and the ways to make it smaller."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import summed_by
from jaxpomdp.model.blocks import Blocks, Layout, Points
from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.policy.evaluation import Evaluation
from jaxpomdp.policy.nodes import Nodes, reachable, renumbered
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.envelopes import Envelope, nearest
from jaxpomdp.solvers.exact.plans import Plans
from jaxpomdp.solvers.exact.pruning import prune

_MOST_PASSES = 400


class Graph(NamedTuple):
    """Closed, oldest node first. Its value function is that of the roots; the other nodes are
    there because links lead to them."""

    layout: Layout
    nodes: Nodes
    roots: np.ndarray  # [R] in order of block
    witnesses: np.ndarray  # [R, W]

    @classmethod
    def of(cls, nodes: Nodes, layout: Layout) -> "Graph":
        roots = nodes.blocks.argsort(kind="stable")
        return cls(layout, nodes, roots, Envelope.unwitnessed(nodes.only(roots), layout).witnesses)

    @property
    def size(self) -> int:
        return len(self.nodes.actions)

    @property
    def top(self) -> Envelope:
        return Envelope(self.nodes.only(self.roots), self.witnesses)

    def grown(self, new: Envelope) -> "Graph":
        """With new roots, whose links number the present ones."""
        linked = new.nodes._replace(links=renumbered(new.nodes.links, self.roots))
        nodes = Nodes(*map(np.concatenate, zip(self.nodes, linked, strict=True)))
        return Graph(self.layout, nodes, np.arange(self.size, len(nodes.actions)), new.witnesses)

    def with_roots_of(self, earlier: "Graph") -> "Graph":
        """Given a graph that this one grew from."""
        both = np.concatenate([self.roots, earlier.roots])
        roots, places = np.unique(both, return_index=True)
        order = self.nodes.blocks[roots].argsort(kind="stable")
        witnesses = np.concatenate([self.witnesses, earlier.witnesses])[places[order]]
        return self._replace(roots=roots[order], witnesses=witnesses)

    def serving(self, points: Points) -> "Graph":
        """Keeps the roots that are best at some of these points, which must cover every block."""
        kept, owners = np.unique(self.top.nodes.best(points)[1], return_inverse=True)
        means = summed_by(owners, points.weights, len(kept)) / np.bincount(owners)[:, None]
        return self._replace(roots=self.roots[kept], witnesses=means)

    def pruned(self, tolerance: float, budget: Budget) -> "Graph":
        """Keeps the roots that are best at some belief."""
        top, kept = self.top, []
        witnesses = np.zeros_like(self.witnesses)
        for first, (vectors, hints) in zip(
            top.firsts(self.layout), top.by_block(self.layout), strict=False
        ):
            plans = Plans(vectors, first + np.arange(len(vectors))[:, None], hints)
            plans, _ = prune([(plans, plans.nothing())], hints, tolerance, budget)
            kept.append(plans.choices[:, 0])
            witnesses[kept[-1], : vectors.shape[1]] = plans.hints
        places = np.concatenate(kept)
        return self._replace(roots=self.roots[places], witnesses=witnesses[places])

    def merged(self) -> "Graph":
        """Hansen's rule (1998): a root takes over the links to a node that it beats in every state.

        That loses nothing, and closes cycles that evaluation then gains from.
        """
        nodes, roots = self.nodes, self._nearest_roots()
        is_spare = self.layout.states[nodes.blocks] < 0
        is_beaten = ((nodes.vectors[roots] >= nodes.vectors) | is_spare).all(axis=1)
        return self._relinked(np.where(is_beaten, roots, np.arange(self.size)))

    def folded(self, depth: int) -> "Graph":
        """The nearest root takes over the links to nodes more than `depth` steps from any root.

        That may lose value, and the vectors are only a guess until they are evaluated.
        """
        is_near, frontier = np.zeros(self.size, bool), self.roots
        is_near[frontier] = True
        for _ in range(min(depth, self.size)):
            targets = np.unique(self.nodes.links[frontier])
            frontier = targets[(targets >= 0) & ~is_near[np.maximum(targets, 0)]]
            is_near[frontier] = True
        return self._relinked(np.where(is_near, np.arange(self.size), self._nearest_roots()))

    def evaluated(self, blocks: Blocks, tolerance: float, budget: Budget) -> "Graph":
        """With vectors that are true, and within about `tolerance` of the nodes' values."""
        nodes = self.nodes._replace(vectors=self.nodes.vectors.copy())
        evaluation = Evaluation(blocks, nodes)
        passes = evaluation.passes(tolerance * (1 - blocks.exact.discount))
        for _ in itertools.islice(passes, _MOST_PASSES):
            budget.spend(evaluation.work_per_pass)
        lower_to_truth(blocks, nodes)
        return self._replace(nodes=nodes)

    def _nearest_roots(self) -> np.ndarray:
        """[K]"""
        targets = self.roots[nearest(self.nodes, self.top.nodes, self.layout)]
        targets[self.roots] = self.roots
        return targets

    def _relinked(self, targets: np.ndarray) -> "Graph":
        """Links to node k lead to `targets[k]`, and nodes that no root then reaches are dropped."""
        links = renumbered(self.nodes.links, targets)
        kept = reachable(links, self.roots)
        numbers = np.zeros(self.size, np.int32)
        numbers[kept] = np.arange(len(kept))
        nodes = self.nodes.only(kept)._replace(links=renumbered(links[kept], numbers))
        return self._replace(nodes=nodes, roots=numbers[self.roots].astype(np.intp))
