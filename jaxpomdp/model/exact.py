"""A model in float64 on the host. Every reported bound rests on these tables alone."""

import dataclasses
import functools

import numpy as np
import scipy.sparse

_EPSILON = float(np.finfo(np.float64).eps)
_DENSE_FROM = 0.1  # the density from which BLAS beats a sparse product


def by_action(actions: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each action that occurs, with the places where it does."""
    return [(action, np.flatnonzero(actions == action)) for action in set(actions.tolist())]


@dataclasses.dataclass(frozen=True, eq=False)
class Exact:
    """Rows sum to 1 and rewards are maximised. `discount` is NaN where the model has none."""

    transition: scipy.sparse.csr_array  # [A x S, S'], row a * S + s
    likelihood: np.ndarray  # [A, Z, S']
    reward: np.ndarray  # [A, S]
    start: np.ndarray  # [S]
    discount: float

    @functools.cached_property
    def moves(self) -> list[scipy.sparse.csr_array]:
        """[S, S'] for each action."""
        actions, states = self.reward.shape
        return [self.transition[a * states : (a + 1) * states] for a in range(actions)]

    @functools.cached_property
    def _operators(self) -> list[tuple[np.ndarray | scipy.sparse.sparray, ...]]:
        """Each action's matrix and its transpose, in the form that multiplies faster."""
        chosen = [
            move.toarray() if move.nnz >= _DENSE_FROM * move.shape[0] ** 2 else move
            for move in self.moves
        ]
        return [(move, move.T) for move in chosen]

    def push(self, beliefs: np.ndarray, action: int) -> np.ndarray:
        """The next state's distribution, for [S] or [B, S]."""
        return (self._operators[action][1] @ beliefs.T).T

    def pull(self, values: np.ndarray, action: int) -> np.ndarray:
        """The expected next value from each state, for [S'] or [B, S']."""
        return (self._operators[action][0] @ values.T).T

    def joint(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """P(observation, next state) after one action for each belief: [B, Z, S']."""
        joint = np.empty((len(beliefs), *self.likelihood.shape[1:]))
        for action, rows in by_action(actions):
            joint[rows] = self.push(beliefs[rows], action)[:, None] * self.likelihood[action]
        return joint

    def sample_posteriors(
        self, beliefs: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """[B, S] beliefs after one action each and an observation drawn by its probability."""
        posteriors = np.empty_like(beliefs)
        for action, rows in by_action(actions):
            predicted, likelihood = self.push(beliefs[rows], action), self.likelihood[action]
            cumulative = (predicted @ likelihood.T).cumsum(axis=1)
            seen = (cumulative <= rng.random((len(rows), 1)) * cumulative[:, -1:]).sum(axis=1)
            posteriors[rows] = predicted * likelihood[seen]
        return posteriors / posteriors.sum(axis=1, keepdims=True)

    def one_step_joint(self) -> scipy.sparse.csr_array:
        """P(observation, next state | action, state), as [A x Z x S, S']."""
        blocks = [
            scipy.sparse.csr_array((move.data * seen[move.indices], move.indices, move.indptr), move.shape, copy=True)
            for move, likelihood in zip(self.moves, self.likelihood, strict=True)
            for seen in likelihood
        ]
        for block in blocks:
            block.eliminate_zeros()
        return scipy.sparse.vstack(blocks, format="csr")

    def rounding(self, values: np.ndarray) -> float:
        """A bound on the float64 error of one backup of `values`, or of their mean at a belief.

        A sum of n terms is off by at most n half-epsilons of its magnitude, and so is a
        renormalised row. No backup chains more than eight such sums.
        """
        _, observations, states = self.likelihood.shape
        magnitude = max(values.max(), -values.min()) + np.abs(self.reward).max()
        return float(4 * (states + observations + 4) * _EPSILON * magnitude)
