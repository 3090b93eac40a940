"""Which states make up each block, and beliefs that lie in one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxpomdp.arrays import ranges


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """N beliefs, or multiples of beliefs, each over the W places of its own block."""

    blocks: np.ndarray  # [N]
    weights: np.ndarray  # [N, W]

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: Any) -> "Points":
        return Points(self.blocks[index], self.weights[index])

    @staticmethod
    def joined(parts: Sequence["Points"]) -> "Points":
        return Points(
            np.concatenate([part.blocks for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    def scaled(self, factors: np.ndarray | float) -> "Points":
        return Points(self.blocks, self.weights * np.reshape(factors, (-1, 1)))

    def normalised(self) -> "Points":
        totals = np.maximum(self.weights.sum(axis=1, keepdims=True), 5e-324)
        return Points(self.blocks, self.weights / totals)

    def signatures(self) -> np.ndarray:
        """A number for each belief, for proposing matches. Different beliefs can share one."""
        return (self.weights @ _waves(self.weights.shape[1]) + 3 * self.blocks).round(11)

    def distinct(self) -> "Points":
        """Without repeats, in their order. A rare false match only loses a belief."""
        return self[np.sort(np.unique(self.signatures(), return_index=True)[1])]


@functools.lru_cache(4)
def _waves(width: int) -> np.ndarray:
    return np.cos(np.arange(width) ** 2.0)


class Layout:
    """X blocks of W places. A state is in one block at most, and a spare place holds -1."""

    def __init__(self, states: np.ndarray, num_states: int) -> None:
        self.states, self.num_states = states, num_states  # [X, W]
        self.count, self.width = states.shape
        self.is_in_order = np.array_equal(states.ravel(), np.arange(num_states))
        self.is_whole = self.is_in_order and self.count == 1

    @classmethod
    def whole(cls, num_states: int) -> "Layout":
        """One block that holds every state."""
        return cls(np.arange(num_states, dtype=np.int32)[None], num_states)

    @classmethod
    def of(cls, labels: np.ndarray) -> "Layout":
        """A block for each of the [S] labels that occurs; a state labelled -1 is in none."""
        members = np.flatnonzero(labels >= 0)
        members = members[labels[members].argsort(kind="stable")]
        sizes = np.bincount(labels[members])
        sizes = sizes[sizes > 0]
        states = np.full((len(sizes), sizes.max()), -1, np.int32)
        states[ranges(np.zeros_like(sizes), sizes)] = members
        return cls(states, len(labels))

    @functools.cached_property
    def homes(self) -> tuple[np.ndarray, np.ndarray]:
        """The block of each state, or -1, and its place there: [S] and [S]."""
        blocks, places = np.full((2, self.num_states + 1), -1, np.int32)
        blocks[self.states] = np.arange(self.count)[:, None]
        places[self.states] = np.arange(self.width)
        return blocks[:-1], places[:-1]

    def cut(self, table: np.ndarray) -> np.ndarray:
        """[..., S] as [..., X, W], with 0 in spare places. A view where the order allows."""
        if self.is_in_order:
            return table.reshape(*table.shape[:-1], self.count, self.width)
        return np.ascontiguousarray(table[..., self.states] * (self.states >= 0))

    def pieces(self, beliefs: np.ndarray) -> tuple[np.ndarray, Points]:
        """The part of [N, S] beliefs in each block that has any, and the belief it is from."""
        parts = self.cut(beliefs)
        owners, blocks = np.nonzero(parts.any(axis=2))
        return owners, Points(blocks, parts[owners, blocks])

    def spread(self, points: Points, elsewhere: float = 0.0) -> np.ndarray:
        """[N, S]: each row in its block's states."""
        rows = np.full((len(points), self.num_states + 1), elsewhere)
        np.put_along_axis(rows, self.states[points.blocks], points.weights, axis=1)
        return rows[:, :-1]
