"""Beliefs whose optimal values are bounded above, for other beliefs to be interpolated from.

The shelf only picks the point: shares and values are float64, and every value is true at all times.
"""

import functools

import numpy as np

from jaxpomdp.arrays import batches, row_products
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.bounds.sawtooth import Sawtooth, shares
from jaxpomdp.model.blocks import Blocks, Opening, Points
from jaxpomdp.solvers.columns import Columns
from jaxpomdp.solvers.shelf import Shelf, savings
from jaxpomdp.solvers.sizes import Sizes

_DUST = 1e-18  # keeps 0 / 0 out of a share


class Anchors:
    def __init__(
        self, blocks: Blocks, sizes: Sizes, ceiling: Ceiling, rounding: float, spare: int
    ) -> None:
        """`spare` is room for points beyond those that `sizes` allows."""
        layout = blocks.layout
        self.blocks, self.ceiling, self.rounding, self._sizes = blocks, ceiling, rounding, sizes
        size = sizes.points + spare, layout.width
        self.shelf = Shelf(savings, *sizes.interpolating, size, sizes.dtype)
        self._corners = ceiling.q_values.max(axis=0)  # [S]
        self._block_corners = layout.cut(self._corners)
        self._host_work = 0.0
        self._known: dict[int, int] = {}
        self._hashing = _hashing(layout.width)
        self.points = Columns(
            sizes.points,
            homes=np.empty(0, np.int32),
            values=np.empty(0),
            tops=np.empty(0),  # by the corners alone
            floors=np.empty(0),  # the lower bound when it was last looked at
        )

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
    def weights(self) -> np.ndarray:
        """[N, W] the points, each exactly as its value is for."""
        return self.shelf.rows

    def charge(self, work: float) -> None:
        self._host_work += work

    def beliefs(self, nodes: np.ndarray) -> Points:
        return Points(self.points.homes[nodes], self.weights[nodes].astype(np.float64))

    def snapshot(self) -> Sawtooth:
        count = len(self.weights)  # Ctrl-C can leave the other columns ahead of these
        points, values = Points(self.points.homes[:count], self.weights), self.points.values.copy()
        return Sawtooth(self.blocks.layout, self._corners, points, values, self.rounding)

    def add(self, beliefs: Points) -> np.ndarray:
        """The node for each belief: a known one that is much the same, or else a new one."""
        dtype, weights = self._sizes.dtype, beliefs.weights
        # A point without its negligible entries fits under more beliefs.
        least = np.finfo(dtype).eps * weights.max(axis=1, keepdims=True)
        kept = Points(beliefs.blocks, weights * (weights >= least)).normalised()
        weights = kept.weights.astype(dtype)
        beliefs = Points(beliefs.blocks, weights.astype(np.float64))
        # Much the same means in all but the last bits of every entry, since the worst sets a share.
        bits = 4 if dtype == np.float32 else 12
        rounded = (weights.view(f"i{dtype.itemsize}") + (1 << bits - 1)) >> bits
        keys = np.einsum("nw,w->n", rounded, self._hashing, dtype=np.int64) + beliefs.blocks
        known, size = self._known, self.points.size
        nodes = np.array([known.setdefault(key, len(known)) for key in keys.tolist()], np.intp)
        numbers, firsts = np.unique(nodes, return_index=True)
        new = beliefs[firsts[numbers >= size]]
        floats = int(self.blocks.num_actions * self.blocks.mean_branches * weights.shape[1])
        for batch in batches(len(new), floats, 1 << 20):
            self._append(new[batch])
        return nodes

    def _append(self, beliefs: Points) -> np.ndarray:
        caps = self.cap(beliefs) + self.rounding
        tops = row_products(beliefs.weights, self._block_corners[beliefs.blocks])
        nodes = self.points.append(homes=beliefs.blocks, values=caps, tops=tops, floors=caps)
        self.shelf.append(beliefs.weights, beliefs.blocks)
        return nodes

    def cap(self, beliefs: Points) -> np.ndarray:
        """The ceiling's bound."""
        return self.blocks.products(beliefs, self.ceiling.by_block(self.blocks.layout)).max(axis=1)

    def split(self, beliefs: Points, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The share of each belief that is its node's, and a bound on the value of the rest."""
        points = self.weights[nodes]
        share = shares(beliefs.weights, points) * (self.points.homes[nodes] == beliefs.blocks)
        self._host_work += 1e-4 + 1e-8 * points.size
        return share, self.cap(Points(beliefs.blocks, beliefs.weights - share[:, None] * points))

    def gains(self) -> np.ndarray:
        """What each point on offer saves over the corners, in a range that suits float32."""
        slots = self.shelf.slots
        gains = np.maximum(self.points.tops[slots] - self.points.values[slots], 0)
        self._host_work += 1e-8 * len(slots)
        return gains / (gains.max(initial=0) or 1)

    def best(self, beliefs: Points, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The most that a point on offer saves at each belief, and which."""
        inverses = beliefs.normalised().weights.astype(self._sizes.dtype)
        inverses += _DUST
        return self.shelf.best(np.reciprocal(inverses, out=inverses), beliefs.blocks, scales=gains)

    def prune(self) -> None:
        """Stop offering the points that another one bounds as well. Arcs may still use them."""
        self.shelf.offer(np.arange(self.points.size), self.points.homes)
        slots, gains = self.shelf.slots, self.gains()
        is_kept = np.empty(len(slots), bool)
        for batch in batches(len(slots), self.blocks.layout.width, 1 << 21):
            scores, _ = self.best(self.beliefs(slots[batch]), gains)
            is_kept[batch] = scores <= gains[batch] * (1 + 1e-5)
        self.shelf.offer(slots[is_kept], self.points.homes[slots[is_kept]])


@functools.lru_cache(1)
def _hashing(width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 62, size=width)


class Roots:
    """The start, as points among some anchors."""

    def __init__(self, anchors: Anchors, opening: Opening) -> None:
        self._points, self._rounding, self.opening = anchors.points, anchors.rounding, opening
        self.nodes = anchors.add(opening.points)
        self._shares, self._rests = anchors.split(opening.points, self.nodes)

    @property
    def values(self) -> np.ndarray:
        """At the opening's points."""
        return self._rests + self._shares * self._points.values[self.nodes]

    @property
    def at_start(self) -> float:
        return self.opening.value(self.values) + self._rounding

    @property
    def saving(self) -> float:
        """The most that a root's value lies below the corners."""
        return float((self._points.tops[self.nodes] - self._points.values[self.nodes]).max())
