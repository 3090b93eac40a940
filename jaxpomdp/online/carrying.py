"""A tabular model whose simulations carry their belief along.

Rewards and leaves are then means over the belief, so only the observations are left to chance,
and a leaf does not profit from knowing the state. A small model carries the exact belief. A large
one carries a few weighted states, of which the first is the one that is simulated.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxpomdp.arrays import contract
from jaxpomdp.belief import normalise
from jaxpomdp.model import Model
from jaxpomdp.online.generating import generative
from jaxpomdp.online.leaves import leaf_table
from jaxpomdp.online.particles import picker
from jaxpomdp.online.randomness import stream, uniform
from jaxpomdp.online.searcher import Problem
from jaxpomdp.online.tabular import Parts

_EXACT_UP_TO_STATES = 128
_COMPANIONS = 32


class Carried(NamedTuple):
    states: jax.Array  # [M], or [1] beside an exact belief
    weights: jax.Array  # [M] or [S]
    steps_left: jax.Array


class Carrier(NamedTuple):
    parts: Parts
    moves: jax.Array | None  # [A, S, S'] for an exact belief
    leaves: jax.Array  # [T, S, K]

    def _of_members(self, now: Carried, by_state: jax.Array) -> jax.Array:
        return by_state[now.states] if self.moves is None else by_state

    def step(self, key: jax.Array, now: Carried, action: jax.Array) -> tuple[Any, ...]:
        parts, (own, others) = self.parts, jax.random.split(key)
        reached, observation, _, _ = parts.step(own, now.states[0], action)
        if self.moves is None:
            rewards, weights = parts.reward[action, now.states], now.weights
            uniforms = jax.random.uniform(others, weights.shape)
            moved = parts.sampler.moves.draw(uniforms, action, now.states).astype(jnp.int32)
            states = members = jnp.where(jnp.arange(len(moved)) == 0, reached, moved)
        else:
            rewards = parts.reward[action]
            weights = contract("s,st->t", now.weights, self.moves[action])
            states, members = reached[None], jnp.arange(len(weights))
        weights = normalise(weights * parts.likelihood(members, action, observation))[0]
        after = Carried(states, weights, now.steps_left - 1)
        ended = (self._of_members(after, parts.terminal) | (weights == 0)).all()
        return after, observation, contract("s,s->", now.weights, rewards), ended

    def legal(self, now: Carried) -> jax.Array:
        return self.parts.legal(now.states[0])

    def value(self, now: Carried) -> jax.Array:
        layer = jnp.minimum(now.steps_left, len(self.leaves) - 1)
        rows = self.leaves[layer, now.states] if self.moves is None else self.leaves[layer]
        return contract("s,sk->k", now.weights, rows).max()

    def final(self, now: Carried) -> jax.Array:
        return contract("s,s->", now.weights, self._of_members(now, self.parts.final_reward))


def _drawing_states(belief: jax.Array, steps_left: jax.Array) -> Callable[[jax.Array], Any]:
    return Partial(lambda pick, seed: pick(uniform(seed)), picker(belief))


def _drawing_carried(belief: jax.Array, steps_left: jax.Array) -> Callable[[jax.Array], Any]:
    def draw(pick: Callable, belief: jax.Array, steps_left: jax.Array, seed: jax.Array) -> Carried:
        if len(belief) <= _EXACT_UP_TO_STATES:
            return Carried(pick(uniform(seed))[None], belief, steps_left)
        weights = jnp.full(_COMPANIONS, 1 / _COMPANIONS, jnp.float32)
        return Carried(pick(uniform(stream(seed, weights.shape))), weights, steps_left)

    return Partial(draw, picker(belief), belief, steps_left)


def tabular_problem(model: Model, leaves: Any) -> Problem:
    """What to search, from [S] beliefs. `leaves` is as for `POMCP`."""
    plain = generative(model)
    if leaves == "rollouts" or (leaves == "auto" and plain.discount == 1 and not plain.horizon):
        return Problem(plain, Partial(_drawing_states))
    table = leaf_table(model, leaves)
    is_small = model.num_states <= _EXACT_UP_TO_STATES
    moves = np.asarray(model.dense_transition(), np.float32) if is_small else None
    carrier = Carrier(plain.step.args[0], *jax.device_put((moves, table)))
    carrying = dataclasses.replace(
        plain,
        step=Partial(Carrier.step, carrier),
        legal=plain.legal and Partial(Carrier.legal, carrier),
        value=Partial(Carrier.value, carrier),
        final_reward=plain.final_reward and Partial(Carrier.final, carrier),
        likelihood=None,
    )
    return Problem(carrying, Partial(_drawing_carried))
