"""Whether vectors lead a field of rivals at any belief, with a proof for each that does not.

The checks get dearer as fewer are left: one likely belief and the rival that is best there; then
simplex steps, for all at once; then HiGHS, one by one.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from jaxpomdp.arrays import batches, row_products
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.games import Games, solve_by_highs

_WIDEST_BATCHED = 300  # states; a step costs their square
_STEPS_PER_STATE = 30  # after which a game is taken to be cycling
_MOST_ENTRANTS = 4096
_BATCH_FLOATS = 1 << 18
_FLOAT_BYTES = 32  # with working copies


class Field(Protocol):
    vectors: np.ndarray  # [K, W]; may grow

    def answer(self, numbers: np.ndarray, witnesses: np.ndarray) -> np.ndarray:
        """Hears of entrants that lead at these [N, W] beliefs. Returns those that may leave."""


class Margins(NamedTuple):
    """The gaps between these leads leave every decision room for rounding."""

    witnessed: float  # a belief with a greater lead goes to the field
    sought: float  # what a proof aims at
    proven: float  # a proof of this much settles an entrant

    @classmethod
    def around(cls, lead: float, room: float) -> "Margins":
        return cls(lead - room, lead, lead + room / 2)


def heats(count: int, width: int, budget: Budget) -> Iterator[np.ndarray]:
    """The numbers up to `count`, as many at a time as suit one contest."""
    each = max((min(width, _WIDEST_BATCHED) + 1) ** 2, width, _BATCH_FLOATS // _MOST_ENTRANTS)
    floats = min(max(_BATCH_FLOATS, 64 * each), budget.scratch / _FLOAT_BYTES)
    return (np.arange(at.start, at.stop) for at in batches(count, each, int(floats)))


class Contest:
    def __init__(self, field: Field, margins: Margins, budget: Budget) -> None:
        self._field, self._margins, self._budget = field, margins, budget

    def leads(self, numbers: np.ndarray, vectors: np.ndarray, hints: np.ndarray) -> np.ndarray:
        """[N] true bounds on how far each of [N, W] vectors leads the field, rounding aside.

        Those that the field let leave get -inf. Any other exceeds `proven` only if no solver could
        decide it. `hints` has a belief for each to try first.
        """
        rivals, _, leaves = self._try(numbers, vectors, hints)
        columns = vectors - self._field.vectors[rivals]
        leads = np.where(leaves, -np.inf, columns.max(axis=1))
        live = np.flatnonzero(leads > self._margins.proven)
        if live.size and vectors.shape[1] <= _WIDEST_BATCHED:
            # A basis that goes wrong gives a proof that fails, and so ends up with HiGHS.
            with np.errstate(all="ignore"):
                games = Games(columns[live] - self._margins.sought, rivals[live])
                leads[live] = self._play(games, numbers[live], vectors[live])
        for left in np.flatnonzero(~(leads <= self._margins.proven)):
            leads[left] = self._settle(numbers[left], vectors[left])
        return leads

    def _try(
        self, numbers: np.ndarray, vectors: np.ndarray, beliefs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The best rival at each one's belief, whether it led there, and whether it leaves."""
        field, leaves = self._field, np.zeros(len(numbers), bool)
        values, rivals = self._budget.best(beliefs, field.vectors)
        led = row_products(beliefs, vectors) - values > self._margins.witnessed
        if led.any():
            leaves[_places(numbers, field.answer(numbers[led], beliefs[led]))] = True
            if (again := led & ~leaves).any():
                rivals[again] = self._budget.best(beliefs[again], field.vectors)[1]
        return rivals, led, leaves

    def _play(self, games: Games, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        field, (count, width) = self._field, vectors.shape
        leads, live, steps = np.full(count, np.inf), np.arange(count), 0
        while live.size and steps < _STEPS_PER_STATE * width:
            self._budget.spend(1.5e-4 + len(live) * (1e-7 + 4e-9 * (width + 2) ** 2))
            known = len(field.vectors)
            rivals, led, leaves = self._try(numbers, vectors, games.beliefs())
            steps = steps + 1 if len(field.vectors) == known else 0
            moved = games.step(vectors - field.vectors[rivals] - self._margins.sought, rivals)
            is_covered = games.values <= 0
            if (covered := np.flatnonzero(is_covered)).size:
                mixtures = games.mixtures(covered, field.vectors)
                leads[live[covered]] = (vectors[covered] - mixtures).max(axis=1)
            leads[live[leaves]] = -np.inf
            stay = np.flatnonzero((moved | led) & ~(is_covered | leaves))
            if len(stay) < len(live):
                games.keep(stay)
                live, numbers, vectors = live[stay], numbers[stay], vectors[stay]
        return leads

    def _settle(self, number: int, vector: np.ndarray) -> float:
        field, margins, known = self._field, self._margins, 0
        while len(field.vectors) > known:
            known, columns = len(field.vectors), vector - field.vectors
            self._budget.spend(1e-5 + 2e-9 * columns.size)
            if (lead := columns.max(axis=1).min()) <= margins.proven:
                break
            self._budget.spend(2e-3 + 1e-6 * columns.size)
            belief, weights = solve_by_highs(columns - margins.sought, self._budget.seconds_left)
            if (lead := min(lead, (weights @ columns).max())) <= margins.proven:
                break
            if self._try(np.array([number]), vector[None], belief[None])[2][0]:
                return -np.inf
        return float(lead)


def _places(ordered: np.ndarray, sought: np.ndarray) -> np.ndarray:
    """Where those of `sought` that occur in `ordered` are."""
    places = np.minimum(ordered.searchsorted(sought), len(ordered) - 1)
    return places[ordered[places] == sought]
