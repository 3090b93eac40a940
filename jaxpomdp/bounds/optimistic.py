"""QMDP and the fast informed bound: one vector for each action, above the optimal reward.

Each is a sequence in which every member is a true bound, so a solve can stop anywhere in it.
"""

from collections.abc import Iterator

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.bounds.mdp import q_backup, value_iterates
from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact


def qmdp_sequence(exact: Exact, tolerance: float) -> Iterator[np.ndarray]:
    """[A, S] bounds that approach the value of seeing the state from the next step on."""
    for iterate in value_iterates(exact, tolerance):
        rounding = exact.rounding(iterate.point)
        values = iterate.image + iterate.interval(exact.discount, rounding)[1]
        yield q_backup(exact, values) + exact.rounding(values)


def fib_sequence(exact: Exact, q_values: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    """[A, S] bounds that approach the value of seeing each state one step late."""

    def backup(q_values: np.ndarray) -> np.ndarray:
        future = np.zeros_like(q_values)
        for action, likelihood in enumerate(exact.likelihood):
            for seen in batches(len(likelihood), q_values.size):
                weighed = q_values[:, None] * likelihood[seen]  # [A', Z, S']
                pulled = exact.pull(weighed.reshape(-1, weighed.shape[-1]), action)
                future[action] += np.ascontiguousarray(pulled).reshape(weighed.shape).max(0).sum(0)
        return exact.reward + exact.discount * future

    for iterate in iterates(backup, q_values, tolerance * (1 - exact.discount)):
        excess = iterate.interval(exact.discount, exact.rounding(iterate.point))[1]
        yield iterate.image + excess + exact.rounding(iterate.image + excess)
