"""Smoothing, soft values and one step of Baum-Welch. `steps` holds the model of each step."""

import numpy as np

from jaxpomdp.reference.beliefs import Dense, successors


def smooth(steps: list[Dense], actions: np.ndarray, likelihoods: np.ndarray) -> tuple:
    """[T + 1, S] beliefs with hindsight, from the start on, and the log-likelihood."""
    moves = [
        model.transition[action] * likelihood
        for model, action, likelihood in zip(steps, actions, likelihoods, strict=False)
    ]
    ahead, behind = [steps[0].start], [np.ones(len(steps[0].start))]
    for move, move_back in zip(moves, reversed(moves), strict=True):
        ahead.append(ahead[-1] @ move)
        behind.insert(0, move_back @ behind[0])
    total = ahead[-1].sum()
    return np.array(ahead) * behind / total, np.log(total)


def refitted_observation(model: Dense, actions: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """[A, S', Z] expected frequencies in [E, T] logs. A maximum of the likelihood is unchanged."""
    counts = np.zeros(model.observation.shape)
    for taken, seen in zip(actions, observations, strict=True):
        beliefs, _ = smooth([model] * len(taken), taken, model.observation[taken, :, seen])
        for action, observation, belief in zip(taken, seen, beliefs[1:], strict=True):
            counts[action, :, observation] += belief
    return counts / counts.sum(axis=-1, keepdims=True)


def soft_maximum(q: np.ndarray, temperature: float) -> np.ndarray:
    """Over the first axis."""
    return temperature * np.logaddexp.reduce(q / temperature) if temperature else q.max(axis=0)


def state_q_values(
    steps: list[Dense], allowed: np.ndarray, final: np.ndarray, temperature: float
) -> np.ndarray:
    """[A, S] at the first step of the fully observed problem."""
    values = final
    for model in reversed(steps):
        q = np.where(allowed, model.reward + model.discount * model.transition @ values, -np.inf)
        values = soft_maximum(q, temperature)
    return q


def belief_q_values(
    steps: list[Dense],
    allowed: np.ndarray,
    final: np.ndarray,
    temperature: float,
    belief: np.ndarray,
) -> np.ndarray:
    """[A] at the first step, by searching the whole tree of beliefs."""
    model, *later = steps
    posteriors, chances = successors(model, belief)
    q = np.where(allowed[:, belief.argmax()], model.reward @ belief, -np.inf)
    for a, o in np.argwhere(chances > 0):
        if later:
            q_after = belief_q_values(later, allowed, final, temperature, posteriors[a, o])
            q[a] += model.discount * chances[a, o] * soft_maximum(q_after, temperature)
        else:
            q[a] += model.discount * chances[a, o] * (final @ posteriors[a, o])
    return q
