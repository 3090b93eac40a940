"""The upper bound of a search: beliefs with their values, joined by what each one's backup needs.

An arc is one branch from one belief. It remembers which point its successor was interpolated from
and in what share, so that backing up a value again costs nothing that grows with the states. The
shelf only picks the point: shares and values are float64, and every value is true at all times.
"""

import itertools
from collections.abc import Callable

import numpy as np

from jaxpomdp.arrays import batches, ranges, row_products
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.bounds.sawtooth import Sawtooth, shares
from jaxpomdp.fixed_point import iterates
from jaxpomdp.model.blocks import Blocks, Opening, Points
from jaxpomdp.solvers.columns import Columns
from jaxpomdp.solvers.shelf import Shelf, savings
from jaxpomdp.solvers.sizes import Sizes

_DUST = 1e-18  # keeps 0 / 0 out of a share


class Upper:
    def __init__(self, blocks: Blocks, opening: Opening, sizes: Sizes, ceiling: Ceiling) -> None:
        exact, layout = blocks.exact, blocks.layout
        self.blocks, self.opening, self._sizes = blocks, opening, sizes
        size = sizes.points + sizes.trials + len(opening.points), layout.width
        self.shelf = Shelf(savings, *sizes.interpolating, size, sizes.dtype)
        self._ceiling = ceiling
        self._corners = ceiling.q_values.max(axis=0)  # [S]
        self._block_corners = layout.cut(self._corners)
        self.least = exact.reward.min() / (1 - exact.discount)
        self._rounding = exact.rounding(
            np.array([self.least, exact.reward.max() / (1 - exact.discount), self._corners.max()])
        )
        self._host_work = 0.0
        self._known: dict[int, int] = {}
        self._hashing = np.random.default_rng(0).integers(1 << 62, size=layout.width)
        whole, real = np.empty(0, np.int32), np.empty(0)
        self.points = Columns(
            sizes.points,
            homes=whole,
            rewards=np.empty((0, blocks.num_actions)),
            arcs=np.empty((0, blocks.num_actions + 1), np.intp),  # where each action's begin
            values=real,
            tops=real,  # by the corners alone
            floors=real,  # the lower bound when it was last looked at
        )
        self.arcs = Columns(1 << 16, pairs=whole, caps=real, sources=whole, shares=real, rests=real)
        self.roots = self.add(opening.points)
        self._root_shares, self._root_rests = self._split(opening.points, self.roots)

    @property
    def work(self) -> float:
        """Nominal seconds."""
        return self._host_work + self.shelf.work

    @property
    def room(self) -> int:
        return max(0, self._sizes.points - self.points.size)

    @property
    def is_full(self) -> bool:
        return self.room == 0

    @property
    def root_values(self) -> np.ndarray:
        return self._root_rests + self._root_shares * self.points.values[self.roots]

    @property
    def at_start(self) -> float:
        return self.opening.value(self.root_values) + self._rounding

    @property
    def weights(self) -> np.ndarray:
        """[N, W] the points, each exactly as its value is for."""
        return self.shelf.rows

    def charge(self, work: float) -> None:
        self._host_work += work

    @property
    def resolution(self) -> float:
        """The gap that rounding the points can leave."""
        exact, points = self.blocks.exact, self.points
        spread = (points.tops[self.roots] - points.values[self.roots]).max() + exact.reward_scale
        return np.finfo(self._sizes.dtype).eps * spread / (1 - exact.discount)

    def beliefs(self, nodes: np.ndarray) -> Points:
        return Points(self.points.homes[nodes], self.weights[nodes].astype(np.float64))

    def snapshot(self) -> Sawtooth:
        count = len(self.weights)  # Ctrl-C can leave the other columns ahead of these
        points, values = Points(self.points.homes[:count], self.weights), self.points.values.copy()
        return Sawtooth(self.blocks.layout, self._corners, points, values, self._rounding)

    def add(self, beliefs: Points) -> np.ndarray:
        """The node for each belief: a known one that is much the same, or else a new one."""
        dtype, weights = self._sizes.dtype, beliefs.weights
        # A point without its negligible entries fits under more beliefs.
        least = np.finfo(dtype).eps * weights.max(axis=1, keepdims=True)
        kept = Points(beliefs.blocks, weights * (weights >= least)).normalised()
        weights = kept.weights.astype(dtype)
        beliefs = Points(beliefs.blocks, weights.astype(np.float64))
        # Much the same means in all but the last bits of every entry, since the worst sets a share.
        rounded = (weights.view(f"i{dtype.itemsize}") + 8) >> 4
        keys = np.einsum("nw,w->n", rounded, self._hashing, dtype=np.int64) + beliefs.blocks
        known, size = self._known, self.points.size
        nodes = np.array([known.setdefault(key, len(known)) for key in keys.tolist()], np.intp)
        numbers, firsts = np.unique(nodes, return_index=True)
        new = beliefs[firsts[numbers >= size]]
        floats = int(self.blocks.num_actions * self.blocks.mean_branches * weights.shape[1])
        for batch in batches(len(new), floats, 1 << 20):
            self._expand(new[batch])
        return nodes

    def _expand(self, beliefs: Points) -> None:
        blocks, count, first = self.blocks, len(beliefs), self.arcs.size
        which, actions = blocks.allowed[beliefs.blocks].nonzero()
        forecast = blocks.forecast(beliefs, which, actions)
        owners, actions = which[forecast.owners], actions[forecast.owners]
        if (two_step := self._ceiling.two_step) is None:
            caps = self._cap(blocks.joint(forecast))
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
        tops = row_products(beliefs.weights, self._block_corners[beliefs.blocks])
        caps_of_nodes = self._cap(beliefs) + self._rounding
        nodes = self.points.append(
            homes=beliefs.blocks,
            rewards=blocks.rewards(beliefs),
            arcs=first + pairs.searchsorted(edges),
            values=caps_of_nodes,
            tops=tops,
            floors=caps_of_nodes,
        )
        self.back_up(nodes)
        self.shelf.append(beliefs.weights, beliefs.blocks)
        per_arc = 5e-9 * (blocks.layout.width + 20)
        self._host_work += 6e-4 + per_arc * len(caps) + blocks.move_work * len(which)

    def _cap(self, beliefs: Points) -> np.ndarray:
        return self.blocks.products(beliefs, self._ceiling.by_block(self.blocks.layout)).max(axis=1)

    def _split(self, beliefs: Points, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The share of each belief that is its node's, and a bound on the value of the rest."""
        points = self.weights[nodes]
        share = shares(beliefs.weights, points) * (self.points.homes[nodes] == beliefs.blocks)
        self._host_work += 1e-4 + 1e-8 * points.size
        return share, self._cap(Points(beliefs.blocks, beliefs.weights - share[:, None] * points))

    def _interpolated(
        self, arcs: np.ndarray | slice, values: np.ndarray | None = None
    ) -> np.ndarray:
        table, values = self.arcs, self.points.values if values is None else values
        return table.rests[arcs] + table.shares[arcs] * values[table.sources[arcs]]

    def arc_values(self, arcs: np.ndarray | slice, values: np.ndarray | None = None) -> np.ndarray:
        """A bound on each successor's value, times its chance."""
        return np.minimum(self.arcs.caps[arcs], self._interpolated(arcs, values))

    def q_values(self, nodes: np.ndarray) -> np.ndarray:
        """[N, A]"""
        edges = self.points.arcs[nodes]
        pairs, arcs = ranges(edges[:, :-1].ravel(), edges[:, 1:].ravel())
        rewards = self.points.rewards[nodes]
        future = np.bincount(pairs, self.arc_values(arcs), rewards.size).reshape(rewards.shape)
        self._host_work += 5e-5 + 2e-8 * len(arcs)
        return rewards + self.blocks.exact.discount * future + self._rounding

    def back_up(self, nodes: np.ndarray) -> None:
        values = self.points.values
        values[nodes] = np.minimum(values[nodes], self.q_values(nodes).max(axis=1))

    def successors(
        self, nodes: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, Points, np.ndarray, np.ndarray]:
        """The arcs of [N] nodes and actions, without repeats, and their joint beliefs. Then where
        each node and action's own begin and end among those."""
        blocks, edges = self.blocks, self.points.arcs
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
        blocks, gains = self.blocks, self._gains()
        pairs = np.unique(nodes * blocks.num_actions + actions)
        pairs = pairs[self.points.homes[pairs // blocks.num_actions].argsort(kind="stable")]
        # Batches shrink as the points grow, so that the clock is read as often.
        crowding = 1 + len(gains) / blocks.layout.count / 1000
        floats = blocks.mean_branches * blocks.layout.width * crowding
        for batch in batches(len(pairs), int(floats), 1 << 19):
            if batch.start and must_end():
                return
            arcs, joint, *_ = self.successors(*np.divmod(pairs[batch], blocks.num_actions))
            if chosen is None:
                _, found = self._best(joint, gains)
            else:
                found = chosen[arcs]
            share, rest = self._split(joint, found)
            better = rest + share * self.points.values[found] < self._interpolated(arcs)
            better |= chosen is not None  # their values are yet to settle
            self._link(arcs[better], found[better], share[better], rest[better])

    def open(self, arcs: np.ndarray, joint: Points) -> np.ndarray:
        """Give each arc's successor a node of its own, and return those."""
        nodes = self.add(joint)
        self._link(arcs, nodes, *self._split(joint, nodes))
        return nodes

    def _link(
        self, arcs: np.ndarray, nodes: np.ndarray, share: np.ndarray, rest: np.ndarray
    ) -> None:
        table = self.arcs
        table.caps[arcs] = self.arc_values(arcs)
        table.sources[arcs], table.shares[arcs], table.rests[arcs] = nodes, share, rest

    def _gains(self) -> np.ndarray:
        """What each point on offer saves over the corners, in a range that suits float32."""
        slots = self.shelf.slots
        gains = np.maximum(self.points.tops[slots] - self.points.values[slots], 0)
        self._host_work += 1e-8 * len(slots)
        return gains / (gains.max(initial=0) or 1)

    def settle(self, work: float, tolerance: float, guess: np.ndarray | None = None) -> None:
        """Iterate all the backups at once, for about `work` nominal seconds."""
        discount, points = self.blocks.exact.discount, self.points
        values, rewards = points.values, points.rewards
        # A point's entries are rounded, so shares can add up to a little over 1.
        contraction = discount * (
            1 + 2 * float(np.finfo(self._sizes.dtype).eps) + self.weights.shape[1] * 1e-15
        )

        def backup(trial: np.ndarray) -> np.ndarray:
            future = np.bincount(self.arcs.pairs, self.arc_values(slice(None), trial), rewards.size)
            q_values = rewards + discount * future.reshape(rewards.shape)
            return np.minimum(values, q_values.max(axis=1) + self._rounding)

        step_work = 1e-4 + 1e-8 * (self.arcs.size + rewards.size)
        best = values.copy()
        steps = iterates(
            backup, best.copy() if guess is None else guess, tolerance * (1 - discount)
        )
        for step in itertools.islice(steps, int(work / step_work) if contraction < 1 else 0):
            excess = contraction * max(step.most, 0) / (1 - contraction)
            np.minimum(best, step.image + excess, out=best)
            self._host_work += step_work
        values[:] = best

    def prune(self) -> None:
        """Stop offering the points that another one bounds as well. Arcs may still use them."""
        self.shelf.offer(np.arange(self.points.size), self.points.homes)
        slots, gains = self.shelf.slots, self._gains()
        is_kept = np.empty(len(slots), bool)
        for batch in batches(len(slots), self.blocks.layout.width, 1 << 21):
            scores, _ = self._best(self.beliefs(slots[batch]), gains)
            is_kept[batch] = scores <= gains[batch] * (1 + 1e-5)
        self.shelf.offer(slots[is_kept], self.points.homes[slots[is_kept]])

    def _best(self, beliefs: Points, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most that a point on offer saves at each belief, and which."""
        inverses = beliefs.normalised().weights.astype(self._sizes.dtype)
        inverses += _DUST
        return self.shelf.best(np.reciprocal(inverses, out=inverses), beliefs.blocks, scales=gains)
