"""Shields: the actions that keep a safety objective, for a planner to choose among."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxpomdp.almost_sure.arena import LOST
from jaxpomdp.almost_sure.caps import LINKS, SUPPORTS, Caps
from jaxpomdp.almost_sure.deciding import Game
from jaxpomdp.almost_sure.goals import goal_of
from jaxpomdp.almost_sure.runs import Supports
from jaxpomdp.almost_sure.strategies import lifted
from jaxpomdp.almost_sure.supports import SupportMDP
from jaxpomdp.belief import impossible
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model
from jaxpomdp.model.structure import subset
from jaxpomdp.policy.controller import Controller, is_random


def shield(
    model: Model, *, avoid: Any, max_supports: int = SUPPORTS, max_links: int = LINKS
) -> "Shield":
    """All the ways never to visit these states. It is an error if the start leaves none."""
    goal = goal_of(model, avoid=[] if avoid is None else avoid)
    return Shield(Game(model, goal, Caps.of(max_supports, links=max_links)))


class Shield:
    """Any strategy that keeps to its actions is safe, and any that is safe keeps to them.

    `controller` is a `Controller` that takes every safe action with some chance.

    A support is given as states, by name or index, or as an [S] mask.
    """

    def __init__(self, game: Game) -> None:
        self._game, self._model, self._supports = game, game.model, Supports(game.model)
        graph = game.graph()
        self._solve(graph)
        if not self._is_safe[graph.starts].all():
            raise InputError("no strategy avoids these states for sure, so there is no shield.")
        self.controller: Controller = lifted(graph, self._live, game.caps).controller
        self._places = np.full(game.model.num_states + 2, -1)
        self._places[game.arena.states] = np.arange(len(game.arena))

    def _solve(self, graph: SupportMDP) -> None:
        self._graph = graph
        self._is_safe, self._live = graph.staying(~graph.highest(graph.arena.is_end(LOST)))

    def start(self, observed: str | int | None = None) -> np.ndarray:
        """[S] the first support, given the observed state that is seen there."""
        support = self._seeing(self._model.exact.start > 0, observed)
        if not support.any():
            raise InputError("this observed state is impossible at the start.")
        return support

    def update(
        self,
        support: Any,
        action: str | int,
        observation: str | int,
        observed: str | int | None = None,
    ) -> np.ndarray:
        """[S] the next support. Unlike a belief's, its small chances never round to zero."""
        model, mask = self._model, self._mask(support)
        taken, seen = model.actions.index(action), model.observations.index(observation)
        following = self._supports.pushed(mask[None], np.array([taken]))[0]
        following &= model.exact.chances_of(taken, seen) > 0
        following = self._seeing(following, observed)
        if not following.any():
            place = (
                None if observed is None else model.structure.require_observed()[0].index(observed)
            )
            raise impossible(model, taken, seen, place)
        return following

    def _seeing(self, support: np.ndarray, observed: str | int | None) -> np.ndarray:
        if observed is None:
            return support
        names, labels = self._model.structure.require_observed()
        return support & (labels == names.index(observed))

    def actions(self, support: Any) -> list[str | int]:
        """The safe actions; none where safety is already out of reach."""
        model, mask = self._model, self._mask(support)
        if not mask.any():
            raise InputError("a support holds one state at least.")
        if model.observed is not None and np.ptp(model.observed[mask]):
            raise InputError(
                "the support spans observed states; pass observed= to start or update."
            )
        if self._game.goal.avoid[mask].any():
            return []
        states = np.flatnonzero(mask)
        for state in states[self._places[states] < 0][:1].tolist():
            raise InputError(f"{model.states.describe(state)} cannot follow from a safe start.")
        (node,) = self._game.explorer.number([self._places[states]])
        if node >= len(self._graph):
            self._solve(self._game.explorer.graph(self._game.caps))
        choices = slice(*self._graph.owners.searchsorted(np.array([node, node + 1], np.int32)))
        return [
            model.actions[a] for a in self._graph.actions[choices][self._live[choices]].tolist()
        ]

    def _mask(self, support: Any) -> np.ndarray:
        if getattr(support, "dtype", None) == np.int8:  # as `support_env` gives it
            support = support != 0
        return subset("support", support, self._model.states)

    def generative(self) -> Any:
        """The model for POMCP, whose legal actions are the shield's.

        Its state is {"state", "support"}: the model's own, and a node of `controller`.
        """
        from jaxpomdp.online.generating import generative

        model, controller, inner = self._model, self.controller, generative(self._model)
        actions, count = np.asarray(controller.actions), controller.num_nodes
        legal = (
            actions > 0 if is_random(actions) else actions[:, None] == np.arange(model.num_actions)
        )
        nowhere = np.zeros(model.num_states, np.int32)
        tables = (
            np.pad(legal, ((0, 1), (0, 0))),
            np.pad(controller.successors, ((0, 1), (0, 0), (0, 0)), constant_values=count),
            controller.start_in(nowhere if model.observed is None else model.observed),
            nowhere if model.colours is None else model.colours * model.num_observations,
            np.int32(model.num_observations),
        )
        tracker = _Tracker(inner.reset, inner.step, *jax.device_put(tables))
        # No likelihood: the support follows from the observation, so a particle must match that.
        return generative(
            Partial(_Tracker.reset, tracker),
            Partial(_Tracker.step, tracker),
            actions=inner.actions,
            observations=inner.observations,
            discount=inner.discount,
            legal=Partial(_Tracker.legal, tracker),
        )


class _Tracker(NamedTuple):
    """The last node follows an action that the shield forbids, and allows none."""

    first_state: Partial
    next_state: Partial
    is_legal: jax.Array  # [K + 1, A]
    successors: jax.Array  # [K + 1, A or 1, Z']
    first_nodes: jax.Array  # [S]
    offsets: jax.Array  # [S] signal = offsets[next state] + observation
    num_observations: jax.Array

    def reset(self, key: jax.Array) -> dict[str, jax.Array]:
        state = self.first_state(key)
        return {"state": state, "support": self.first_nodes[state]}

    def step(self, key: jax.Array, both: dict[str, jax.Array], action: jax.Array) -> tuple:
        state, seen, reward, ended = self.next_state(key, both["state"], action)
        node, signal = both["support"], self.offsets[state] + seen % self.num_observations
        following = self.successors[node, action % self.successors.shape[1], signal]
        following = jnp.where(self.is_legal[node, action], following, len(self.is_legal) - 1)
        return {"state": state, "support": following}, seen, reward, ended

    def legal(self, both: dict[str, jax.Array]) -> jax.Array:
        return self.is_legal[both["support"]]
