"""Beliefs along logged trajectories, in padded batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.belief import Sighting, normalise
from jaxpomdp.logs import Log, Steps
from jaxpomdp.model import Model, Tables
from jaxpomdp.model.moving import chances_of, pull, push
from jaxpomdp.precision import best_precision, fresh
from jaxpomdp.sharded import takes_sharded
from jaxpomdp.timetable import Timetable


@takes_sharded
def filter(
    model: Model,
    actions: Any,
    observations: Any = None,
    *,
    likelihoods: Any = None,
    log_likelihoods: Any = None,
    observed: Any = None,
    lengths: Any = None,
    start: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """The belief after each step, [..., T, S], and log P(observations | actions), [...].

    Args:
        actions, observations: [..., T], by index or name.
        likelihoods: [..., T, S] the probability or density of what was seen, in each state
            reached; in place of `observations`, or beside them as a second sensor.
        log_likelihoods: the same as logarithms, which may be of any size.
        observed: [..., T] the observed state after each step, as part of its observation.
        lengths: [...] how many steps of each trajectory are real. The rest may hold anything;
            they repeat the last belief and add nothing to the log-likelihood.
        start: [..., S], in place of the model's own. The observed state before the first step
            enters here: pass the start conditioned on it.

    From an impossible observation on, beliefs are all zero and the log-likelihood is -inf.
    Gradients stay finite. Concrete inputs are filtered in float64, traced ones in JAX's precision.
    In float32, a state that a long run of evidence has all but ruled out is lost for good.
    """
    log = Log.of(
        model, actions, observations, likelihoods, log_likelihoods, observed, lengths, start
    )
    dtype = jnp.result_type(float)
    with best_precision(model, log):
        return _filter(*prepared(model, log), dtype)


@takes_sharded
def smooth(
    model: Model,
    actions: Any,
    observations: Any = None,
    *,
    likelihoods: Any = None,
    log_likelihoods: Any = None,
    observed: Any = None,
    lengths: Any = None,
    start: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """`filter` with hindsight: each step's belief, [..., T, S], is given the whole trajectory.

    A concrete log that is impossible raises `ImpossibleObservation`, naming the episode and step.
    Under a trace, that episode has all-zero beliefs and log-likelihood -inf.
    """
    log = Log.of(
        model, actions, observations, likelihoods, log_likelihoods, observed, lengths, start
    )
    dtype = jnp.result_type(float)
    with best_precision(model, log):
        beliefs, total, log_evidence = _smooth(*prepared(model, log), dtype)
    if not is_traced(log_evidence):
        log.require_possible(model, np.asarray(log_evidence))
    return beliefs, total


def prepared(model: Model, log: Log) -> tuple[Timetable, Log]:
    """What `forward` takes."""
    start = model.start if log.start is None else log.start
    return Timetable.of(model, Model.stated_tables), fresh(log._replace(start=start))


def forward(timetable: Timetable, log: Log, dtype: Any = float) -> tuple[jax.Array, jax.Array]:
    """The [..., T, S] beliefs, and the [..., T] logarithm of each step's evidence."""
    batch = log.steps.real.shape[:-1]

    def step(beliefs: jax.Array, logged: tuple[jax.Array, Steps]) -> tuple[jax.Array, tuple]:
        beliefs, evidence, scale = timetable.apply(_step, logged[0], beliefs, logged[1], log.labels)
        return beliefs, (beliefs.astype(dtype), evidence, scale)

    # All but the product is quicker to do again than to store.
    keep = jax.checkpoint_policies.save_only_these_names("predicted")
    step = jax.checkpoint(step, policy=keep, prevent_cse=False)
    start = jnp.asarray(log.start, float)
    first = jnp.broadcast_to(start, (*batch, start.shape[-1]))
    _, outputs = jax.lax.scan(step, first, _by_step(log.steps))
    history, evidence, scale = (jnp.moveaxis(part, 0, len(batch)) for part in outputs)
    logs = jnp.where(evidence <= 0, -jnp.inf, jnp.log(jnp.where(evidence <= 0, 1, evidence)))
    # Traced indices pass unchecked, and reading out of range raises nothing.
    sizes = timetable.kinds[0].likelihood.shape[-3:-1]
    for indices, size in zip((log.steps.actions, log.steps.observations), sizes, strict=True):
        if indices is not None:
            logs += jnp.where((indices >= 0) & (indices < size), 0, jnp.nan)
    return history, jnp.where(log.steps.real, logs + scale, 0)


def _by_step(steps: Steps, *others: jax.Array) -> tuple[Any, ...]:
    """What a scan takes: the number of each step, and these with the steps as their first axis."""
    axis = steps.real.ndim - 1
    parts = jax.tree.map(lambda part: jnp.moveaxis(part, axis, 0), (steps, *others))
    return jnp.arange(steps.real.shape[-1]), *parts


