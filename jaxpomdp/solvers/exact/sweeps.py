"""Backups at sampled beliefs, which improve a controller at any size of model."""

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Blocks, Opening, Points
from jaxpomdp.policy.layers import backed_up
from jaxpomdp.solvers import walker
from jaxpomdp.solvers.backer import Backer
from jaxpomdp.solvers.collecting import mixed_guides
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.envelopes import Envelope
from jaxpomdp.solvers.exact.graphs import Graph
from jaxpomdp.solvers.sizes import Sizes

_EPISODES = 4
_STEPS = 8, 40  # the fewest and the most in one
_SWEEPS = 8


class Sweeper:
    def __init__(
        self, blocks: Blocks, opening: Opening, sizes: Sizes, budget: Budget, seed: int
    ) -> None:
        self._blocks, self._opening, self._budget = blocks, opening, budget
        self._backer = Backer(blocks, sizes._replace(dtype=np.dtype(np.float64)))
        self._rng, self._rounds = np.random.default_rng(seed), 0
        self._most_points, self._tile = sizes.slots // 2, 4 * sizes.widest

    def points(self, graph: Graph, ceiling: Ceiling) -> Points:
        """One in each block and the start; while there is room, the witnesses and new episodes."""
        witnesses = graph.top.points
        needed = [witnesses[graph.top.firsts(graph.layout)[:-1]], self._opening.points]
        parts = [*needed, witnesses, *self._episodes(graph, ceiling)]
        return Points.joined(parts).distinct()[: self._most_points]

    def _episodes(self, graph: Graph, ceiling: Ceiling) -> list[Points]:
        blocks, rng, top = self._blocks, self._rng, graph.top.nodes
        steps = int(np.clip(2 / (1 - blocks.exact.discount), *_STEPS))
        points, layers = walker.starts(self._opening, _EPISODES, rng), []
        states = walker.draw_states(blocks.layout, points, rng)
        for guide in mixed_guides(rng, self._rounds, steps, _EPISODES):
            points, states = walker.guided_step(blocks, ceiling, top, rng, points, states, guide)
            layers.append(points)
            self._budget.spend(2e-4)
        self._rounds += 1
        return layers

    def improved(self, graph: Graph, points: Points, least_gain: float) -> tuple[Graph, int]:
        """With the roots that serve these points after some backups at them; and how many."""
        graph, backups = graph.serving(points), 0
        for _ in range(_SWEEPS):
            backups += len(points)
            if (new := self._sweep(graph.top, points, least_gain)) is None:
                break
            graph = graph.grown(new).with_roots_of(graph).serving(points)
            self._budget.require_room(graph.size - self._budget.held)
        return graph, backups

    def _sweep(self, top: Envelope, points: Points, least_gain: float) -> Envelope | None:
        backer, found = self._backer, []
        backer.clear(float(top.nodes.vectors.max()))
        backer.append(top.nodes.vectors, top.nodes.blocks)
        for at in batches(len(points), 1, self._tile):
            before = backer.shelf.work
            found.append(backer.select(points[at]))
            self._budget.spend(4e-4 + 3 * (backer.shelf.work - before))
        actions, links, gains, _ = map(np.concatenate, zip(*found, strict=True))
        if not (gaining := np.flatnonzero(gains > least_gain)).size:
            return None
        homes, actions, links = points.blocks[gaining], actions[gaining], links[gaining]
        backer.complete(homes, actions, links)
        nodes = backed_up(self._blocks, top.nodes, homes, actions, links)
        return Envelope(nodes, points.weights[gaining])
