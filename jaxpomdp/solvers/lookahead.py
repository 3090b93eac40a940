"""Anchors whose values can be backed up again and again.

An arc is one branch from one belief. It remembers which point its successor was interpolated from
and in what share, so that backing up a value again costs nothing that grows with the states.
"""

from collections.abc import Callable

import numpy as np

from jaxpomdp.arrays import batches, ranges
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Blocks, Points
from jaxpomdp.solvers.anchors import Anchors
from jaxpomdp.solvers.columns import Columns
from jaxpomdp.solvers.sizes import Sizes


class Lookahead(Anchors):
    """Arcs lead to the points of `after`: with a horizon the next step's, and otherwise its own."""

    def __init__(
        self,
        blocks: Blocks,
        sizes: Sizes,
        ceiling: Ceiling,
        rounding: float,
        spare: int,
        after: Anchors | None = None,
    ) -> None:
        super().__init__(blocks, sizes, ceiling, rounding, spare)
        self._after = after
        self._choices = Columns(
            16,
            rewards=np.empty((0, blocks.num_actions)),
            arcs=np.empty((0, blocks.num_actions + 1), np.intp),  # where each action's begin
        )
        whole, real = np.empty(0, np.int32), np.empty(0)
        self.arcs = Columns(64, pairs=whole, caps=real, sources=whole, shares=real, rests=real)

    @property
    def after(self) -> Anchors:
        return self._after or self

    def _append(self, beliefs: Points) -> np.ndarray:
        blocks, count, first = self.blocks, len(beliefs), self.arcs.size
        which, actions = blocks.allowed[beliefs.blocks].nonzero()
        forecast = blocks.forecast(beliefs, which, actions)
        owners, actions = which[forecast.owners], actions[forecast.owners]
        if (two_step := self.ceiling.two_step) is None:
            caps = self.after.cap(blocks.joint(forecast))
        else:
            signals = blocks.branches.signals[forecast.branches]
            caps = two_step.after(beliefs.weights)[owners, signals, actions]
        pairs = owners * blocks.num_actions + actions
        edges = np.arange(count)[:, None] * blocks.num_actions + np.arange(blocks.num_actions + 1)
        self.arcs.append(
            pairs=self.points.size * blocks.num_actions + pairs,
            caps=caps,
            sources=0,
            shares=0,
            rests=caps,
        )
        self._choices.append(
            rewards=blocks.rewards(beliefs), arcs=first + pairs.searchsorted(edges)
        )
        nodes = super()._append(beliefs)
        self.back_up(nodes)
        per_arc = 5e-9 * (blocks.layout.width + 20)
        self._host_work += 6e-4 + per_arc * len(caps) + blocks.move_work * len(which)
        return nodes

    def _interpolated(
        self, arcs: np.ndarray | slice, values: np.ndarray | None = None
    ) -> np.ndarray:
        table, values = self.arcs, self.after.points.values if values is None else values
        return table.rests[arcs] + table.shares[arcs] * values[table.sources[arcs]]

    def arc_values(self, arcs: np.ndarray | slice, values: np.ndarray | None = None) -> np.ndarray:
        """A bound on each successor's value, times its chance."""
        return np.minimum(self.arcs.caps[arcs], self._interpolated(arcs, values))

    def q_values(self, nodes: np.ndarray) -> np.ndarray:
        """[N, A]"""
        edges = self._choices.arcs[nodes]
        pairs, arcs = ranges(edges[:, :-1].ravel(), edges[:, 1:].ravel())
        rewards = self._choices.rewards[nodes]
        future = np.bincount(pairs, self.arc_values(arcs), rewards.size).reshape(rewards.shape)
        self._host_work += 5e-5 + 2e-8 * len(arcs)
        return rewards + self.blocks.exact.discount * future + self.rounding

    def back_up(self, nodes: np.ndarray) -> None:
        values = self.points.values
        values[nodes] = np.minimum(values[nodes], self.q_values(nodes).max(axis=1))

    def backup_of_all(self, values: np.ndarray | None = None) -> np.ndarray:
        """What `back_up` would give every point, if those of `after` had these values."""
        rewards = self._choices.rewards
        future = np.bincount(self.arcs.pairs, self.arc_values(slice(None), values), rewards.size)
        q_values = rewards + self.blocks.exact.discount * future.reshape(rewards.shape)
        self._host_work += self.sweep_work
        return np.minimum(self.points.values, q_values.max(axis=1) + self.rounding)

    @property
    def sweep_work(self) -> float:
        return 1e-4 + 1e-8 * (self.arcs.size + self._choices.rewards.size)

    def successors(
        self, nodes: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, Points, np.ndarray, np.ndarray]:
        """The arcs of [N] nodes and actions, without repeats, and their joint beliefs. Then where
        each node and action's own begin and end among those."""
        blocks, edges = self.blocks, self._choices.arcs
        pairs, places = np.unique(nodes * blocks.num_actions + actions, return_inverse=True)
        nodes, actions = np.divmod(pairs, blocks.num_actions)
        distinct, which = np.unique(nodes, return_inverse=True)
        joint = blocks.joint(blocks.forecast(self.beliefs(distinct), which, actions))
        owners, arcs = ranges(edges[nodes, actions], edges[nodes, actions + 1])
        self._host_work += 3e-4 + 3e-9 * joint.weights.size + len(nodes) * blocks.move_work
        return arcs, joint, owners.searchsorted(places), owners.searchsorted(places + 1)

    def interpolate(
        self,
        nodes: np.ndarray,
        actions: np.ndarray,
        must_end: Callable[[], bool],
        chosen: np.ndarray | None = None,
    ) -> None:
        """Link the arcs of [N] nodes and actions to the points that save most over the corners,
        or to those `chosen` for each arc."""
        blocks, after = self.blocks, self.after
        gains = after.gains()
        pairs = np.unique(nodes * blocks.num_actions + actions)
        pairs = pairs[self.points.homes[pairs // blocks.num_actions].argsort(kind="stable")]
        # Batches shrink as the points grow, so that the clock is read as often.
        crowding = 1 + len(gains) / blocks.layout.count / 1000
        floats = blocks.mean_branches * blocks.layout.width * crowding
        for batch in batches(len(pairs), int(floats), 1 << 19):
            if batch.start and must_end():
                return
            arcs, joint, *_ = self.successors(*np.divmod(pairs[batch], blocks.num_actions))
            found = after.best(joint, gains)[1] if chosen is None else chosen[arcs]
            share, rest = after.split(joint, found)
            better = rest + share * after.points.values[found] < self._interpolated(arcs)
            better |= chosen is not None  # their values are yet to settle
            self._link(arcs[better], found[better], share[better], rest[better])

    def open(self, arcs: np.ndarray, joint: Points) -> np.ndarray:
        """Give each arc's successor a node of its own, and return those."""
        nodes = self.after.add(joint)
        self._link(arcs, nodes, *self.after.split(joint, nodes))
        return nodes

    def _link(
        self, arcs: np.ndarray, nodes: np.ndarray, share: np.ndarray, rest: np.ndarray
    ) -> None:
        table = self.arcs
        table.caps[arcs] = self.arc_values(arcs)
        table.sources[arcs], table.shares[arcs], table.rests[arcs] = nodes, share, rest
