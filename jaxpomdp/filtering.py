"""Beliefs along logged trajectories, in padded batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.belief import Sighting, posterior
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model, Names, Tables, checks


def filter(
    model: Model,
    actions: Any,
    observations: Any,
    *,
    observed: Any = None,
    lengths: Any = None,
    start: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """The belief after each step, [..., T, S], and log P(observations | actions), [...].

    Args:
        actions, observations: [..., T], by index or name.
        observed: [..., T] the observed state after each step, as part of its observation.
        lengths: [...] how many steps of each trajectory are real. The rest may hold any integer;
            they repeat the last belief and add nothing to the log-likelihood.
        start: [..., S], in place of the model's own. The observed state before the first step
            enters here: pass the start conditioned on it.

    From an impossible observation on, beliefs are all zero and the log-likelihood is -inf.
    Gradients stay finite. Concrete inputs are filtered in float64, traced ones in JAX's precision.
    """
    actions, observations = _log("actions", actions), _log("observations", observations)
    checks.require_shape("observations", observations.shape, actions.shape, "..., step")
    batch, steps = actions.shape[:-1], actions.shape[-1]
    real = np.arange(steps) < _lengths(lengths, batch, steps)[..., None]
    first = model.start if start is None else checks.beliefs(start, model.states, "start")
    if first.ndim > 1:
        checks.require_shape("start", first.shape, (*batch, model.num_states), "..., state")
    logs = _indices(model.actions, actions, real), _indices(model.observations, observations, real)
    sighting = None
    if observed is not None:
        (names, labels), observed = model.structure.require_observed(), _log("observed", observed)
        checks.require_shape("observed", observed.shape, actions.shape, "..., step")
        sighting = Sighting(labels, _indices(names, observed, real))
    dtype = jnp.result_type(float)
    if is_traced((model, first, logs, real, sighting)):
        return _filter(model.stated_tables(), first, *logs, real, sighting, dtype)
    # In float32, a state that a long run of evidence has all but ruled out would be lost for good.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        first = np.asarray(first, np.float64)
        return _filter(model.stated_tables(), first, *logs, real, sighting, dtype)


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
    if is_traced((log, real)):
        return jnp.where(real, names.indices(log) if log.dtype == object else log, 0)
    return names.indices(np.where(real, log, 0))


@jax.jit(static_argnums=6)
def _filter(
    tables: Tables,
    start: jax.Array,
    actions: jax.Array,
    observations: jax.Array,
    real: jax.Array,
    sighting: Sighting | None,
    dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
    def step(beliefs: jax.Array, logged: tuple) -> tuple[jax.Array, tuple]:
        action, observation, is_real, seen = logged
        now = None if sighting is None else sighting._replace(seen=seen)
        updated, evidence = posterior(tables, beliefs, action, observation, now)
        beliefs = jnp.where(is_real[..., None], updated, beliefs)
        return beliefs, (beliefs.astype(dtype), jnp.where(is_real, evidence, 1))

    first = jnp.broadcast_to(
        start.astype(tables.start.dtype), (*actions.shape[:-1], start.shape[-1])
    )
    logged = actions, observations, real, None if sighting is None else sighting.seen
    by_step = jax.tree.map(lambda log: jnp.moveaxis(log, -1, 0), logged)
    _, (history, evidence) = jax.lax.scan(step, first, by_step)
    logs = jnp.where(evidence > 0, jnp.log(jnp.where(evidence > 0, evidence, 1)), -jnp.inf)
    return jnp.moveaxis(history, 0, -2), logs.sum(axis=0).astype(dtype)