def _unit(now: Steps) -> Any:
    """[...] what a step's `likelihoods` are divided by, so that their own unit loses no state."""
    if now.likelihoods is None:
        return 1.0
    top = jax.lax.stop_gradient(now.likelihoods).max(axis=-1)
    return jnp.where(top > 0, top, 1)


def _weights(tables: Tables, now: Steps, labels: Array | None) -> Any:
    """[..., S] the chance of what a step saw, but for its `log_likelihoods` and `_unit`."""
    weights = 1 if now.likelihoods is None else now.likelihoods / _unit(now)[..., None]
    if now.observations is not None:
        weights = weights * chances_of(tables, now.actions, now.observations)
    if labels is not None and now.observed is not None:
        weights = weights * Sighting(labels, now.observed).matches()
    return weights


def _step(
    tables: Tables, beliefs: jax.Array, now: Steps, labels: Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The new beliefs, the evidence, and the logarithm of a factor that it leaves out."""
    before, first_scale = _relative(now.reward_logs, beliefs)
    predicted = checkpoint_name(push(tables, beliefs * before, now.actions), "predicted")
    weights = _weights(tables, now, labels)
    after, scale = _relative(now.log_likelihoods, predicted * weights)
    updated, evidence = normalise(predicted * (weights * after))
    beliefs = _tamed(jnp.where(now.real[..., None], updated, beliefs))
    return beliefs, evidence, jnp.zeros_like(evidence) + first_scale + scale + jnp.log(_unit(now))


def _relative(logs: Array | None, chances: jax.Array) -> tuple[Any, Any]:
    """exp(logs) over its largest value in a state that has a chance, and the logarithm of that."""
    if logs is None:
        return 1, 0
    top = jax.lax.stop_gradient(jnp.where(chances > 0, logs, -jnp.inf)).max(axis=-1)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return jnp.exp(jnp.minimum(logs - top[..., None], 20)), top  # only states with none reach 20


def _tamed(beliefs: jax.Array) -> jax.Array:
    """The same beliefs, whose derivatives cannot overflow.

    A state of probability 0 has a derivative, which grows exponentially while that state explains
    the log better than the others. Once infinite, it would turn every other one into NaN.
    """
    limit = _limit(beliefs)
    # Solving x = beliefs is the one way to put a function on both tangents and cotangents.
    return jax.lax.custom_linear_solve(
        lambda x: x, beliefs, lambda _, x: jax.lax.clamp(-limit, x, limit), symmetric=True
    )


def _limit(beliefs: jax.Array) -> jax.Array:
    """[..., S] the most by which a state may explain a log better than the belief does."""
    return jnp.where(beliefs == 0, jnp.finfo(beliefs.dtype).max ** 0.4, jnp.inf)


def _step_back(
    tables: Tables, later: jax.Array, beliefs: jax.Array, now: Steps, labels: Array | None
) -> tuple[jax.Array, jax.Array]:
    """`later` is a multiple of the chance, in each state, of the log after this step.

    Returns the same for the step before, and this step's beliefs with hindsight.
    """
    smoothed, size = normalise(beliefs * later)
    size = jax.lax.stop_gradient(jnp.where(size > 0, size, 1))[..., None]  # any multiple will do
    limit = _limit(beliefs) * size
    later = jnp.where(later > limit, limit, later) / size
    seen = _weights(tables, now, labels) * _relative(now.log_likelihoods, beliefs)[0]
    return jnp.where(now.real[..., None], pull(tables, seen * later, now.actions), 1), smoothed


@jax.jit(static_argnums=2)
def _filter(timetable: Timetable, log: Log, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    history, log_evidence = forward(timetable, log, dtype)
    return history, log_evidence.sum(axis=-1).astype(dtype)


@jax.jit(static_argnums=2)
def _smooth(timetable: Timetable, log: Log, dtype: np.dtype) -> tuple[jax.Array, ...]:
    def step(later: jax.Array, logged: tuple) -> tuple[jax.Array, jax.Array]:
        number, now, beliefs = logged
        later, smoothed = timetable.apply(_step_back, number, later, beliefs, now, log.labels)
        return later, jnp.where(jnp.isneginf(total)[..., None], 0, smoothed).astype(dtype)

    history, log_evidence = forward(timetable, log)
    total, ones = log_evidence.sum(axis=-1), jnp.ones((*history.shape[:-2], history.shape[-1]))
    step = jax.checkpoint(step, prevent_cse=False)
    _, smoothed = jax.lax.scan(step, ones, _by_step(log.steps, history), reverse=True)
    return jnp.moveaxis(smoothed, 0, -2), total.astype(dtype), log_evidence
