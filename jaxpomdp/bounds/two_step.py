"""The tighter informed bound (TIB) of Krale et al., 2025: each state is seen two steps late.

With b[s,a,o] the posterior after a and o from a known state s,

    Q(b,a) = R(b,a) + discount * sum_o max_c sum_s b(s) P(o|s,a) Q(b[s,a,o], c).
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import batches
from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact
from jaxpomdp.model.exact import DENSE_FROM
from jaxpomdp.model.outcomes import count_outcomes, outcomes

# Posteriors that differ only by rounding are merged by cutting this many bits off each entry.
# That moves a value by at most _CUT of the largest one, which the bound adds back.
_CUT_BITS = 10
_CUT = 2.0 ** (_CUT_BITS - 52)


@dataclasses.dataclass(frozen=True, eq=False)
class Posteriors:
    """The distinct beliefs that one step from a known state can give."""

    exact: Exact
    beliefs: scipy.sparse.csr_array | np.ndarray  # [P, S]
    chance: np.ndarray  # [S, Z, A] P(o | s, a)
    which: np.ndarray  # [S, Z, A] the row of b[s,a,o]; any row where the chance is 0

    @staticmethod
    def bytes_needed(exact: Exact) -> int:
        """An upper estimate, from the sizes alone, of the memory that the bound takes."""
        actions = len(exact.reward)
        entries = count_outcomes(exact)
        rows = min(entries, exact.likelihood.size)
        return int(64 * entries + 8 * actions * (2 * exact.likelihood.size + 28 * rows))

    @classmethod
    def of(cls, exact: Exact) -> "Posteriors":
        joint = outcomes(exact).tocsr()  # [A x Z x S, S']
        chance = joint.sum(axis=1)
        possible = np.flatnonzero(chance)
        beliefs = joint[possible]
        beliefs.eliminate_zeros()
        beliefs.data /= np.repeat(chance[possible], np.diff(beliefs.indptr))
        bits = beliefs.data.view(np.int64)
        bits[:] = (bits + (1 << _CUT_BITS - 1)) >> _CUT_BITS << _CUT_BITS
        distinct, rows = _distinct_rows(beliefs)
        which = np.zeros(len(chance), np.intp)
        which[possible] = rows
        if distinct.nnz >= DENSE_FROM * np.prod(distinct.shape):
            distinct = distinct.toarray()
        by_state = (table.reshape(exact.likelihood.shape).T.copy() for table in (chance, which))
        return cls(exact, distinct, *by_state)

    def weighed(self, q_values: np.ndarray) -> np.ndarray:
        """P(o|s,a) Q(b[s,a,o], c), as [S, C x Z x A], given [P, A] values of Q."""
        weighed = self.chance[:, None] * np.moveaxis(q_values.T[:, self.which], 0, 1)
        return np.ascontiguousarray(weighed).reshape(len(weighed), -1)

    def terms(
        self, weighed: np.ndarray, beliefs: scipy.sparse.csr_array | np.ndarray
    ) -> np.ndarray:
        """The terms of the sum over o above, at [N, S] beliefs: [N, Z, A]."""
        _, observations, actions = self.chance.shape
        terms = np.empty((beliefs.shape[0], observations * actions))
        for batch in batches(len(terms), weighed.shape[1]):
            sums = (beliefs[batch] @ weighed).reshape(-1, actions, observations * actions)
            sums.max(axis=1, out=terms[batch])
        return terms.reshape(-1, observations, actions)

    def look_ahead(
        self, weighed: np.ndarray, beliefs: scipy.sparse.csr_array | np.ndarray
    ) -> np.ndarray:
        """The right-hand side above at [N, S] beliefs: [N, A]."""
        future = np.concatenate(
            [
                np.einsum("nza->na", self.terms(weighed, beliefs[batch]))
                for batch in batches(beliefs.shape[0], self.chance[0].size, 1 << 20)
            ]
        )
        return beliefs @ self.exact.reward.T + self.exact.discount * future


def _distinct_rows(matrix: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The distinct rows, and the place of each row among them. A hash only proposes a match."""
    hashes = matrix @ np.random.default_rng(0).random(matrix.shape[1])
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    differs = np.diff((matrix != matrix[firsts[groups]]).indptr) > 0
    twins = np.where(differs, np.arange(len(hashes)), firsts[groups])
    kept, places = np.unique(twins, return_inverse=True)
    return matrix[kept], places


@dataclasses.dataclass(frozen=True, eq=False)
class TwoStepBound:
    posteriors: Posteriors
    q_values: np.ndarray  # [P, A] at or above the optimal ones

    @functools.cached_property
    def _weighed(self) -> np.ndarray:
        return self.posteriors.weighed(self.q_values)

    @functools.cached_property
    def rounding(self) -> float:
        return _rounding(self.posteriors.exact, self.q_values)

    def at(self, beliefs: scipy.sparse.csr_array | np.ndarray) -> np.ndarray:
        """An upper bound on the optimal reward at [N, S] beliefs: [N]."""
        return self.posteriors.look_ahead(self._weighed, beliefs).max(axis=1) + self.rounding

    def after(self, beliefs: np.ndarray) -> np.ndarray:
        """[N, Z, A] bounds on each successor's value times its chance."""
        return self.posteriors.terms(self._weighed, beliefs) + self.rounding


def _rounding(exact: Exact, q_values: np.ndarray) -> float:
    return exact.rounding(q_values) + 2 * _CUT * (
        np.abs(q_values).max() + np.abs(exact.reward).max()
    )


def tib_sequence(
    posteriors: Posteriors, q_values: np.ndarray, tolerance: float
) -> Iterator[TwoStepBound]:
    """True bounds that approach TIB, starting from [A, S] values such as FIB's."""
    exact, beliefs = posteriors.exact, posteriors.beliefs
    for iterate in iterates(
        lambda q: posteriors.look_ahead(posteriors.weighed(q), beliefs),
        beliefs @ q_values.T,
        tolerance * (1 - exact.discount),
    ):
        excess = iterate.interval(exact.discount, _rounding(exact, iterate.point))[1]
        yield TwoStepBound(posteriors, iterate.image + excess)
