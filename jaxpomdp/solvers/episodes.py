"""Beliefs from simulated episodes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.belief import posterior_or_prediction
from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, Sampler, Tables

_SAMPLED_STEPS = 32


class Walkers(NamedTuple):
    beliefs: jax.Array  # [W, S]
    states: jax.Array  # [W] the hidden true states


def walk(
    tables: Tables,
    sampler: Sampler,
    choose: Callable[[Walkers, jax.Array], jax.Array],
    walkers: Walkers,
    cues: jax.Array,  # [T, W], handed to `choose` a step at a time
    uniforms: jax.Array,  # [T, 2, W]
) -> tuple[Walkers, jax.Array]:
    """The walkers after T steps, and the belief that each step led to, [T, W, S]."""

    def step(walkers: Walkers, inputs: tuple[jax.Array, jax.Array]) -> tuple[Walkers, jax.Array]:
        actions = choose(walkers, inputs[0])
        states, observations = sampler.step(inputs[1], walkers.states, actions)
        beliefs, _ = posterior_or_prediction(tables, walkers.beliefs, actions, observations)
        return Walkers(beliefs, states), beliefs

    return jax.lax.scan(step, walkers, (cues, uniforms))


def sample_beliefs(key: jax.Array, model: Model, count: int, *, steps: int = _SAMPLED_STEPS) -> jax.Array:
    """[count, S] reachable beliefs: the start, then those of random episodes of `steps` steps.

    Pure; `count` and `steps` are static.
    """
    return _sample_beliefs(key, model.tables(), require_count("count", count), require_count("steps", steps))


@jax.jit(static_argnums=(2, 3))
def _sample_beliefs(key: jax.Array, tables: Tables, count: int, steps: int) -> jax.Array:
    episodes = -(-count // steps)
    uniforms = jax.random.uniform(key, (steps, 4, episodes))
    actions = (uniforms[:, 2] * len(tables.reward)).astype(jnp.int32)
    sampler = Sampler.of(jax.lax.stop_gradient(tables))
    starts = jnp.broadcast_to(tables.start, (episodes, len(tables.start)))
    walkers = Walkers(starts, sampler.start(uniforms[0, 3]))
    _, beliefs = walk(tables, sampler, lambda _, cue: cue, walkers, actions, uniforms[:, :2])
    return jnp.concatenate([starts[:1], beliefs.reshape(-1, starts.shape[1])[: count - 1]])
