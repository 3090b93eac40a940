"""The value of each action at a belief: one exact step, and then the policy's vectors."""

from typing import Any

import numpy as np

from jaxpomdp.errors import InputError, require_count
from jaxpomdp.explain.inputs import checked_belief, checked_policy, reward_unit
from jaxpomdp.model import Exact, Model
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.vectors import AlphaVectors

_TIED = 1e-10  # values that differ by less than this share are equal


def q_values(
    model: Model,
    policy: Any,
    belief: Any = None,
    *,
    steps_left: int | None = None,
    observed: str | int | None = None,
) -> dict[str | int, float]:
    """What each allowed action earns, or costs, if the policy takes over after it.

    For a policy from `solve` these are guaranteed, and the optimal ones can only be better.

    Args:
        policy: a `Solution`, or any policy with vectors.
        belief: [S], a state's name or {state: probability}. By default the start.
        steps_left: with a horizon, counting this decision. By default all.
        observed: the observed state to condition the belief on, if it spans several.
    """
    ahead = Outlook(model, policy)
    left = ahead.checked_steps(steps_left)
    return ahead.named(ahead.q_values(checked_belief(model, belief, observed), left))


class Outlook:
    """Values are maximised, and `left` is the steps left, or None without a horizon."""

    def __init__(self, model: Model, policy: Any) -> None:
        self.model, self._policy = model, checked_policy(model, policy)
        self._unit = reward_unit(model)
        self._layers: dict[int, AlphaVectors] = {}

    def checked_steps(self, given: int | None) -> int | None:
        if given is None:
            return self.model.horizon
        if self.model.horizon is None:
            raise InputError("steps_left was given, and the model has no horizon.")
        return require_count("steps_left", given, 1, self.model.horizon)

    def exact(self, left: int | None) -> Exact:
        return self.model.at((self.model.horizon or 0) - (left or 0)).exact

    def vectors(self, left: int | None) -> AlphaVectors:
        policy = self._policy
        if not isinstance(policy, HorizonPolicy):
            return policy
        assert left is not None
        if left not in self._layers:
            self._layers[left] = policy.graph.only(policy.layers[left])
        return self._layers[left]

    def allowed(self, belief: np.ndarray) -> list[int]:
        mask = self.model.allowed
        if mask is None:
            return [*range(self.model.num_actions)]
        return np.flatnonzero(mask[:, belief.argmax()]).tolist()

    def joint(
        self, beliefs: np.ndarray, action: int, left: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The R signals that can follow [B, S] beliefs, and [R, B, S'] P(signal, next state)."""
        exact = self.exact(left)
        predicted, likelihood = exact.push(beliefs, np.full(len(beliefs), action)), exact.likelihood
        signals = np.flatnonzero(likelihood[action] @ predicted.sum(axis=0))
        return signals, likelihood[action, signals, None] * predicted

    def q_values(self, belief: np.ndarray, left: int | None) -> np.ndarray:
        """[A], and -inf for an action that is not allowed."""
        exact, later = self.exact(left), self.vectors(one_fewer(left))
        values = np.full(self.model.num_actions, -np.inf)
        for action in self.allowed(belief):
            joint = self.joint(belief[None], action, left)[1][:, 0]
            chances = joint.sum(axis=1)
            future = chances @ later.best(joint / chances[:, None])[0]
            values[action] = exact.reward[action] @ belief + exact.discount * future
        return values

    def tolerance(self, values: np.ndarray) -> np.ndarray:
        return _TIED * (np.abs(values) + self._unit)

    def earliest_best(self, values: np.ndarray) -> np.ndarray:
        """Along the first axis."""
        best = values.max(axis=0)
        return (values >= best - self.tolerance(best)).argmax(axis=0)

    def named(self, values: np.ndarray) -> dict[str | int, float]:
        """[A] values in the model's own sense, by action."""
        pairs = zip(self.model.actions, values.tolist(), strict=True)
        return {name: self.model.sign * value + 0.0 for name, value in pairs if value > -np.inf}


def one_fewer(left: int | None) -> int | None:
    return None if left is None else left - 1
