"""The host search's one kernel, which finds, for each query, the best row of its block.

The host lists jobs, each a tile of queries and the range of rows in their block. The kernel loops
over as many as there are, so it compiles again only when the rows have grown eightfold.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import batches, ranges, take
from jaxpomdp.backups import best_in_pages

_JOBS = 128  # in one call
_FIRST_FLOATS = 1 << 21
MOST_ROWS = 1 << 24  # up to here float32 holds an index exactly

Score = Callable[[Any, Any, Any], Any]  # [T, W] queries, [P, W] rows, [P] scales; gives [T, P]


class Shape(NamedTuple):
    tile: int  # queries in a job
    page: int  # rows scored at once
    staged: int  # queries sent in one call


class Queries(NamedTuple):
    """R queries in order of block: `rows[sources]`, each times one of a table of factors."""

    rows: np.ndarray  # [E, W]
    sources: np.ndarray  # [R]
    factors: np.ndarray  # [R]
    spans: np.ndarray  # [R, 2] where its block's rows begin and end, in the order of slots


@jax.jit(static_argnums=(0, 1))
def _scan(
    score: Score,
    page: int,
    shelved: jax.Array,  # [K, W]
    order: jax.Array,  # [K] the slots, block by block
    scales: jax.Array,  # [K] in that order
    staged: jax.Array,  # [E, W]
    factors: jax.Array | None,  # [F, W]
    jobs: jax.Array,  # [J, 2, T] each query's row of `staged`, and of `factors`
    spans: jax.Array,  # [J, 2] in `order`
    count: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    def run(job: jax.Array, found: tuple) -> tuple:
        (sources, factor_rows), (first, end) = take(jobs, job), take(spans, job)
        queries = take(staged, sources)
        if factors is not None:
            queries *= take(factors, factor_rows)

        def scores(places: jax.Array) -> jax.Array:
            return score(queries, take(shelved, take(order, places)), take(scales, places))

        return tuple(
            jax.lax.dynamic_update_index_in_dim(old, new, job, 0, allow_negative_indices=False)
            for old, new in zip(
                found, best_in_pages(scores, first, end, page, queries), strict=True
            )
        )

    nothing = jnp.zeros(jobs.shape[::2], staged.dtype), jnp.zeros(jobs.shape[::2], jnp.int32)
    return jax.lax.fori_loop(0, count, run, nothing)


@jax.jit(donate_argnums=0)
def _write(buffer: jax.Array, rows: jax.Array, at: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(buffer, rows, at, 0, allow_negative_indices=False)


def aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """A CPU device reads an array in place only if it begins on a 64-byte boundary."""
    size = shape[0] * shape[1] * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)


def _host_device() -> Any:
    """The CPU if JAX has it, even beside an accelerator, since the host waits on every call."""
    platforms = jax.config.values["jax_platforms"]
    return jax.local_devices(backend="cpu" if not platforms or "cpu" in platforms else None)[0]


class Scanner:
    """Holds a copy of a shelf's rows on the device, brought up to date when it is asked."""

    def __init__(self, score: Score, shape: Shape, most: int, factors: np.ndarray | None) -> None:
        self._score, self._shape, self._most, self._host_factors = score, shape, most, factors
        self._order = np.empty(0, np.int32)
        self.copied = 0  # rows
        self.compile_seconds = 0.0
        self.terms = 0.0  # (query, row, place) triples so far, padding included

    def _reserve(self, rows: np.ndarray) -> None:
        width, dtype = rows.shape[1], rows.dtype
        if not len(self._order):
            self._factors = jax.device_put(self._host_factors, _host_device())
            self._staged = aligned_zeros((self._shape.staged, width), dtype)
            self._written = aligned_zeros((min(256, max(4, (1 << 18) // width)), width), dtype)
            self._jobs = np.zeros((_JOBS, 2, self._shape.tile), np.int32)
            self._spans = np.zeros((_JOBS, 2), np.int32)
        room = max(256, min(_FIRST_FLOATS // width, 1 << 14))
        while room < len(rows):
            room *= 8
        # The slack lets the last write run past the last slot.
        room = min(room, self._most) + len(self._written)
        self._shelved, self.copied = (
            jax.device_put(np.zeros((room, width), dtype), _host_device()),
            0,
        )
        self._order, self._scales = np.zeros(room, np.int32), np.zeros(room, dtype)
        began = time.perf_counter()
        self._scan = _scan.lower(self._score, self._shape.page, *self._arguments(0)).compile()
        self._write = _write.lower(self._shelved, self._written, np.int32(0)).compile()
        self.compile_seconds += time.perf_counter() - began

    def _arguments(self, count: int) -> tuple:
        tables = self._shelved, self._order, self._scales, self._staged, self._factors
        return *tables, self._jobs, self._spans, np.int32(count)

    def _copy(self, rows: np.ndarray) -> None:
        if not len(self._order) or len(rows) + len(self._written) > len(self._order):
            self._reserve(rows)
        for first in range(self.copied, len(rows), len(self._written)):
            new = rows[first : first + len(self._written)]
            self._written[: len(new)] = new
            self._shelved = self._write(self._shelved, self._written, np.int32(first))
            self._shelved.block_until_ready()  # before `_written` is used again
        self.copied = len(rows)

    def best(
        self, rows: np.ndarray, slots: np.ndarray, scales: np.ndarray, queries: Queries
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each query's best score, and where in `slots` that is."""
        self._copy(rows)
        self._order[: len(slots)], self._scales[: len(slots)] = slots, scales
        sources, staged = queries.sources, self._shape.staged
        scores, places = np.empty(len(sources)), np.empty(len(sources), np.intp)
        for batch in batches(len(queries.rows), 1, staged):
            self._staged[: batch.stop - batch.start] = queries.rows[batch]
            at = ((sources >= batch.start) & (sources < batch.stop)).nonzero()[0]
            indices = np.stack([sources[at] % staged, queries.factors[at]])
            scores[at], places[at] = self._run(indices, queries.spans[at])
        return scores, places

    def _run(self, indices: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tile, page, _ = self._shape
        ranks = np.arange(len(spans)) - spans[:, 0].searchsorted(spans[:, 0])
        firsts = (ranks % tile == 0).nonzero()[0]
        members = np.minimum(firsts[:, None] + np.arange(tile), len(spans) - 1)  # [J, T]
        pages = ((np.diff(spans[firsts]) + page - 1) // page).sum()
        self.terms += float(pages) * tile * page * self._staged.shape[1]
        scores, places = np.empty(members.shape), np.empty(members.shape, np.intp)
        for batch in batches(len(firsts), 1, _JOBS):
            count = batch.stop - batch.start
            self._jobs[:count] = indices[:, members[batch]].swapaxes(0, 1)
            self._spans[:count] = spans[firsts[batch]]
            found = self._scan(*self._arguments(count))
            scores[batch], places[batch] = (np.asarray(array)[:count] for array in found)
        sizes = np.diff(firsts, append=len(spans))
        cells = ranges(np.zeros_like(sizes), sizes)
        return scores[cells], places[cells]
