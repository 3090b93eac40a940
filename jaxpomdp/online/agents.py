"""The planner in your own loop."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxpomdp.errors import ImpossibleObservation, InputError, require_count
from jaxpomdp.model import Model, Names, checks
from jaxpomdp.online.generating import MAX_STEPS, Generative
from jaxpomdp.online.particles import Event, ParticleFilter, Particles, drawing
from jaxpomdp.online.searcher import Decision, Problem, Searcher
from jaxpomdp.online.settings import Settings


def particle_problem(model: Generative, settings: Settings) -> Problem:
    if settings.leaves not in ("auto", "rollouts"):
        raise InputError("these leaves need tables; give a generative model a value function.")
    is_rolled = settings.leaves == "rollouts" and model.value is not None
    return Problem(dataclasses.replace(model, value=None) if is_rolled else model, Partial(drawing))


class ExactDriver:
    """What `jaxpomdp.Agent` runs on a tabular model. `decision` is the latest."""

    def __init__(self, model: Model, searcher: Searcher) -> None:
        self._model, self._searcher = model, searcher
        self.decision: Decision | None = None

    def restart(self, belief: np.ndarray) -> None:
        self._searcher.forget()
        self._expected: int | None = None

    def choose(self, belief: np.ndarray, steps_left: int | None) -> Any:
        model, allowed = self._model, self._model.allowed
        if steps_left == 0:
            raise InputError("the horizon has been reached; reset the agent, or set steps_left.")
        if steps_left != self._expected:  # the tree was grown for another
            self._searcher.forget()
        legal = np.ones(model.num_actions, bool) if allowed is None else allowed[:, belief.argmax()]
        found = self._searcher.decide(belief[None].astype(np.float32), legal[None], steps_left)
        self.decision, self._expected = found.first(model), steps_left
        return int(found.action[0])

    def advance(self, action: int, observation: int | None, belief: np.ndarray) -> None:
        self._expected = self._expected and self._expected - 1
        if observation is None:
            return self._searcher.forget()
        if self._model.observed is not None:
            observation += self._model.observed[belief.argmax()] * self._model.num_observations
        self._searcher.advance(np.array([action]), np.array([observation]))


class ParticleAgent:
    """What `jaxpomdp.Agent` gives for a generative model.

    `surprises` counts the observations that no particle had predicted, `decision` is the latest
    search's, and `steps_left` is None without a horizon.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        rng: np.random.Generator,
        belief: Particles | None = None,
    ) -> None:
        self.model, self._rng, self._count = problem.model, rng, settings.particles
        self._searcher = Searcher(problem, settings, rng)
        self.reset()
        if belief is not None:
            self.belief = belief

    def reset(self) -> None:
        """Go back to the model's start."""
        self._begin(ParticleFilter(self.model, self._rng, (1, self._count)))
        self.steps_left, self.surprises = self.model.horizon, 0

    def _begin(self, belief: ParticleFilter) -> None:
        self._filter = belief
        self.decision: Decision | None = None
        self._advised: int | None = None
        self._searcher.forget()

    @property
    def belief(self) -> Particles:
        """May be set to any number of states, with their weights."""
        return jax.tree.map(lambda leaf: leaf[0], self._filter.beliefs)

    @belief.setter
    def belief(self, belief: Particles) -> None:
        if not isinstance(belief, Particles):
            raise InputError("this belief must be jaxpomdp.online.Particles(states, weights).")
        count, held = np.size(belief.weights), self._filter.beliefs.states
        weights = checks.belief(belief.weights, Names("particle", count), "weights")

        def stacked(like: jax.Array, leaf: Any) -> jax.Array:
            shape = count, *like.shape[2:]
            checks.require_shape("an array", np.shape(leaf), shape, "particle, ...")
            return jnp.asarray(leaf, like.dtype)[None]

        try:
            states = jax.tree.map(stacked, held, belief.states)
        except (ValueError, TypeError) as error:
            raise InputError(f"the states must be {count} like reset's: {error}") from None
        origin = Particles(states, jnp.asarray(weights, jnp.float32)[None])
        self._begin(ParticleFilter(self.model, self._rng, (1, count), origin))

    def act(self) -> str | int:
        """The action to take now: its name, or its index if actions have no names."""
        if self.steps_left == 0:
            raise InputError("the horizon has been reached; reset the agent, or set steps_left.")
        legal = self._filter.legal()
        if not legal.any():
            raise InputError("no action is legal in every state that the agent holds possible.")
        found = self._searcher.decide(self._filter.beliefs, legal, self.steps_left)
        self.decision, self._advised = found.first(self.model), int(found.action[0])
        return self.decision.action

    def observe(self, observation: str | int | None, *, action: str | int | None = None) -> float:
        """Move one step on, and return the share of the belief that predicted what was seen.

        Args:
            observation: None if it was missed.
            action: the one really taken, if it was not the one that `act` gave.

        If that share is 0, the belief is rebuilt and `surprises` counts it. An observation to which
        no way is found raises `ImpossibleObservation`. No error changes anything.
        """
        model = self.model
        taken = self._advised if action is None else model.actions.index(action)
        if taken is None:
            raise InputError("observe follows an action: call act first, or pass action=.")
        seen = 0 if observation is None else self._index(observation)
        event = Event(
            np.array([taken], np.int32),
            np.array([seen], np.int32),
            np.array([observation is not None]),
        )
        update = self._filter.after(event, np.array([True]), may_end=True)
        if update.is_lost[0]:
            name = f"observation {seen}"
            raise ImpossibleObservation(
                f"{model.observations.describe(seen) if model.observations else name} seems "
                f"impossible after {model.actions.describe(taken)}: no particle led to it, nor "
                "did replays of the episode. If it is only rare, give the model a likelihood or "
                "reinvigorate, or use more particles; observe(None) goes on without it."
            )
        self._filter.accept(update)
        is_surprise = bool(update.evidence[0] == 0)
        if observation is None or is_surprise:
            self._searcher.forget()
        else:
            self._searcher.advance(event.action, event.observation)
        self.surprises += is_surprise
        self._advised, self.steps_left = None, self.steps_left and self.steps_left - 1
        return float(update.evidence[0])

    def _index(self, observation: Any) -> int:
        if not isinstance(observation, str) and np.ndim(observation) == 0:
            observation = np.asarray(observation).item()
        if isinstance(observation, bool):
            observation = int(observation)
        if self.model.observations is not None:
            return self.model.observations.index(observation)
        code = require_count("an observation", observation, -MAX_STEPS - 1, 2 * MAX_STEPS + 1)
        return int(np.int64(code).astype(np.int32))  # as step's unsigned ones wrap
