"""Beliefs from random episodes, for the pure solvers."""

import jax
import jax.numpy as jnp

from jaxpomdp.belief import posterior_or_prediction
from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, Sampler, Tables


def sample_beliefs(key: jax.Array | int, model: Model, count: int, *, steps: int = 32) -> jax.Array:
    """[count, S] reachable beliefs: the start, then those of random episodes of `steps` steps.

    Pure. `key` may be a seed; `count` and `steps` are static.
    """
    key = jax.random.key(key) if isinstance(key, int) else key
    return _sample(
        key, model.stated_tables(), require_count("count", count), require_count("steps", steps)
    )


@jax.jit(static_argnums=(2, 3))
def _sample(key: jax.Array, tables: Tables, count: int, steps: int) -> jax.Array:
    sampler = Sampler.of(jax.lax.stop_gradient(tables))

    def step(carry: tuple, uniforms: jax.Array) -> tuple[tuple, jax.Array]:
        beliefs, states = carry
        actions = (uniforms[2] * len(tables.reward)).astype(jnp.int32)
        states, observations = sampler.step(uniforms[:2], states, actions)
        beliefs, _ = posterior_or_prediction(tables, beliefs, actions, observations)
        return (beliefs, states), beliefs

    episodes = -(-count // steps)
    uniforms = jax.random.uniform(key, (steps + 1, 3, episodes))
    starts = jnp.broadcast_to(tables.start, (episodes, len(tables.start)))
    _, beliefs = jax.lax.scan(step, (starts, sampler.start(uniforms[0, 0])), uniforms[1:])
    return jnp.concatenate([starts[:1], beliefs.reshape(-1, starts.shape[1])[: count - 1]])
