"""Upper bounds between beliefs whose values are bounded.

The optimal value is convex, and scales with its belief. So if b = share x point + rest, and the
rest has no negative entry, then V(b) <= share x V(point) + V(rest).
"""

import dataclasses

import numpy as np

from jaxpomdp.arrays import batches, grouped
from jaxpomdp.model.blocks import Layout, Points


def shares(beliefs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The largest multiple of each [..., W] point that fits under its belief: [...]."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.fmin.reduce(beliefs / points, axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Sawtooth:
    layout: Layout
    corners: np.ndarray  # [S] bounds at the beliefs that know the state
    points: Points  # [N]
    values: np.ndarray  # [N]
    rounding: float

    def at(self, beliefs: np.ndarray) -> np.ndarray:
        """The bound at [N, S] beliefs. Parts in different blocks are bounded one by one."""
        owners, pieces = self.layout.pieces(beliefs)
        corners, savings = self.layout.cut(self.corners), np.zeros(len(pieces))
        members = dict(grouped(self.points.blocks, among=pieces.blocks))
        for block, rows in grouped(pieces.blocks):
            inside = members.get(block, rows[:0])
            for batch in batches(len(inside), len(rows) * self.layout.width):
                points = self.points.weights[inside[batch]]
                gains = points @ corners[block] - self.values[inside[batch]]
                found = shares(pieces.weights[rows, None], points) * gains
                savings[rows] = np.maximum(savings[rows], found.max(axis=1))
        return beliefs @ self.corners - np.bincount(owners, savings, len(beliefs)) + self.rounding
