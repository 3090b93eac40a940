"""Models in which part of the state is seen, and not every action is allowed."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.reference.beliefs import Dense, successors


class Observed(NamedTuple):
    """A model with its observed states, allowed actions and terminal states."""

    dense: Dense  # in which terminal states and actions not allowed stay put, with no reward
    observed: np.ndarray  # [S]
    allowed: np.ndarray  # [A, S] bool
    terminal: np.ndarray  # [S] bool


def explicit(model: Observed) -> Dense:
    """The flat model whose observation x * Z + z names the observed state x that was reached."""
    actions, states, _ = model.dense.observation.shape
    is_in = np.eye(model.observed.max() + 1)[model.observed]  # [S, X]
    pairs = np.einsum("sx,asz->asxz", is_in, model.dense.observation)
    return model.dense._replace(observation=pairs.reshape(actions, states, -1))


def conditioned_starts(model: Observed) -> list[tuple[float, np.ndarray]]:
    """The chance of each observed state that the start can give, and the [S] belief there."""
    parts = [model.dense.start * (model.observed == x) for x in np.unique(model.observed)]
    return [(part.sum(), part / part.sum()) for part in parts if part.any()]


def observed_value(model: Observed, belief: np.ndarray, steps: int, leaves: np.ndarray) -> float:
    """The best return over `steps` allowed decisions from a belief inside one observed state,
    followed by the best of [K, S] `leaves`."""
    if steps == 0:
        return (leaves @ belief).max()
    posteriors, chances = successors(explicit(model), belief)
    allowed = model.allowed[:, belief.argmax()]
    q = model.dense.reward @ belief
    for a, o in np.argwhere((chances > 0) & allowed[:, None]):
        future = observed_value(model, posteriors[a, o], steps - 1, leaves)
        q[a] += model.dense.discount * chances[a, o] * future
    return q[allowed].max()


def start_value(model: Observed, steps: int, leaves: np.ndarray) -> float:
    """The same from the start, whose observed state is seen before the first decision."""
    return sum(
        chance * observed_value(model, belief, steps, leaves)
        for chance, belief in conditioned_starts(model)
    )
