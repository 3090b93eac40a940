"""Point-based value iteration on given beliefs, with static shapes: jit, vmap and grad apply."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, contract, is_traced
from jaxpomdp.backups import assemble, largest_tile, select, select_links
from jaxpomdp.errors import InputError, require_count, require_type
from jaxpomdp.model import Model, Tables, checks
from jaxpomdp.policy.vectors import AlphaVectors


def backup(
    model: Model, policy: AlphaVectors, beliefs: Any, *, temperature: Any = 0.0
) -> AlphaVectors:
    """One backup of `policy` at [B, S] beliefs: B vectors, each the best at its own belief.

    `temperature` is as in `pbvi`. The result carries no guarantee.
    """
    if model.discount is None:
        model.require_discounted()
    require_type("policy", policy, AlphaVectors, "AlphaVectors, such as solution.policy")
    policy.check_fits(model)
    inputs = model.tables(), policy.vectors, _checked(model, beliefs), _softness(temperature)
    return AlphaVectors(*_sweep(*inputs), objective=model.objective)


def pbvi(
    model: Model, beliefs: Any, *, iterations: int = 100, temperature: Any = 0.0
) -> AlphaVectors:
    """`iterations` backups at [B, S] beliefs, from the value of the best worst-case action.

    Above temperature 0, each backup mixes the actions by a softmax of their values and adds
    the entropy times the temperature. The result carries no guarantee; `solve` gives one.
    """
    model.require_discounted()
    inputs = model.tables(), _checked(model, beliefs), _softness(temperature)
    return AlphaVectors(
        *_iterate(*inputs, require_count("iterations", iterations)), objective=model.objective
    )


def _checked(model: Model, given: Any) -> Array:
    beliefs = checks.beliefs(given, model.states)
    if beliefs.size == 0:
        raise InputError("there must be at least one belief.")
    return beliefs.reshape(-1, model.num_states)


def _softness(temperature: Any) -> Any:
    """None for a concrete 0, which selects the cheaper hard backup."""
    if is_traced(temperature):
        return temperature
    if not 0 <= temperature < np.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    return float(temperature) or None


def _soft_backup(
    tables: Tables, vectors: jax.Array, beliefs: jax.Array, temperature: jax.Array
) -> tuple[jax.Array, jax.Array]:
    every_action = jnp.broadcast_to(
        jnp.arange(len(tables.reward)), (len(beliefs), len(tables.reward))
    )
    links = select_links(tables, vectors, len(vectors), tables.push_all(beliefs), every_action)
    candidates = assemble(tables, vectors, every_action, links)  # [B, A, S]
    q_values = contract("bs,bas->ba", beliefs, candidates)
    actions = q_values.argmax(axis=-1).astype(jnp.int32)
    logs = jax.nn.log_softmax(q_values / jnp.where(temperature > 0, temperature, 1))
    chances = jnp.where(temperature > 0, jnp.exp(logs), every_action == actions[:, None])
    return contract("ba,bas->bs", chances, candidates - temperature * logs[..., None]), actions


@jax.jit
def _sweep(
    tables: Tables, vectors: jax.Array, beliefs: jax.Array, temperature: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    def back_up(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        if temperature is not None:
            return _soft_backup(tables, vectors, tile, temperature)
        actions, links = select(tables, vectors, len(vectors), tile)
        return assemble(tables, vectors, actions, links), actions

    count, states = beliefs.shape
    tiles = -(-count // largest_tile(tables.likelihood.shape))
    size = -(-count // tiles)
    padded = jnp.pad(beliefs, ((0, tiles * size - count), (0, 0)), mode="edge")
    # Rematerialised, or a gradient would keep every tile's [B, Z, S] intermediates.
    new, actions = jax.lax.map(jax.checkpoint(back_up), padded.reshape(tiles, size, states))
    return new.reshape(-1, states)[:count], actions.ravel()[:count]


@jax.jit(static_argnums=3)
def _iterate(
    tables: Tables, beliefs: jax.Array, temperature: jax.Array | None, iterations: int
) -> tuple[jax.Array, jax.Array]:
    floor = tables.reward.min(axis=1).max() / (1 - tables.discount)
    first = jnp.full(beliefs.shape, floor), jnp.zeros(len(beliefs), jnp.int32)
    return jax.lax.fori_loop(
        0, iterations, lambda _, last: _sweep(tables, last[0], beliefs, temperature), first
    )
