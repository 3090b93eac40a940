"""Averages the R statements down to [A, S], reading R only where it can be earned."""

import numpy as np
import scipy.sparse

from jaxpomdp.formats.pomdp import spans
from jaxpomdp.formats.pomdp.assignments import Assignments
from jaxpomdp.formats.pomdp.cover import NONE, Cover
from jaxpomdp.formats.pomdp.tokens import ANY


def expected_rewards(
    table: Assignments,
    transition: scipy.sparse.csr_array,  # [A x S, S']
    observation: np.ndarray,  # [A, S', Z]
) -> np.ndarray:
    """[A, S]."""
    on_moves = _MoveRewards(table, observation)
    mean = np.zeros(transition.shape[0])
    for batch in spans.batches(np.diff(transition.indptr)):
        block = transition[batch].tocoo()
        action, state = np.divmod(block.row.astype(np.int64) + batch.start, table.shape[1])
        rewards = on_moves.at(np.stack([action, state, block.col]))
        # One reward for a whole row is kept to the bit, though the row may miss 1 by rounding.
        firsts = rewards[transition.indptr[:-1][batch] - transition.indptr[batch.start]]
        varies = np.bincount(block.row, rewards != firsts[block.row]) > 0
        mean[batch] = np.where(varies, np.bincount(block.row, block.data * rewards), firsts)
    return mean.reshape(table.shape[:2])


class _MoveRewards:
    """The reward of (action, state, next state), averaged over observations where they matter."""

    def __init__(self, table: Assignments, observation: np.ndarray) -> None:
        self._table = table
        varies = np.zeros(len(table.head), bool)  # [N] with the observation
        if len(table.shape) == 4:
            varies = (table.fields[3] != ANY) | (table.count > 1)
        self._constant = Cover(table.fields[:3], table.shape, ~varies)
        self._varying = Cover(table.fields[:3], table.shape, varies)
        if varies.any():
            self._naming_state = Cover(table.fields[:3], table.shape, table.fields[1] != ANY)
            self._seen = scipy.sparse.csr_array(observation.reshape(-1, observation.shape[2]))

    def at(self, moves: np.ndarray) -> np.ndarray:
        """[3, M] to [M]."""
        constant = self._constant.last(moves)
        any_observation = np.zeros((len(self._table.shape) - 3, moves.shape[1]), int)
        rewards = self._table.written(constant, np.vstack([moves, any_observation]))
        varies = self._varying.last(moves) > constant
        if varies.any():
            rewards[varies] = self._shared_means(moves[:, varies])
        return rewards

    def _shared_means(self, moves: np.ndarray) -> np.ndarray:
        """Moves with one action and next state share a mean, unless a statement names the state."""
        arrival = moves[0] * self._table.shape[1] + moves[2]
        is_shared = self._naming_state.last(moves) == NONE
        group = np.where(is_shared, arrival, -1 - np.arange(len(arrival)))
        _, distinct, inverse = np.unique(group, return_index=True, return_inverse=True)
        return self._means(moves[:, distinct], arrival[distinct])[inverse]

    def _means(self, moves: np.ndarray, arrival: np.ndarray) -> np.ndarray:
        begin = self._seen.indptr[arrival]
        count = self._seen.indptr[arrival + 1] - begin
        means = np.empty(len(arrival))
        for batch in spans.batches(count):
            move, entry = spans.expand(begin[batch], count[batch])
            rewards = self._table.at(
                np.vstack([moves[:, batch][:, move], self._seen.indices[entry]])
            )
            means[batch] = np.bincount(move, self._seen.data[entry] * rewards)
        return means
