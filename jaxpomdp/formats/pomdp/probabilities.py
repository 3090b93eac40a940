"""Builds T or O as a sparse matrix, visiting only the cells that can end up non-zero.

A row's *base* is the last statement that sets all of it. The row's candidate cells are the
non-zeros of its base, and those of the later statements that set one column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.formats.pomdp import spans
from jaxpomdp.formats.pomdp.assignments import Assignments
from jaxpomdp.formats.pomdp.cover import NONE, Cover, by_wildcards, key
from jaxpomdp.formats.pomdp.tokens import ANY


class _Columns(NamedTuple):
    """Row i has the candidates `pool[begin[i]:][:length[i]] - origin[i]`."""

    pool: np.ndarray
    begin: np.ndarray  # [R]
    length: np.ndarray  # [R]
    origin: np.ndarray  # [R]


class ProbabilityRows:
    """The A x S rows of a table, whose sizes are known before any of them is built."""

    def __init__(self, table: Assignments) -> None:
        self._table = table
        self._bases = Cover(table.fields[:2], table.shape, table.fields[2] == ANY)
        self._every_column = np.arange(table.shape[2])
        self._nonzero = np.flatnonzero(table.numbers)
        self._patches = list(self._index_patches())
        num_rows = table.shape[0] * table.shape[1]
        self.sizes = np.zeros(num_rows, np.int64)  # [A x S] at least the count of non-zeros
        for first in range(0, num_rows, spans.BATCH):
            batch = slice(first, min(first + spans.BATCH, num_rows))
            for columns in self._candidates(self._rows(batch)):
                self.sizes[batch] += columns.length

    def matrix(self) -> scipy.sparse.csr_array:
        """[A x S, columns]."""
        blocks = [self._block(self._rows(batch)) for batch in spans.batches(self.sizes)]
        return scipy.sparse.vstack(blocks, format="csr")

    def _rows(self, batch: slice) -> np.ndarray:
        """[2, R] actions and states."""
        return np.stack(np.divmod(np.arange(batch.start, batch.stop), self._table.shape[1]))

    def _index_patches(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Non-zero statements for one column, ordered by their rows and then by their place."""
        table = self._table
        live = table.cover.unrepeated()
        live = live[(table.fields[2, live] != ANY) & (table.numbers[table.first[live]] != 0)]
        for group, strides in by_wildcards(table.fields[:2], live, table.shape):
            strides = strides * len(table.head)
            keys = key(table.fields[:2, group], strides) + group
            order = np.argsort(keys, kind="stable")
            yield strides, keys[order], table.fields[2, group[order]]

    def _candidates(self, rows: np.ndarray) -> Iterator[_Columns]:
        table, width = self._table, self._table.shape[2]
        base = self._bases.last(rows)
        first, count = table.first[base], np.where(base == NONE, 0, table.count[base])
        zero = np.zeros_like(base)

        # One number fills the whole row, or just the diagonal.
        is_filled, is_identity = (count == 1) & (table.numbers[first] != 0), table.is_identity[base]
        filled = is_filled * np.where(is_identity, 1, width)
        yield _Columns(self._every_column, rows[1] * is_identity, filled, zero)

        if (count > 1).any():
            origin = first + rows[1] * width * (count > width)
            begin, end = np.searchsorted(self._nonzero, [origin, origin + width * (count > 1)])
            yield _Columns(self._nonzero, begin, end - begin, origin)

        for strides, keys, columns in self._patches:
            wanted = key(rows, strides)
            begin, end = np.searchsorted(keys, [wanted + base + 1, wanted + len(table.head)])
            yield _Columns(columns, begin, end - begin, zero)

    def _block(self, rows: np.ndarray) -> scipy.sparse.csr_array:
        width = self._table.shape[2]
        found = []
        for pool, begin, length, origin in self._candidates(rows):
            row, at = spans.expand(begin, length)
            found.append(row * width + pool[at] - origin[row])
        flat = np.sort(np.concatenate(found), kind="stable")
        row, column = np.divmod(flat[np.diff(flat, prepend=-1) != 0], width)
        values = self._table.at(np.vstack([rows[:, row], column]))
        kept = values != 0
        entries = (values[kept], (row[kept].astype(np.int32), column[kept].astype(np.int32)))
        return scipy.sparse.csr_array(entries, shape=(rows.shape[1], width))
