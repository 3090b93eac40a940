"""Running a policy in your own loop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpomdp.belief import impossible
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model, checks, named, require_model
from jaxpomdp.policy.vectors import AlphaVectors


def decision_rule(model: Model, policy: Any) -> Callable[[Any], Any]:
    """A policy's function from a belief to an action: its `action` method, or the policy itself."""
    require_model(model)
    if isinstance(policy, AlphaVectors):
        policy.check_fits(model)
    rule = getattr(policy, "action", policy)
    if not callable(rule):
        raise InputError(
            "a policy is a function of the belief, or has an action(belief) method, like "
            f"solution.policy; {type(policy).__name__} is neither."
        )
    return rule


class Agent:
    """Tracks a belief, in float64 on the host, and asks a policy what to do there.

    The belief is its whole state: save `agent.belief`, and assign it back to restore the agent.
    """

    def __init__(self, model: Model, policy: Any, belief: Any = None, *, seed: int = 0) -> None:
        """`seed` matters only for a policy that returns [A] probabilities."""
        self.model = model
        self._rule = decision_rule(model, policy)
        self._rng = np.random.default_rng(seed)
        self.belief = model.exact.start if belief is None else belief

    @property
    def belief(self) -> np.ndarray:
        """[S]. May be set to an array, a state's name or {state: probability}."""
        return self._belief.copy()

    @belief.setter
    def belief(self, belief: Any) -> None:
        self._belief = np.asarray(
            checks.belief(named.belief(belief, self.model.axes), self.model.states)
        )
        self._advised: int | None = None

    def reset(self) -> None:
        """Go back to the model's start."""
        self.belief = self.model.exact.start

    def act(self) -> str | int:
        """The action to take now: its name, or its index if actions have no names."""
        actions, choice = self.model.actions, self._rule(self.belief)
        if np.ndim(choice):
            choice = self._rng.choice(
                len(actions), p=checks.belief(choice, actions, "the policy's result")
            )
        self._advised = actions.index(choice)
        return actions[self._advised]

    def observe(self, observation: str | int | None, *, action: str | int | None = None) -> float:
        """Move one step on, and return the probability that the observation had.

        Args:
            observation: None if it was missed.
            action: the one really taken, if it was not the one that `act` gave.

        An impossible observation raises `ImpossibleObservation` and changes nothing.
        """
        model = self.model
        taken = self._advised if action is None else model.actions.index(action)
        if taken is None:
            raise InputError("observe follows an action: call act first, or pass action=.")
        step = self._belief[None], np.array([taken])
        if observation is None:
            updated, evidence = model.exact.push(*step), np.ones(1)
        else:
            seen = model.observations.index(observation)
            updated, evidence = model.exact.update(*step, np.array([seen]))
            if evidence[0] <= 0:
                raise impossible(model.axes, taken, seen)
        self._belief, self._advised = updated[0], None
        return float(evidence[0])
