"""The policy of a finite-horizon search, built anew from the last step backwards in each round.

A layer is backed up at the centres of demand for its nodes, and at newly found beliefs. Demand is
then carried forwards from the start through the new layers.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxpomdp.arrays import batches, summed_by
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Blocks, Opening, Points
from jaxpomdp.policy.layers import backed_up, terminal_nodes
from jaxpomdp.policy.nodes import Nodes, blank_links
from jaxpomdp.policy.steps import Steps
from jaxpomdp.solvers.backer import Backer
from jaxpomdp.solvers.sizes import Sizes

_CALL_SECONDS = 1e-3  # nominal cost of a layer beyond its arithmetic
_ALL_LAST_ACTIONS_UP_TO = 1_000_000  # actions x states
# Beside the start's demand of 1, in all layers together.
_FOUND_DEMAND, _KEPT_DEMAND = 0.25, 0.5


class Lower:
    """`layers` is always a whole policy with true vectors, and is replaced, never changed."""

    def __init__(
        self, steps: Steps, opening: Opening, ceilings: list[Ceiling], sizes: Sizes
    ) -> None:
        self._steps, self._opening, self._ceilings = steps, opening, ceilings
        self.top = steps.left_at(opening)
        self.backups, self._host_work, self._backers = 0, 0.0, list[Backer]()
        self.use(sizes)
        self._nowhere = opening.points[:0]
        self.demand = [self._nowhere] * (steps.horizon + 1)
        self.layers = [terminal_nodes(steps.model, steps.blocks(1))]
        for left in range(1, steps.horizon + 1):
            self.layers.append(self._layer(left, self.layers[-1], self._nowhere))

    def use(self, sizes: Sizes) -> None:
        """Score with these sizes, and in their precision, from now on."""

        def new_backer(blocks: Blocks) -> Backer:
            self._backers.append(Backer(blocks, sizes))
            return self._backers[-1]

        self.sizes, self._backer_for = sizes, functools.cache(new_backer)

    @property
    def work(self) -> float:
        """Nominal seconds."""
        return self._host_work + sum(backer.shelf.work for backer in self._backers)

    @property
    def compile_seconds(self) -> float:
        return sum((backer.shelf.scanner.compile_seconds for backer in self._backers), 0.0)

    def values(self, left: int, points: Points) -> np.ndarray:
        return self.layers[left].best(points)[0]

    def rebuild(self, found: list[Points], limit: int, must_end: Callable[[], bool]) -> bool:
        """Back up each layer at its `found` beliefs, and at `limit` centres of demand at most.

        Returns whether there was time to; if not, nothing changes.
        """
        layers, wanted = self.layers[:1], [self._nowhere]
        for left in range(1, self._steps.horizon + 1):
            if must_end():
                return False
            wanted.append(self._wanted(left, found[left], limit))
            layers.append(self._layer(left, layers[-1], wanted[-1].normalised()))
        self.layers, self.demand = layers, wanted
        return True

    def _wanted(self, left: int, found: Points, limit: int) -> Points:
        """Weighted beliefs."""
        demand, horizon = self.demand[left], self._steps.horizon
        totals = demand.weights.sum(axis=1)
        kept = np.argsort(-totals)[:limit]
        return Points.joined(
            [
                demand[kept].scaled(_KEPT_DEMAND / horizon / max(totals.sum(), 1e-300)),
                found.scaled(_FOUND_DEMAND / horizon / max(len(found), 1)),
            ]
        )

    def _layer(self, left: int, below: Nodes, points: Points) -> Nodes:
        """The best node at each point, without repeats and in order of block and action."""
        blocks = self._steps.blocks(left)
        choices = self._best_choices(blocks, below, points) if len(points) else []
        if left == 1 and blocks.reward.size <= _ALL_LAST_ACTIONS_UP_TO:
            homes, actions = blocks.allowed.nonzero()
        else:  # every block needs a node, and the ceiling suggests its action
            homes = np.flatnonzero(np.bincount(points.blocks, minlength=blocks.layout.count) == 0)
            means = self._ceilings[left].by_block(blocks.layout)[:, homes].sum(axis=2).T
            actions = np.where(blocks.allowed[homes], means, -np.inf).argmax(axis=1)
        links, (owners, branches) = (
            blank_links(blocks, len(homes)),
            blocks.branches_of(homes, actions),
        )
        leaders = np.empty(blocks.layout.count, np.int32)
        leaders[below.blocks] = np.arange(len(below.blocks))
        links[owners, blocks.branches.signals[branches]] = leaders[
            blocks.branches.targets[branches]
        ]
        rows = _distinct_rows(np.concatenate([*choices, np.column_stack([homes, actions, links])]))
        self._host_work += _CALL_SECONDS + len(rows) * blocks.backup_work
        return backed_up(blocks, below, rows[:, 0], rows[:, 1], rows[:, 2:].astype(np.int32))

    def _best_choices(self, blocks: Blocks, below: Nodes, points: Points) -> list[np.ndarray]:
        """Rows of a block, an action and its links."""
        backer, choices = self._backer_for(blocks), []
        backer.clear(float(np.median(below.best(points[:8])[0])))
        backer.append(below.vectors, below.blocks)
        points = points[points.blocks.argsort(kind="stable")]
        for tile in batches(len(points), blocks.num_actions * blocks.layout.width, 1 << 20):
            actions, links, *_ = backer.select(points[tile])
            backer.complete(points.blocks[tile], actions, links)
            choices.append(np.column_stack([points.blocks[tile], actions, links]))
        self.backups += len(points)
        self._host_work += len(points) * blocks.num_actions * blocks.move_work
        return choices

    def spread_demand(self, must_end: Callable[[], bool]) -> None:
        """Give each node the weighted beliefs at which it is best: its layer's own, and those that
        follow from the layer above."""
        arrivals = self._opening.points.scaled(self._opening.weights + 1e-9)
        for left in range(self.top, 0, -1):
            if must_end():
                return
            blocks, layer = self._steps.blocks(left), self.layers[left]
            sources = Points.joined([arrivals, self.demand[left]])
            nodes, groups = np.unique(layer.best(sources)[1], return_inverse=True)
            weights = summed_by(groups, sources.weights, len(nodes))
            is_felt = weights.sum(axis=1) > 1e-200
            nodes, demand = nodes[is_felt], Points(layer.blocks[nodes], weights)[is_felt]
            self.demand[left] = demand
            arrivals = self._arrivals(blocks, demand, layer.only(nodes), self.layers[left - 1])
            terms = len(sources) * layer.vectors.size / blocks.layout.count
            self._host_work += (
                _CALL_SECONDS / 2 + 1e-10 * terms + 2 * len(nodes) * blocks.backup_work
            )

    def _arrivals(self, blocks: Blocks, demand: Points, nodes: Nodes, below: Nodes) -> Points:
        """The demand's successors, summed by the node that they link to."""
        total = np.zeros_like(below.vectors)
        for at in batches(len(demand), int(blocks.mean_branches * blocks.layout.width)):
            forecast = blocks.forecast(demand[at], np.arange(at.stop - at.start), nodes.actions[at])
            linked = nodes.links[at][forecast.owners, blocks.branches.signals[forecast.branches]]
            total += summed_by(linked, blocks.joint(forecast).weights, len(total))
        return Points(below.blocks, total)[total.any(axis=1)]


def _distinct_rows(rows: np.ndarray) -> np.ndarray:
    rows = rows[np.lexsort(rows.T[::-1])]
    return rows[np.concatenate([[True], (rows[1:] != rows[:-1]).any(axis=1)])]
