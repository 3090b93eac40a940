"""A batch of true episodes, each with the belief that its planner holds."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import fetch, spread
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model
from jaxpomdp.online.generating import Generative, Outcome
from jaxpomdp.online.particles import Event, ParticleFilter
from jaxpomdp.online.randomness import new_seeds
from jaxpomdp.simulation.dice import Dice
from jaxpomdp.simulation.outcomes import first_beliefs, first_states, seen_in, terminal_values


class Step(NamedTuple):
    """[B] each."""

    observations: np.ndarray
    edges: np.ndarray  # the observations as the tree knows them
    rewards: np.ndarray  # in the model's own sense
    surprises: np.ndarray  # bool


@jax.jit
def resets(model: Generative, seeds: jax.Array) -> tuple[Any, jax.Array]:
    """[B] states, and their [B, A] legal actions."""
    states = jax.vmap(lambda seed: model.reset(model.key(seed)))(seeds)
    return states, jax.vmap(model.legal_in)(states)


@jax.jit
def outcomes(model: Generative, seeds: jax.Array, states: Any, actions: jax.Array) -> Outcome:
    return jax.vmap(model.outcome)(seeds, states, actions)


class GenerativeWorlds:
    exact_beliefs = None

    def __init__(
        self,
        model: Generative,
        true: Generative,
        particles: int,
        mesh: Mesh | None,
        dice: Dice,
        count: int,
    ) -> None:
        self._true, self._dice, self._outcomes = true, dice, spread(mesh, outcomes, (None, 0, 0, 0))
        self.states, self._legal = spread(mesh, resets, (None, 0))(true, new_seeds(dice, count))
        self.ended: Any = ~np.asarray(self._legal).any(axis=1)
        self._filter = ParticleFilter(model, dice.spawn(1)[0], (count, particles), mesh=mesh)

    @property
    def beliefs(self) -> Any:
        return self._filter.beliefs

    def legal(self) -> np.ndarray:
        """[B, A]. The world's own word counts, should a belief have gone astray."""
        true = np.asarray(self._legal)
        both = true & self._filter.legal()
        return np.where(both.any(axis=1, keepdims=True), both, true)

    def step(self, actions: np.ndarray) -> Step:
        seeds = new_seeds(self._dice, len(actions))
        self.states, *told = self._outcomes(self._true, seeds, self.states, actions)
        seen, rewards, ended, self._legal = fetch(told)
        self.ended = self.ended | ended
        surprises = is_live = ~self.ended
        if is_live.any():
            update = self._filter.after(Event(actions, seen, is_live), is_live, may_end=False)
            self._filter.accept(update)
            surprises = is_live & ((update.evidence == 0) | update.is_lost)
        return Step(seen, seen, rewards.astype(float), surprises)

    def final_rewards(self) -> np.ndarray | float:
        final = self._true.final_reward
        return 0.0 if final is None else np.asarray(jax.vmap(final)(self.states), float)


class TabularWorlds:
    """In float64 on the host."""

    def __init__(
        self, model: Model, true: Model, stops: np.ndarray, dice: Dice, count: int
    ) -> None:
        self._model, self._true, self._stops = model, true, stops
        self._dice: Any = dice
        self.states = first_states(true, dice)
        self.ended, self.exact_beliefs = stops[self.states], first_beliefs(model, self.states)

    @property
    def beliefs(self) -> np.ndarray:
        return self.exact_beliefs.astype(np.float32, order="C")

    def legal(self) -> np.ndarray:
        legal = np.ones((len(self.states), self._model.num_actions), bool)
        for model in self._model, self._true:
            legal &= True if model.allowed is None else model.allowed[:, self.states].T
        if not (legal.any(axis=1) | self.ended).all():
            raise InputError(
                "in a state that was reached, model and true_model allow no same action."
            )
        return legal

    def step(self, actions: np.ndarray) -> Step:
        model, true, count = self._model, self._true, self._model.num_observations
        rewards = true.sign * true.exact.reward[actions, self.states]
        states, signals = true.exact.sample(self.states, actions, self._dice)
        self.states, seen = states.astype(np.int32), (signals % count).astype(np.int32)
        signals = seen if model.colours is None else model.colours[states] * count + seen
        edges = seen if model.observed is None else model.observed[states] * count + seen
        beliefs, evidence = model.exact.update(self.exact_beliefs, actions, signals)
        surprises = evidence == 0
        if model.observed is not None:
            surprises |= model.observed[beliefs.argmax(axis=1)] != model.observed[states]
        self.exact_beliefs = seen_in(model, beliefs, states)
        self.ended = self.ended | self._stops[states]
        return Step(seen, edges, rewards, surprises)

    def final_rewards(self) -> np.ndarray | float:
        return terminal_values(self._true, self._stops, self.states)
