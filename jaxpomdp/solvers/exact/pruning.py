"""Pruning a set of vectors to its upper envelope, with a true bound on what that lost."""

from collections.abc import Sequence

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model.blocks import Points
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.contest import Contest, Margins
from jaxpomdp.solvers.exact.plans import Plans, Sums

MOST_LOSS = 1.25  # of one pruning, in tolerances
_EPSILON = float(np.finfo(np.float64).eps)
_DISTINCT_FROM = 200  # beliefs
_GOLDEN = (5**0.5 - 1) / 2


def prune(
    terms: Sequence[tuple[Plans, Plans]], seeds: np.ndarray, tolerance: float, budget: Budget
) -> tuple[Plans, float]:
    """Of the sums of a left and a right plan of one term, those that make up the envelope.

    Also gives the most by which any other exceeds them at any belief. They keep their order, and
    their hints are beliefs at which they are best. The [N, W] `seeds` are tried first.
    """
    sums = Sums(terms)
    # Covers the centring, the sums, and a proof's mixture and difference.
    rounding = 2 * (sums.width + 4) * _EPSILON * sums.magnitude
    if sums.width == 1:
        only = np.ones((1, 1))
        return sums.plans(sums.best(only, budget), only), rounding
    tolerance = min(tolerance, 4 * sums.magnitude)
    kept, loss = _Kept(sums, tolerance, budget), 0.0
    kept.seed(sums.beliefs(seeds))
    contest = Contest(kept, Margins.around(tolerance, tolerance / 2), budget)
    for numbers in sums.contenders(budget):
        if (numbers := numbers[~np.isin(numbers, kept.numbers)]).size:
            leads = contest.leads(numbers, sums.vectors(numbers), sums.hints(numbers))
            is_undecided = leads > MOST_LOSS * tolerance
            if is_undecided.any():
                doubtful = np.setdiff1d(numbers[is_undecided], kept.numbers)
                kept.add(doubtful, sums.hints(doubtful))
            loss = leads.max(where=~is_undecided, initial=loss)
    order = kept.numbers.argsort()
    return sums.plans(kept.numbers[order], kept.witnesses[order]), loss + rounding


class _Kept:
    """Lark's filter: wherever a sum leads those that are kept, the best sum there joins them."""

    def __init__(self, sums: Sums, tolerance: float, budget: Budget) -> None:
        self._sums, self._least_lead, self._budget = sums, tolerance / 2, budget
        self.numbers = np.empty(0, np.int64)
        self.vectors, self.witnesses = np.empty((2, 0, sums.width))
        # Breaks ties, which are common on the simplex's faces. It is too small to undo a lead.
        nudge = 1 + np.arange(1, sums.width + 1) * _GOLDEN % 1
        self._nudge = min(tolerance / (16 * sums.magnitude), 1e-6) * nudge / nudge.sum()

    def add(self, numbers: np.ndarray, witnesses: np.ndarray) -> None:
        self._budget.require_room(len(self.numbers) + len(numbers))
        self.numbers = np.concatenate([self.numbers, numbers])
        self.vectors = np.concatenate([self.vectors, self._sums.vectors(numbers)])
        self.witnesses = np.concatenate([self.witnesses, witnesses])

    def seed(self, beliefs: np.ndarray) -> None:
        """Each must lead all the others, or a vector would stay however little it came to add."""
        numbers, witnesses = self._winners(beliefs)
        leads = self._leading(numbers, witnesses, over_later=True)
        leads[0] |= not leads.any()
        self.add(numbers[leads], witnesses[leads])

    def answer(self, numbers: np.ndarray, witnesses: np.ndarray) -> np.ndarray:
        numbers, witnesses = self._winners(witnesses)
        self._budget.spend(1e-4)
        is_new = (numbers[:, None] != self.numbers).all(axis=1)
        self.add(numbers[is_new], witnesses[is_new])
        return numbers

    def _winners(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best sums at these beliefs, without near twins, and the mean belief of each."""
        if len(beliefs) > _DISTINCT_FROM:  # games in their first steps share a few corners
            beliefs = Points(np.zeros(len(beliefs)), beliefs).distinct().weights
        beliefs = beliefs + self._nudge
        numbers, owners = np.unique(self._sums.best(beliefs, self._budget), return_inverse=True)
        witnesses = np.zeros((len(numbers), beliefs.shape[1]))
        np.add.at(witnesses, owners, beliefs)
        witnesses /= witnesses.sum(axis=1, keepdims=True)
        # In their own order, each could be the near twin of the one before, and only one get in.
        order = (numbers * _GOLDEN % 1).argsort()
        order = order[self._leading(numbers[order], witnesses[order], over_later=False)]
        return numbers[order], witnesses[order]

    def _leading(self, numbers: np.ndarray, witnesses: np.ndarray, over_later: bool) -> np.ndarray:
        """[N] whether each clearly leads the earlier ones, or all the others, at its witness."""
        vectors, each = self._sums.vectors(numbers), np.arange(len(numbers))
        leading = np.empty(len(numbers), bool)
        for at in batches(len(numbers), len(numbers)):
            scores = witnesses[at] @ vectors.T
            self._budget.spend(2e-5 + 2e-9 * scores.size)
            is_close = scores > scores[:, at].diagonal()[:, None] - self._least_lead
            is_close &= each != each[at, None] if over_later else each < each[at, None]
            leading[at] = ~is_close.any(axis=1)
        return leading
