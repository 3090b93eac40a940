"""Joint distributions as products of per-variable ones, kept unexpanded for as long as possible."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.model.checks import row_totals
from jaxpomdp.model.factored.space import Points, Space
from jaxpomdp.model.limits import check_entries
from jaxpomdp.model.names import Names

_LEAST = math.ulp(0)  # where a product of chances stops, since what can happen must keep a chance


class Choice(NamedTuple):
    """At each point, a distribution over the joint values of a few variables."""

    over: Space
    rows: np.ndarray  # broadcasts to the points: the row of `table` that holds there
    table: scipy.sparse.csr_array  # [R, over.size]; rows sum to 1 and store no zeros


def normalise(rows: np.ndarray | scipy.sparse.csr_array) -> None:
    """In place. A `RowError` has the row's index, and a message that lacks its subject."""
    totals = row_totals("", rows, 0, rows.shape[:1], lambda _: "", Names("value", rows.shape[1]))
    if totals is None:
        return
    if isinstance(rows, np.ndarray):
        rows /= totals[:, None]
    else:
        rows.data /= np.repeat(totals, np.diff(rows.indptr))


@dataclasses.dataclass(frozen=True)
class Step:
    """Where some states go. A variable that no choice has set keeps its value."""

    sources: Points
    weight: np.ndarray  # broadcasts to the sources
    shift: np.ndarray  # broadcasts to the sources: the certain part of target - source
    draws: tuple[Choice, ...] = ()  # independent, and each adds to the shift

    @classmethod
    def staying(cls, sources: Points, weight: np.ndarray | float = 1.0) -> "Step":
        return cls(sources, np.asarray(weight), np.zeros((), np.int32))

    def choosing(self, choices: Iterable[Choice]) -> "Step":
        """This step, which also sets the variables of `choices`."""
        space, shift, draws = self.sources.space, self.shift, self.draws
        # Fast axes first: NumPy then adds along long contiguous runs as the shift grows.
        for choice in sorted(choices, key=lambda choice: space.strides[next(iter(choice.over))]):
            change = -_offset(space, self.sources, choice.over)
            if choice.table.nnz == choice.table.shape[0]:
                certain = choice.over.at(choice.table.indices[choice.rows])
                change = change + _offset(space, certain, choice.over)
            else:
                draws += (choice,)
            if change.any():
                shift = shift + change
        return dataclasses.replace(self, shift=shift, draws=draws)

    def count(self) -> int:
        """The number of outcomes, found without listing them."""
        lengths = [np.diff(draw.table.indptr)[draw.rows] for draw in self.draws]
        counts = np.asarray(math.prod(lengths, start=(self.weight > 0).astype(int)))
        return int(counts.sum()) * (self.sources.flat.size // counts.size)

    def listed(self) -> "Step":
        """The same outcomes with one source entry for each, and no draws."""
        check_entries("transition", self.count())
        space, spread = self.sources.space, self.sources.spread
        point = np.flatnonzero(spread(self.weight > 0)).astype(np.int32)
        weight, shift = spread(self.weight)[point], spread(self.shift)[point]
        for over, rows, table in self.draws:
            by_offset = (table.data, _offset(space, over.at(table.indices), over), table.indptr)
            drawn = scipy.sparse.csr_array(by_offset, (table.shape[0], space.size))
            drawn = drawn[spread(rows)[point]]
            point, weight, shift = (
                np.repeat(array, np.diff(drawn.indptr)) for array in (point, weight, shift)
            )
            weight *= drawn.data
            np.maximum(weight, _LEAST, out=weight)
            shift += drawn.indices
        return Step(space.at(self.sources.flat.reshape(-1)[point]), weight, shift)

    def targets(self) -> Points:
        """For a step with no draws."""
        return self.sources.space.at(self.sources.flat + self.shift)


def _offset(space: Space, points: Points, part: Space) -> np.ndarray:
    """What the variables of `part` add to a flat index of `space`."""
    return np.asarray(sum(points[name] * space.strides[name] for name in part), np.int32)


def likelihood(observations: Space, choices: Sequence[Choice], grid: Points) -> np.ndarray:
    """The product of `choices`, which set every observation variable. Broadcasts to [Z, *grid]."""
    every = observations.at(np.arange(observations.size))
    product = np.ones((1,) * (1 + grid.flat.ndim))
    for over, rows, table in choices:
        chances = table[rows.reshape(-1)].toarray().T[over.flat(every)]
        chances = chances.reshape(-1, *(1,) * (grid.flat.ndim - rows.ndim), *rows.shape)
        is_possible, product = (product > 0) & (chances > 0), product * chances
        np.maximum(product, _LEAST, out=product, where=is_possible)
    return product
