"""Beliefs along logged trajectories, in padded batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.belief import posterior
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model, Names, Tables, checks


def filter(
    model: Model, actions: Any, observations: Any, *, lengths: Any = None, start: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The belief after each step, [..., T, S], and log P(observations | actions), [...].

    Args:
        actions, observations: [..., T], by index or name.
        lengths: [...] how many steps of each trajectory are real. The rest may hold any integer;
            they repeat the last belief and add nothing to the log-likelihood.
        start: [..., S], in place of the model's own.

    From an impossible observation on, beliefs are all zero and the log-likelihood is -inf.
    Gradients stay finite.
    """
    actions, observations = _log("actions", actions), _log("observations", observations)
    checks.require_shape("observations", observations.shape, actions.shape, "..., step")
    batch, steps = actions.shape[:-1], actions.shape[-1]
    real = np.arange(steps) < _lengths(lengths, batch, steps)[..., None]
    tables = model.tables()
    first = tables.start if start is None else checks.beliefs(start, model.states, "start")
    if first.ndim > 1:
        checks.require_shape("start", first.shape, (*batch, model.num_states), "..., state")
    indices = (
        _indices(model.actions, actions, real),
        _indices(model.observations, observations, real),
    )
    return _filter(tables, first, *indices, real)


def _log(name: str, given: Any) -> Array:
    try:
        array = jnp.asarray(given) if is_traced(given) else np.asarray(given)
    except ValueError:
        raise InputError(f"{name} must be rectangular; pad them and pass lengths.") from None
    if array.ndim == 0:
        raise InputError(f"{name} must have a step axis, [..., T].")
    return np.asarray(given, dtype=object) if array.dtype.kind == "U" else array


def _lengths(given: Any, batch: tuple[int, ...], steps: int) -> Array:
    if given is None:
        return np.full(batch, steps)
    lengths = Names("length", steps + 1).indices(given)
    checks.require_shape("lengths", lengths.shape, batch, "one for each trajectory")
    return lengths


def _indices(names: Names, log: Array, real: Array) -> Array:
    where = jnp.where if is_traced((log, real)) else np.where
    return names.indices(where(real, log, 0))


@jax.jit
def _filter(
    tables: Tables, start: jax.Array, actions: jax.Array, observations: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def step(beliefs: jax.Array, logged: list[jax.Array]) -> tuple[jax.Array, tuple]:
        action, observation, is_real = logged
        updated, evidence = posterior(tables, beliefs, action, observation)
        beliefs = jnp.where(is_real[..., None], updated, beliefs)
        return beliefs, (beliefs, jnp.where(is_real, evidence, 1))

    first = jnp.broadcast_to(start, (*actions.shape[:-1], start.shape[-1]))
    by_step = [jnp.moveaxis(log, -1, 0) for log in (actions, observations, real)]
    _, (history, evidence) = jax.lax.scan(step, first, by_step)
    logs = jnp.where(evidence > 0, jnp.log(jnp.where(evidence > 0, evidence, 1)), -jnp.inf)
    return jnp.moveaxis(history, 0, -2), logs.sum(axis=0)
