"""The upper bound on the device: beliefs with bounds on their values, by the sawtooth rule.

Float32 products only shortlist points. Shares and values are float64, and every value is true for
the very belief that is stored with it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, take
from jaxpomdp.solvers.resident.inputs import NEGLIGIBLE, Beliefs, Problem
from jaxpomdp.solvers.resident.lower import EMPTY
from jaxpomdp.solvers.resident.plans import SHORTLIST, Plan

# The largest ratio of a point's entry to a belief's is near the mean of their ratios to this
# power, and that is a matrix product. `_MIDDLE` centres both factors in float32's range.
_POWER, _MIDDLE = 8, 200.0


class Points(NamedTuple):
    weights: Array  # [P, W]
    blocks: Array  # [P]
    values: Array  # [P]
    used: Array  # [P] the last round in which each gave a bound; 0 if empty


class Keys(NamedTuple):
    """What lookups need of the points, under the present ceiling."""

    powers: jax.Array  # [P, W] float32
    offsets: jax.Array  # [P] float32
    caps: jax.Array  # [P, A] products with the ceiling's vectors

    @classmethod
    def of(cls, problem: Problem, points: Points) -> "Keys":
        blocks, weights = jnp.maximum(points.blocks, 0), points.weights
        corners = take(problem.ceiling, blocks).max(axis=1)
        gains = ((corners * weights).sum(axis=1) - points.values) / problem.scale
        top = weights.max(axis=1) + 1e-30
        offsets = _POWER * jnp.log(top / jnp.maximum(gains, 1e-30))
        offsets -= jnp.log(jnp.maximum((weights > 0).sum(axis=1), 1))
        powers = (_MIDDLE * weights / top[:, None]).astype(jnp.float32) ** _POWER
        caps = problem.tables.products(problem.ceiling, blocks, weights)
        return cls(powers, offsets.astype(jnp.float32), caps)


class Bounds(NamedTuple):
    """At [...] beliefs, which may be multiples of beliefs."""

    values: jax.Array
    sources: jax.Array  # the point that gives it, or P if the ceiling does
    shares: jax.Array  # of that point


def bounds_at(problem: Problem, points: Points, keys: Keys, beliefs: Beliefs) -> Bounds:
    blocks = beliefs.blocks.ravel()
    rows = beliefs.weights.reshape(len(blocks), -1)
    listed = _shortlist(points, keys, blocks, rows)  # [Q, M]
    weights = take(points.weights, listed)
    shares = jnp.where(weights > 0, rows[:, None] / weights, jnp.inf).min(axis=-1)
    shares = jnp.where(take(points.blocks, listed) == blocks[:, None], shares, 0)
    caps = problem.tables.products(problem.ceiling, blocks, rows)  # [Q, A]
    rests = (caps[:, None] - shares[..., None] * take(keys.caps, listed)).max(axis=-1)
    values = rests + shares * take(points.values, listed)
    best, least, cap = values.argmin(axis=1)[:, None], values.min(axis=1), caps.max(axis=1)
    source, share = (jnp.take_along_axis(each, best, 1)[:, 0] for each in (listed, shares))
    source = jnp.where((least < cap) & (share > 0), source, len(points.blocks))
    found = jnp.minimum(least, cap), source, share
    return Bounds(*(each.reshape(beliefs.blocks.shape) for each in found))


def _shortlist(points: Points, keys: Keys, blocks: Array, rows: Array) -> jax.Array:
    """For [Q, W] rows, the point that promises to save most in each of M pages: [Q, M]."""
    heights = (rows / (rows.max(axis=1, keepdims=True) + 1e-300)).astype(jnp.float32)
    inverses = (_MIDDLE * jnp.maximum(heights, NEGLIGIBLE / 10)) ** -_POWER
    scores = jnp.log(jnp.einsum("qw,pw->qp", inverses, keys.powers)) + keys.offsets
    scores = jnp.where(blocks[:, None] == points.blocks, scores, jnp.inf)
    pages = scores.reshape(len(rows), SHORTLIST, -1)
    firsts = pages.shape[-1] * jnp.arange(SHORTLIST, dtype=jnp.int32)
    return firsts + jax.lax.argmin(pages, 2, jnp.int32)


def look_ahead(
    problem: Problem, points: Points, keys: Keys, beliefs: Beliefs
) -> tuple[jax.Array, Beliefs, Bounds]:
    """[N, A] bounds on the Q-values, and the [N, A, R] successors with their bounds."""
    after = Beliefs(*problem.tables.successors(*beliefs))
    bounds = bounds_at(problem, points, keys, after)
    return problem.tables.q_values(*beliefs, bounds.values) + problem.rounding, after, bounds


def tightened(
    plan: Plan, problem: Problem, points: Points, keys: Keys, layers: Beliefs
) -> tuple[Points, Keys]:
    """After a backup at each of [L, n] beliefs, the last layer first. Those that gain take the
    slots that have been unused longest."""
    size, now = plan.points, points.used.max() + 1
    # Neighbours in this order lie in different pages.
    dealt = jnp.arange(size, dtype=jnp.int32).reshape(SHORTLIST, -1).T.ravel()
    free = take(dealt, take(points.used, dealt).argsort())
    waves = jnp.cos(jnp.arange(layers.weights.shape[-1]) ** 2.0)

    def step(carry: tuple, beliefs: Beliefs) -> tuple:
        points, keys, taken = carry
        q_values, _, bounds = look_ahead(problem, points, keys, beliefs)
        values, before = q_values.max(axis=1), bounds_at(problem, points, keys, beliefs)
        sources = jnp.concatenate([bounds.sources.ravel(), before.sources])
        used = points.used.at[sources].set(now, mode="drop")
        new = Points(beliefs.weights, beliefs.blocks, values, jnp.full(len(values), now))
        gains = values < before.values - 1e-6 * problem.scale
        twins = jnp.where(gains & (before.shares > 1 - 1e-5), before.sources, size)
        new, gains, twins = plan.gathered((new, gains, twins))
        new_keys = Keys.of(problem, new)  # not gathered: another process may have another ceiling
        signatures = (new.weights * waves).sum(axis=1) + 3 * new.blocks
        gains &= ~jnp.tril(jnp.abs(signatures[:, None] - signatures) < 1e-11, -1).any(axis=1)
        slots = jnp.where(gains, take(free, taken + gains.cumsum() - gains), size)
        points = points._replace(blocks=points.blocks.at[twins].set(EMPTY, mode="drop"), used=used)
        # No two slots are the same, so a belief is never paired with another's value.
        points, keys = jax.tree.map(
            lambda old, rows: old.at[slots].set(rows, mode="drop"), (points, keys), (new, new_keys)
        )
        return (points, keys, taken + gains.sum(dtype=jnp.int32)), None

    (points, keys, _), _ = jax.lax.scan(step, (points, keys, jnp.int32(0)), layers, reverse=True)
    used = jnp.where(points.blocks == EMPTY, 0, plan.largest(points.used))
    return points._replace(used=used), keys
