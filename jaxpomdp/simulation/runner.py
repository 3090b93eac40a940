"""The host loop that takes one batch of episodes to its end."""

import functools
from typing import Any

import jax
import numpy as np

from jaxpomdp.belief import Sighting, given_observed
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model
from jaxpomdp.model.exact import draw
from jaxpomdp.policy.controller import Controller, is_random
from jaxpomdp.policy.drivers import decision_rule
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.simulation.episodes import Episodes, Links, Trajectories, World, advance

STRETCH = 32  # steps in one call of the kernel, where the tables do not change


def _runnable(model: Model, policy: Any) -> Any:
    """The policy as the kernel takes it."""
    offsets = None if model.colours is None else model.colours * model.num_observations
    if isinstance(policy, Controller):
        return Links(*jax.device_put((policy.actions, policy.successors, offsets)))
    rule, horizon = decision_rule(model, policy), model.horizon and min(model.horizon, 2**31 - 1)
    if isinstance(policy, PolicyGraph | HorizonPolicy):
        links = policy.actions.astype(np.int32), policy.links.astype(np.int32)[:, None], offsets
        return Links(*jax.device_put(links))
    if isinstance(policy, AlphaVectors):
        return jax.device_put(jax.tree_util.Partial(_greedy, policy.rescaled()))
    # A new function, traced anew: what the rule reads may have changed since the last call.
    return jax.tree_util.Partial(
        lambda belief, taken: rule(belief, horizon and jax.numpy.maximum(horizon - taken, 1))
    )


def _greedy(policy: AlphaVectors, belief: jax.Array, _: jax.Array) -> Any:
    return policy.action(belief)


class Runner:
    def __init__(
        self,
        model: Model,
        world: Model,
        policy: Any,
        stops: np.ndarray,
        steps: int,
        records: bool,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._true, self._stops = model, world, stops
        self._steps, self._records, self._rng = steps, records, rng
        self._dtype = np.dtype(jax.numpy.result_type(float))
        masks = [mask for mask in (model.allowed, world.allowed) if mask is not None]
        allowed = functools.reduce(np.logical_and, masks) if masks else None
        rules = jax.device_put((stops, model.observed, allowed))
        self._world_of = functools.cache(lambda stage: World(stage.sampler(), *rules))
        self._stretch = 1 if model.is_staged or world.is_staged else STRETCH
        self._given = policy.checked(model) if isinstance(policy, Controller) else policy
        self._policy = _runnable(model, self._given)
        self._first_nodes: dict[int, int] = {}  # by observed state
        self._has_nodes = isinstance(self._policy, Links)
        self._tracks_beliefs = not self._has_nodes or records or world is not model

    @property
    def floats_each(self) -> int:
        """What the policy and the belief hold for one episode."""
        nodes = self._given.num_nodes if self._draws_nodes else 0
        return nodes + self._model.reward.size * self._tracks_beliefs

    @property
    def _draws_nodes(self) -> bool:
        given = self._given
        return isinstance(given, Controller) and (
            is_random(given.successors) or is_random(given.start)
        )

    def _starts(self, states: np.ndarray) -> np.ndarray:
        """[N, S] what the agent believes on finding itself in each of [N] states."""
        start, observed = self._model.at(0).exact.start, self._model.observed
        if observed is None:
            return np.broadcast_to(start, (len(states), len(start)))
        return given_observed(start, Sighting(observed, observed[states]))

    def _nodes(self, states: np.ndarray) -> np.ndarray:
        """[E] first nodes. Observed states take turns, since each one's start is [S]."""
        graph, observed = self._given, self._model.observed
        labels = np.zeros_like(states) if observed is None else observed[states]
        if isinstance(graph, Controller):
            choices = graph.start_in(labels)
            return (draw(choices, self._rng) if choices.ndim > 1 else choices).astype(np.int32)
        distinct, examples, inverse = np.unique(labels, return_index=True, return_inverse=True)
        for label, state in zip(distinct.tolist(), states[examples], strict=True):
            if label not in self._first_nodes:
                self._first_nodes[label] = int(graph.best(self._starts(state[None])[0])[1])
        return np.array([self._first_nodes[label] for label in distinct.tolist()], np.int32)[
            inverse
        ]

    def _require_lawful(self, episodes: Episodes) -> None:
        if np.asarray(episodes.misfires).any():
            raise InputError(
                f"the policy returned an action outside 0 to {self._model.num_actions - 1}, "
                "or probabilities that do not sum to 1."
            )
        actions, states = np.asarray(episodes.forbidden), np.asarray(episodes.states)
        for model in self._model, self._true:
            model.structure.require_allowed(
                model.actions, actions[actions >= 0], states[actions >= 0]
            )

    def run(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Trajectories | None]:
        """The returns, lengths, surprises and trajectories of `count` episodes."""
        exact, zeros = self._true.at(0).exact, np.zeros(count, np.int32)
        states = self._rng.choice(len(exact.start), count, p=exact.start).astype(np.int32)
        episodes: Any = Episodes(
            states,
            self._nodes(states) if self._has_nodes else None,
            self._starts(states).astype(self._dtype, order="C") if self._tracks_beliefs else None,
            lengths=zeros,
            surprises=zeros,
            misfires=zeros > 0,
            forbidden=zeros - 1,
        )
        returns, stretches, discount = np.zeros(count), [], np.nan_to_num(exact.discount, nan=1)
        uniforms = self._uniforms(count)
        for first in range(0, self._steps, self._stretch):
            exact, world = self._true.at(first).exact, self._world_of(self._true.at(first))
            tables = self._model.at(first).stated_tables() if self._tracks_beliefs else None
            advanced = advance(
                world, tables, self._policy, episodes, uniforms, self._steps, self._records
            )
            uniforms = self._uniforms(count)  # drawn while the device works
            episodes, steps = advanced[0], jax.device_get(advanced[1])
            self._require_lawful(episodes)
            times = np.arange(first, first + self._stretch)
            is_real = times[:, None] < np.asarray(episodes.lengths)
            cells = steps.actions * len(exact.start) + steps.states
            rewards = exact.reward.take(cells, mode="clip") * (self._true.sign * is_real)
            returns += np.einsum("t,te->e", discount**times, rewards)
            if self._records:
                stretches.append(
                    Trajectories(
                        steps.states, steps.beliefs, steps.actions, steps.observations, rewards
                    )
                )
            elif not is_real[-1].any():
                break
        episodes = jax.device_get(episodes)
        lengths = episodes.lengths
        if self._true.terminal_value is not None:
            final = (np.asarray(self._true.terminal_value) * ~self._stops)[episodes.states]
            returns += (lengths == self._true.horizon) * discount**lengths * final
        return (
            returns,
            lengths,
            episodes.surprises,
            self._joined(stretches, lengths) if stretches else None,
        )

    def _uniforms(self, count: int) -> np.ndarray:
        draws = 4 if isinstance(self._given, Controller) else 2 if self._has_nodes else 3
        return self._rng.random((self._stretch, draws, count), self._dtype)

    def _joined(self, stretches: list, lengths: np.ndarray) -> Trajectories:
        joined = jax.tree.map(
            lambda *p: np.concatenate(p)[: self._steps].swapaxes(0, 1), *stretches
        )
        for column in joined:
            column[np.arange(self._steps) >= lengths[:, None]] = -(column.dtype.kind == "i")
        return joined
