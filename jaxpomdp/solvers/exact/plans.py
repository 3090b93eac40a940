"""Sets of vectors that remember how they were made, and the sums of such sets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpomdp.model.blocks import IMPOSSIBLE
from jaxpomdp.solvers.exact import cells
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.contest import heats

_MERGING_FROM = 8  # states
_CUTTING_FROM = 10_000  # sums


class Plans(NamedTuple):
    """Each settles some of C choices. A sum of two settles those of both."""

    vectors: np.ndarray  # [K, W]
    choices: np.ndarray  # [K, C]; IMPOSSIBLE where it is open
    hints: np.ndarray  # [K, W] multiples of beliefs at which each may be the best

    @property
    def size(self) -> int:
        return len(self.vectors)

    @staticmethod
    def joined(parts: Sequence["Plans"]) -> "Plans":
        return (
            parts[0] if len(parts) == 1 else Plans(*map(np.concatenate, zip(*parts, strict=True)))
        )

    def nothing(self) -> "Plans":
        """The one plan that adds nothing to these."""
        zeros = np.zeros_like(self.vectors[:1])
        return Plans(zeros, np.full_like(self.choices[:1], IMPOSSIBLE), zeros)

    def paired(self, own: np.ndarray, other: "Plans", others: np.ndarray) -> "Plans":
        """The sums of some of these with as many of the other's."""
        return Plans(
            self.vectors[own] + other.vectors[others],
            np.maximum(self.choices[own], other.choices[others]),
            self.hints[own] + other.hints[others],
        )

    def plus(self, other: "Plans") -> "Plans":
        """Every sum."""
        own, others = np.divmod(np.arange(self.size * other.size), other.size)
        return self.paired(own, other, others)


class Sums:
    """Every sum of a left and a right plan of one term, numbered but never all written out.

    Vectors and beliefs cover only the states that matter. One is left out if every plan gives it
    the same value, and several count as one if they differ by the same amounts in every plan.
    """

    def __init__(self, terms: Sequence[tuple[Plans, Plans]]) -> None:
        self._sides = [Plans.joined(side) for side in zip(*terms, strict=True)]
        sizes = np.array([[left.size, right.size] for left, right in terms])
        self._firsts = np.vstack([[0, 0], sizes.cumsum(axis=0)])  # [T + 1, 2] rows of each side
        self._starts = np.append(0, sizes.prod(axis=1).cumsum())  # [T + 1] numbers
        self._right_sizes, self.count = sizes[:, 1], int(self._starts[-1])
        centred = [side.vectors - side.vectors[0] for side in self._sides]
        self._states, self._groups = _telling_states(np.concatenate(centred))
        self._vectors = [
            np.ascontiguousarray(side[:, self._states[self._groups]]) for side in centred
        ]
        self._hints = [self._merged(side.hints) for side in self._sides]
        self.width = len(self._groups)
        self.magnitude = float(sum(np.abs(side).max() for side in centred))

    def _merged(self, weights: np.ndarray) -> np.ndarray:
        weights = weights[:, self._states]
        if len(self._groups) == len(self._states):
            return weights
        return np.add.reduceat(weights, self._groups, axis=1)

    def _rows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = self._starts.searchsorted(numbers, "right") - 1
        left, right = np.divmod(numbers - self._starts[terms], self._right_sizes[terms])
        return left + self._firsts[terms, 0], right + self._firsts[terms, 1]

    def contenders(self, budget: Budget) -> Iterator[np.ndarray]:
        """Batches of rising numbers, among which is the best sum at any belief."""
        if self.width > cells.MOST_STATES or self.count < _CUTTING_FROM:
            yield from heats(self.count, self.width, budget)
            return
        for term, start in enumerate(self._starts[:-1]):
            left, right = self._term(term)
            close = cells.close_pairs(left, right, budget)
            count = len(left) * len(right) if close is None else len(close)
            for places in heats(count, self.width, budget):
                yield start + (places if close is None else close[places])

    def _term(self, term: int) -> list[np.ndarray]:
        spans = zip(self._vectors, *self._firsts[term : term + 2], strict=True)
        return [side[first:end] for side, first, end in spans]

    def vectors(self, numbers: np.ndarray) -> np.ndarray:
        left, right = self._rows(numbers)
        return self._vectors[0][left] + self._vectors[1][right]

    def hints(self, numbers: np.ndarray) -> np.ndarray:
        left, right = self._rows(numbers)
        return _normalised(self._hints[0][left] + self._hints[1][right])

    def beliefs(self, given: np.ndarray) -> np.ndarray:
        """From beliefs over all the states."""
        return _normalised(self._merged(given))

    def best(self, beliefs: np.ndarray, budget: Budget) -> np.ndarray:
        """The number of the best sum at each belief, which joins the best of each side."""
        values, numbers = np.full(len(beliefs), -np.inf), np.zeros(len(beliefs), np.int64)
        for term, size in enumerate(self._right_sizes):
            (left_values, left), (right_values, right) = (
                budget.best(beliefs, side) for side in self._term(term)
            )
            wins = left_values + right_values > values
            values[wins] = (left_values + right_values)[wins]
            numbers[wins] = (self._starts[term] + left * size + right)[wins]
        return numbers

    def plans(self, numbers: np.ndarray, witnesses: np.ndarray) -> Plans:
        """Some of the sums, over all the states again, with their witnesses as hints."""
        left, right = self._rows(numbers)
        plans = self._sides[0].paired(left, self._sides[1], right)
        members = np.diff(self._groups, append=len(self._states))
        plans.hints[:] = 0
        plans.hints[:, self._states] = (witnesses / members).repeat(members, axis=1)
        return plans


def _normalised(weights: np.ndarray) -> np.ndarray:
    weights = weights + 1e-100
    return weights / weights.sum(axis=1, keepdims=True)


def _telling_states(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns that are not all 0, with equal ones side by side, and where each run starts."""
    states = np.flatnonzero(centred.any(axis=0))
    if not states.size:
        states = np.zeros(1, np.intp)
    if len(states) < _MERGING_FROM:
        return states, np.arange(len(states))
    signatures = (np.cos(np.arange(len(centred)) ** 2.0)[:, None] * centred).sum(axis=0)
    states = states[signatures[states].argsort(kind="stable")]
    differs = (centred[:, states[1:]] != centred[:, states[:-1]]).any(axis=0)
    return states, np.flatnonzero(np.append(True, differs))
