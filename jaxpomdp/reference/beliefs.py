"""Bayes' rule."""

from typing import NamedTuple

import numpy as np


class Dense(NamedTuple):
    """A model as plain float64 arrays, with the reward always maximised."""

    transition: np.ndarray  # [A, S, S']
    observation: np.ndarray  # [A, S', Z]
    reward: np.ndarray  # [A, S]
    discount: float
    start: np.ndarray  # [S]


def predict(model: Dense, belief: np.ndarray, action: int) -> np.ndarray:
    """[S] the next state's distribution, from an [S] belief."""
    return belief @ model.transition[action]


def observation_probabilities(model: Dense, belief: np.ndarray, action: int) -> np.ndarray:
    """[Z] the chance of each observation, from an [S] belief."""
    return predict(model, belief, action) @ model.observation[action]


def update(
    model: Dense, belief: np.ndarray, action: int, observation: int
) -> tuple[np.ndarray, float]:
    """The [S] posterior and the evidence; both are zero after an impossible observation."""
    joint = predict(model, belief, action) * model.observation[action, :, observation]
    evidence = joint.sum()
    return (joint / evidence if evidence > 0 else joint), evidence


def successors(model: Dense, belief: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[A, Z, S] posteriors and their [A, Z] probabilities."""
    actions, states, observations = model.observation.shape
    posteriors, chances = (
        np.zeros((actions, observations, states)),
        np.zeros((actions, observations)),
    )
    for a, o in np.ndindex(actions, observations):
        posteriors[a, o], chances[a, o] = update(model, belief, a, o)
    return posteriors, chances


def belief_reward(model: Dense, belief: np.ndarray, action: int) -> float:
    """The expected immediate reward at an [S] belief."""
    return belief @ model.reward[action]


def filter(model: Dense, actions: np.ndarray, observations: np.ndarray) -> tuple[np.ndarray, float]:
    """The [T, S] beliefs after each step, and the log-likelihood."""
    belief, history, log_likelihood = model.start, [], 0.0
    for action, observation in zip(actions, observations, strict=True):
        belief, evidence = update(model, belief, action, observation)
        history.append(belief)
        log_likelihood += np.log(evidence) if evidence > 0 else -np.inf
    return np.reshape(history, (-1, len(belief))), log_likelihood
