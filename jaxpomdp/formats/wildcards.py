"""Covers a table with few entries, by a wildcard for each axis along which its rows repeat.

No two entries cover the same cell, so a reader's rule for overwriting never matters.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import ranges
from jaxpomdp.formats.pomdp.spans import batches
from jaxpomdp.formats.pomdp.tokens import ANY

_COVERED = -1  # in place of a cell's wildcards, once another cell's stand for it


class Entries(NamedTuple):
    fields: list[np.ndarray]  # [N] for each axis: a position, or ANY
    columns: np.ndarray  # [N]
    numbers: np.ndarray  # [N]


def as_column(numbers: np.ndarray) -> scipy.sparse.csr_array:
    """[N, 1] with its zeros stored, so that no row is empty."""
    count = numbers.size
    parts = numbers.ravel() + 0.0, np.zeros(count, np.int32), np.arange(count + 1, dtype=np.int32)
    return scipy.sparse.csr_array(parts, (count, 1))


def as_rows(likelihoods: Iterable[np.ndarray]) -> scipy.sparse.csr_array:
    """[A x S', Z], from each action's [Z, S']."""
    return scipy.sparse.vstack([scipy.sparse.csr_array(t.T) for t in likelihoods], format="csr")


class Wildcards:
    """For a table with no empty row, whose rows are the cells of a grid of this shape."""

    def __init__(self, table: scipy.sparse.csr_array, shape: Sequence[int]) -> None:
        self._table, self._shape, self._kept = table, shape, list(shape)
        keys = _row_keys(table)
        for axis in range(len(shape)):
            grid = self._along(axis, keys)
            if (grid == grid[:, :1]).all():
                keys, self._kept[axis] = grid[:, 0].ravel(), 1
        varying = [axis for axis, matters in enumerate(self.matters) if matters]
        self._bits = {axis: 1 << place for place, axis in enumerate(varying)}
        stars = np.zeros(len(keys), np.int64)  # each cell's wildcard axes, as bits
        for axis in reversed(varying):
            grid, marks = self._along(axis, keys), self._along(axis, stars)
            repeats = ((grid == grid[:, :1]) & (marks == marks[:, :1])).all(axis=1, keepdims=True)
            marks[:, :1] |= self._bits[axis] * repeats
            np.copyto(marks[:, 1:], _COVERED, where=repeats)
        self._cells = np.flatnonzero(stars != _COVERED)
        self._stars = stars[self._cells]

    @property
    def matters(self) -> list[bool]:
        """For each axis, whether the rows depend on it at all."""
        return [size > 1 for size in self._kept]

    def _along(self, axis: int, cells: np.ndarray) -> np.ndarray:
        return cells.reshape(math.prod(self._kept[:axis]), self._kept[axis], -1)

    def _positions(self, axis: int, cells: np.ndarray) -> np.ndarray:
        return cells // math.prod(self._kept[axis + 1 :]) % self._kept[axis]

    def entries(self) -> Iterator[Entries]:
        """In batches. Zeros are left out, unless there is nothing else."""
        table, rows = self._table, np.zeros_like(self._cells)
        for axis in self._bits:
            rows += self._positions(axis, self._cells) * math.prod(self._shape[axis + 1 :])
        firsts, ends = table.indptr[rows], table.indptr[rows + 1]
        for batch in batches(ends - firsts):
            owners, stored = ranges(firsts[batch], ends[batch])
            if self._bits:
                kept = table.data[stored] != 0
                owners, stored = owners[kept], stored[kept]
            cells, stars = self._cells[batch], self._stars[batch]
            fields = [np.full(len(owners), ANY)] * len(self._shape)
            for axis, bit in self._bits.items():
                fields[axis] = np.where(stars & bit, ANY, self._positions(axis, cells))[owners]
            yield Entries(fields, table.indices[stored], table.data[stored])


def _row_keys(table: scipy.sparse.csr_array) -> np.ndarray:
    """[R] 64-bit hashes, by SplitMix64's mixing of each entry's column and bits."""
    keys = table.indices.astype(np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += table.data.view(np.uint64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys if table.nnz == table.shape[0] else np.add.reduceat(keys, table.indptr[:-1])
