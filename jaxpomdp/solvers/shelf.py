"""Rows kept by block, and the best of them for a query. Scores only ever guide choices."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import contract
from jaxpomdp.solvers.columns import Columns
from jaxpomdp.solvers.scan import MOST_ROWS, Queries, Scanner, Score, Shape

_WORTH_COMPILING = 0.15  # nominal seconds


def products(queries: Any, rows: Any, _: Any) -> Any:
    return contract("tw,pw->tp", queries, rows) if isinstance(rows, jax.Array) else queries @ rows.T


def savings(inverses: Any, points: Any, gains: Any) -> Any:
    """Each point's gain, times the share of it that fits under 1 / each query."""
    if isinstance(points, np.ndarray) and points.shape[1] < 48:  # NumPy is slow along short axes
        return gains / (inverses.T[:, :, None] * points.T.copy()[:, None]).max(axis=0)
    return gains / (inverses[:, None] * points).max(axis=-1)


class Speeds(NamedTuple):
    """Nominal (query, row, place) triples a second, and the seconds that a job and a call add."""

    host: float
    device: float
    job: float
    call: float


class Shelf:
    """Small queries stay on the host, since handing work to the device has a cost of its own."""

    def __init__(
        self,
        score: Score,
        shape: Shape,
        speeds: Speeds,
        size: tuple[int, int],  # the most rows, and their width
        dtype: np.dtype,
        factors: np.ndarray | None = None,  # [F, W]
    ) -> None:
        most, width = min(size[0], MOST_ROWS), size[1]
        self._score, self._shape, self._speeds, self._factors = score, shape, speeds, factors
        self._columns = Columns(most, rows=np.empty((0, width), dtype))
        self._fits_device = dtype == jnp.result_type(float)
        self.scanner = Scanner(score, shape, most, factors)
        self._forgone = 0.0  # seconds that the device would have saved, had it been compiled
        self.work = 0.0  # nominal seconds
        self.terms = 0.0
        self.clear()

    @property
    def rows(self) -> np.ndarray:
        """[K, W], by slot."""
        return self._columns.rows

    def clear(self) -> None:
        self.slots, self._blocks = np.empty((2, 0), np.int32)  # of the rows on offer, by block
        self._columns.keep(self.slots)
        self.scanner.copied = 0

    def append(self, rows: np.ndarray, blocks: np.ndarray) -> None:
        """Put [N, W] rows in the next slots, and on offer in their [N] blocks."""
        slots = np.concatenate([self.slots, self._columns.append(rows=rows)])
        self.offer(slots, np.concatenate([self._blocks, blocks]))

    def offer(self, slots: np.ndarray, blocks: np.ndarray) -> None:
        """Leave only these slots on offer."""
        order = blocks.argsort(kind="stable")
        self.slots, self._blocks = slots[order], blocks[order]

    def best(
        self,
        rows: np.ndarray,  # [E, W]
        blocks: np.ndarray,  # [R]
        sources: np.ndarray | None = None,  # [R]
        factors: np.ndarray | None = None,  # [R]
        scales: np.ndarray | None = None,  # one for each of `slots`
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best score and slot in each block, for `rows[sources]` times those of the factors.

        An empty block gives -inf and slot 0.
        """
        scores, slots = np.full(len(blocks), -np.inf), np.zeros(len(blocks), np.intp)
        spans = self._blocks.searchsorted(blocks[:, None] + np.arange(2))
        asked = blocks.argsort(kind="stable")
        asked = asked[spans[asked, 0] < spans[asked, 1]]
        if not asked.size:
            return scores, slots
        dtype, spans = self.rows.dtype, spans[asked]
        sources = asked if sources is None else sources[asked]
        factors = sources if factors is None else factors[asked]
        queries = Queries(rows.astype(dtype, copy=False), sources, factors, spans)
        scales = np.zeros(len(self.slots), dtype) if scales is None else scales.astype(dtype)
        cuts = [0, *((spans[1:, 0] != spans[:-1, 0]).nonzero()[0] + 1).tolist(), len(spans)]
        if self._suits_device(np.diff(cuts), np.diff(spans[cuts[:-1]])[:, 0]):
            scores[asked], places = self.scanner.best(self.rows, self.slots, scales, queries)
        else:
            scores[asked], places = self._best_on_host(scales, queries, cuts)
        slots[asked] = self.slots[places]
        return scores, slots

    def _suits_device(self, asking: np.ndarray, offered: np.ndarray) -> bool:
        """From the counts of queries and of rows in each block. Adds the cheaper side's work."""
        (tile, page, _), speeds, width = self._shape, self._speeds, self.rows.shape[1]
        terms = float(asking @ offered) * width
        jobs = float(-(-asking // tile) @ -(-offered // page))
        # Each block's rows are read once, however few queries it has.
        host = 2e-5 * len(asking) + terms / speeds.host + 5e-10 * width * float(offered.sum())
        device = speeds.call + jobs * (speeds.job + tile * page * width / speeds.device)
        self._forgone += max(host - device, 0)
        suits = self._fits_device and device < host and self._forgone > _WORTH_COMPILING
        self.terms += terms
        self.work += (device if suits else host) + 1e-4 + 1e-9 * width * float(asking.sum())
        return suits

    def _best_on_host(
        self, scales: np.ndarray, queries: Queries, cuts: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        scores, places = np.empty(cuts[-1]), np.empty(cuts[-1], np.intp)
        width = self.rows.shape[1]
        for first, end in itertools.pairwise(cuts):
            low, high = queries.spans[first].tolist()
            is_all = high - low == len(self.rows) and (np.diff(self.slots) > 0).all()
            rows = self.rows if is_all else self.rows[self.slots[low:high]]
            floats = max(len(rows), width) if self._score is products else rows.size
            size = max((1 << 17) // floats, 64 if self._score is products else 1)
            for batch in range(first, end, size):
                at = slice(batch, min(batch + size, end))
                tile = queries.rows[queries.sources[at]]
                if self._factors is not None:
                    tile *= self._factors[queries.factors[at]]
                found = self._score(tile, rows, scales[low:high])
                winners = found.argmax(axis=1)
                scores[at], places[at] = found[np.arange(len(found)), winners], low + winners
        return scores, places
