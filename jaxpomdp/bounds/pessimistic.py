"""Blind policies, which repeat one action for ever."""

import itertools

import numpy as np

from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Model
from jaxpomdp.policy.certificate import certified
from jaxpomdp.policy.graph import PolicyGraph


def blind_graph(model: Model, max_steps: int | None = None) -> tuple[PolicyGraph, float]:
    """One node for each action, and the reward that the best guarantees from the start."""
    exact = model.exact

    def values(action: int) -> np.ndarray:
        reward, move = exact.reward[action], exact.moves[action]
        floor = np.full(len(reward), reward.min() / (1 - exact.discount))
        steps = iterates(
            lambda v: reward + exact.discount * (move @ v), floor, 1e-10 * exact.reward_scale
        )
        best = max(itertools.islice(steps, max_steps), key=lambda step: step.least - step.most)
        return best.image + best.interval(exact.discount)[0]

    actions = np.arange(model.num_actions)
    links = np.repeat(actions[:, None], model.num_observations, axis=1)
    return certified(
        model, np.stack([values(action) for action in actions.tolist()]), actions, links
    )
