"""Q-values by lookahead, and the optimum without observations by listing every plan."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxpomdp.reference.beliefs import Dense


def q_values(model: Dense, vectors: np.ndarray, belief: np.ndarray) -> np.ndarray:
    """[A]: one step, followed by the best of [K, S] vectors for each observation."""
    scores = np.einsum("s,ast,atz,kt->azk", belief, model.transition, model.observation, vectors)
    return model.reward @ belief + model.discount * scores.max(axis=2).sum(axis=1)


def blind_value(stages: Sequence[Dense], final: np.ndarray) -> float:
    """The best return of any fixed sequence of actions, one for each stage."""
    returns = []
    for plan in itertools.product(range(len(stages[0].reward)), repeat=len(stages)):
        values = final
        for stage, action in zip(stages[::-1], plan[::-1], strict=True):
            values = stage.reward[action] + stage.discount * stage.transition[action] @ values
        returns.append(stages[0].start @ values)
    return max(returns)
