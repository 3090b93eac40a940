"""Finds the last statement that covers a cell, without expanding any wildcard."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxpomdp.formats.pomdp.tokens import ANY

NONE = -1  # in place of a statement's number; it precedes them all


def by_wildcards(
    fields: np.ndarray, chosen: np.ndarray, shape: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group the `chosen` statements by the axes that they fix; `fields` is [K, N].

    Yields each group with its strides [K], which are 0 on the wildcard axes. A statement covers
    exactly the cells that share its `key` under those strides.
    """
    axes = np.arange(len(fields))
    strides = np.cumprod([1, *shape[len(fields) - 1 : 0 : -1]])[::-1]
    patterns = key(fields[:, chosen] != ANY, 1 << axes)
    for pattern in np.flatnonzero(np.bincount(patterns)):
        yield chosen[patterns == pattern], strides * (pattern >> axes & 1)


def key(cells: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """[K, M] indices to [M] integers."""
    keys = np.zeros(cells.shape[1], np.int64)
    for axis in np.flatnonzero(strides):
        keys += cells[axis] * strides[axis]
    return keys


class Cover:
    """An index over some statements, all by default, and over the axes that `fields` [K, N] has."""

    def __init__(
        self, fields: np.ndarray, shape: Sequence[int], among: np.ndarray | None = None
    ) -> None:
        chosen = np.arange(fields.shape[1]) if among is None else np.flatnonzero(among)
        self._groups = []
        for group, strides in by_wildcards(fields, chosen, shape):
            keys = key(fields[:, group], strides)
            order = np.argsort(keys, kind="stable")
            last = order[np.diff(keys[order], append=-1) != 0]
            self._groups.append((strides, keys[last], group[last]))

    def unrepeated(self) -> np.ndarray:
        """The statements, less those that a later one with the same fields replaces."""
        return np.concatenate([np.empty(0, int), *(group for _, _, group in self._groups)])

    def last(self, cells: np.ndarray) -> np.ndarray:
        """For [K, M] indices, the number of the last statement that covers each cell, or `NONE`."""
        last = np.full(cells.shape[1], NONE)
        for strides, keys, group in self._groups:
            wanted = key(cells, strides)
            at = np.searchsorted(keys[:-1], wanted)
            np.maximum(last, group[at], out=last, where=keys[at] == wanted)
        return last
