"""Running a policy in your own loop."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpomdp.belief import Sighting, given_observed, impossible
from jaxpomdp.errors import ImpossibleObservation, InputError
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

    def __init__(
        self,
        model: Model,
        policy: Any,
        belief: Any = None,
        *,
        observed: str | int | None = None,
        seed: int = 0,
    ) -> None:
        """`observed` is as in `reset`. `seed` matters only if the policy returns probabilities."""
        self.model = model
        self._rule = decision_rule(model, policy)
        self._rng = np.random.default_rng(seed)
        self._begin(model.exact.start if belief is None else belief, observed)

    @property
    def belief(self) -> np.ndarray:
        """[S]. May be set to an array, a state's name or {state: probability}."""
        return self._belief.copy()

    @belief.setter
    def belief(self, belief: Any) -> None:
        self._belief = self._checked(belief)
        self._advised: int | None = None

    def reset(self, *, observed: str | int | None = None) -> None:
        """Go back to the model's start, given the observed state that is seen there."""
        self._begin(self.model.exact.start, observed)

    def _begin(self, belief: Any, observed: str | int | None) -> None:
        if observed is not None:
            names, labels = self.model.structure.require_observed()
            belief, sighting = (
                self._checked(belief),
                Sighting(labels, np.array(names.index(observed))),
            )
            if not belief[sighting.matches()].any():
                place = names.describe(int(sighting.seen))
                raise ImpossibleObservation(f"{place} is impossible at the start.")
            belief = given_observed(belief, sighting)
        self.belief = belief

    def _checked(self, belief: Any) -> np.ndarray:
        return np.asarray(checks.belief(named.belief(belief, self.model.axes), self.model.states))

    def act(self) -> str | int:
        """The action to take now: its name, or its index if actions have no names."""
        self._require_one_observed_state(self._belief, "Agent or reset")
        actions, choice = self.model.actions, self._rule(self.belief)
        if np.ndim(choice):
            chances = checks.belief(choice, actions, "the policy's result")
            self._require_allowed(np.flatnonzero(chances))
            choice = self._rng.choice(len(actions), p=chances)
        advised = actions.index(choice)
        self._require_allowed(np.array([advised]))
        self._advised = advised
        return actions[advised]

    def observe(
        self,
        observation: str | int | None,
        *,
        action: str | int | None = None,
        observed: str | int | None = None,
    ) -> float:
        """Move one step on, and return the probability that what was seen had.

        Args:
            observation: None if it was missed.
            action: the one really taken, if it was not the one that `act` gave.
            observed: the observed state reached. It may be left out when only one is possible.

        An impossible observation raises `ImpossibleObservation`. No error changes anything.
        """
        model = self.model
        taken = self._advised if action is None else model.actions.index(action)
        if taken is None:
            raise InputError("observe follows an action: call act first, or pass action=.")
        self._require_allowed(np.array([taken]))
        joint = model.exact.push(self._belief[None], np.array([taken]))[0]
        seen = reached = None
        if observation is not None:
            seen = model.observations.index(observation)
            joint *= model.exact.observation_likelihood(taken)[seen]
        if observed is not None:
            names, labels = model.structure.require_observed()
            reached = names.index(observed)
            joint *= labels == reached
        evidence = 1.0 if seen is None and reached is None else float(joint.sum())
        if evidence <= 0:
            raise impossible(model, taken, seen, reached)
        self._require_one_observed_state(joint, "observe")
        self._belief, self._advised = joint / evidence, None
        return evidence

    def _require_allowed(self, actions: np.ndarray) -> None:
        if self.model.observed is not None:
            states = np.flatnonzero(self._belief)
            self.model.structure.require_allowed(self.model.actions, actions[:, None], states)

    def _require_one_observed_state(self, weights: np.ndarray, where: str) -> None:
        if self.model.observed is None:
            return
        names, labels = self.model.structure.require_observed()
        possible = labels[weights > 0]
        first, last = int(possible.min()), int(possible.max())
        if first != last:
            raise InputError(
                f"both {names.describe(first)} and {names.describe(last)} are possible here; "
                f"say which is seen by passing observed= to {where}."
            )
