"""Graph search on whole arrays of nodes, with no recursion."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import ranges

BATCH = 1 << 17  # links handled at a time, so that temporaries stay in cache
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def spans(bounds: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The entries of these rows: the place in `rows` that each is from, and its index."""
    return ranges(bounds[rows], bounds[rows + 1])


def bounds_of(sizes: np.ndarray) -> np.ndarray:
    """[N + 1] from the [N] sizes of rows that lie end to end."""
    bounds = np.zeros(len(sizes) + 1, np.int32)
    sizes.cumsum(out=bounds[1:])
    return bounds


def pieces(weights: np.ndarray) -> list[slice]:
    """Slices over [N] items that each weigh about a batch. There is one at least."""
    if weights.sum() <= BATCH:
        return [slice(0, len(weights))]
    cuts = run_starts((weights.cumsum() - weights) // BATCH).tolist()
    return list(itertools.starmap(slice, itertools.pairwise([*cuts, len(weights)])))


def run_starts(values: np.ndarray) -> np.ndarray:
    """The places at which a run of equal values begins."""
    is_first = np.empty(len(values), bool)
    is_first[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return is_first.nonzero()[0]


def distinct(values: np.ndarray) -> np.ndarray:
    """Sorted. On many integers this is several times quicker than `np.unique`, which hashes."""
    ordered = np.sort(values)
    return ordered[run_starts(ordered)]


def adjacency(sources: np.ndarray, targets: np.ndarray, size: int) -> scipy.sparse.csr_array:
    """With each link once, as SciPy's search for strong components needs."""
    return scipy.sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), (size, size))


def strong_components(graph: scipy.sparse.csr_array) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components

    return connected_components(graph, connection="strong")[1]


def flooded(graph: scipy.sparse.csr_array, roots: np.ndarray) -> np.ndarray:
    """[N] bool: the nodes that the roots lead to, and the roots."""
    from scipy.sparse.csgraph import breadth_first_order

    size, links = graph.shape[0], len(graph.indices) + len(roots)
    parts = (
        np.append(graph.indices, roots.astype(np.int32)),
        np.append(graph.indptr, np.int32(links)),
    )
    joined = scipy.sparse.csr_array((np.ones(links), *parts), (size + 1, size + 1))  # at one root
    reached = np.zeros(size, bool)
    reached[breadth_first_order(joined, size, return_predecessors=False)[1:]] = True
    return reached


class Numbering:
    """Numbers int64 keys from 0 as they come: a hash table that probes a whole array at once."""

    def __init__(self) -> None:
        self.count, self.keys, self._slots = 0, np.empty(0, np.int64), np.empty(0, np.int32)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        if self.count + len(keys) >= len(self.keys):
            self._grow(self.count + len(keys))
        table, numbers = self._slots, np.empty(len(keys), np.int32)
        waiting, slots = np.arange(len(keys)), self._homes(keys)
        while len(waiting):
            free = (table[slots] < 0).nonzero()[0]
            table[slots[free]] = free  # of rival claims to a slot, one stands
            new = free[table[slots[free]] == free]
            first, self.count = self.count, self.count + len(new)
            table[slots[new]], self.keys[first : self.count] = (
                np.arange(first, self.count),
                keys[new],
            )
            numbers[waiting] = held = table[slots]
            missed = (self.keys[held] != keys).nonzero()[0]
            waiting, keys, slots = waiting[missed], keys[missed], (slots[missed] + 1) % len(table)
        return numbers

    def _homes(self, keys: np.ndarray) -> np.ndarray:
        mixed = keys.astype(np.uint64) * _GOLDEN
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN
        return (mixed >> np.uint64(65 - len(self._slots).bit_length())).view(np.int64)

    def _grow(self, count: int) -> None:
        old, room = self.keys[: self.count], 1 << max(count, 1 << 12).bit_length()
        self.keys, self._slots = np.empty(room, np.int64), np.full(2 * room, -1, np.int32)
        self.keys[: len(old)] = old
        for first in range(0, len(old), BATCH):
            slots = self._homes(old[first : first + BATCH])
            numbers = np.arange(first, first + len(slots))
            while len(numbers):
                is_free = self._slots[slots] < 0
                self._slots[slots[is_free]] = numbers[is_free]
                missed = self._slots[slots] != numbers
                numbers, slots = numbers[missed], (slots[missed] + 1) % len(self._slots)


class Explored(NamedTuple):
    keys: np.ndarray  # [N] of each node
    roots: np.ndarray  # [R] nodes
    sources: np.ndarray  # [E] rising, if `expand` keeps its links in order
    targets: np.ndarray  # [E]
    tags: np.ndarray  # [E], or empty


def explore(
    roots: np.ndarray,
    expand: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]],
    degrees: Callable[[np.ndarray], np.ndarray],
    require: Callable[[int, int], None],
) -> Explored:
    """The graph that some int64 keys lead to.

    Args:
        expand: keys -> for each of their links, the place of its source, its target's key, a tag.
        degrees: keys -> about how many links each has.
        require: is told the nodes and links so far, and may raise.
    """
    numbering, done, links, parts = Numbering(), 0, 0, []
    firsts = numbering(roots)
    while done < numbering.count:
        frontier = numbering.keys[done : min(numbering.count, done + BATCH)]
        for piece in pieces(degrees(frontier)):
            places, keys, tags = expand(frontier[piece])
            sources = (places + (done + piece.start)).astype(np.int32)
            parts.append((sources, numbering(keys), tags.astype(np.int32)))
            require(numbering.count, links := links + len(keys))
        done += len(frontier)
    return Explored(numbering.keys[:done], firsts, *map(np.concatenate, zip(*parts, strict=True)))


def explore_at_once(
    roots: np.ndarray,
    expand: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]],
    count: int,
) -> Explored:
    """The same where all keys are below `count`, and few enough to expand whether reached or not.

    A deep graph then costs no more than a shallow one.
    """
    sources, targets, tags = expand(np.arange(count))
    is_reached = flooded(adjacency(sources, targets, count), roots)
    numbers, kept = (is_reached.cumsum() - 1).astype(np.int32), is_reached[sources]
    links = numbers[sources[kept]], numbers[targets[kept]], tags[kept].astype(np.int32)
    return Explored(np.flatnonzero(is_reached), numbers[roots], *links)
