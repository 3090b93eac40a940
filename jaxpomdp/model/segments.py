"""Sums by label and look-ups by label, which are each other's transposes.

JAX sums by a scatter-add. A CPU takes its terms in turn, but on an accelerator the ones that
collide wait for each other, and can be a thousand times slower. There a sum is a matrix product,
or a sort and a few shifted additions, and the gradient of a look-up is such a sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import contract

_PRODUCT_UP_TO = 1 << 24  # rows x labels


def scatters_well() -> bool:
    return jax.default_backend() == "cpu"


def summed(rows: jax.Array, labels: Any, count: int) -> jax.Array:
    """[count, ...] the sum of the [N, ...] rows that have each of [N] labels."""
    if scatters_well():
        return jax.ops.segment_sum(rows, labels, count)
    if len(rows) * count <= _PRODUCT_UP_TO:
        return contract("nm,n...->m...", jax.nn.one_hot(labels, count, dtype=rows.dtype), rows)
    return reduced(jnp.add, 0, rows, labels, count)


def reduced(combine: Callable, neutral: Any, rows: Any, labels: Any, count: int) -> jax.Array:
    """The same for any way to combine two rows, such as `jnp.maximum`. It never scatters."""
    size, order = len(rows), jnp.argsort(labels)
    rows, labels = jnp.asarray(rows).at[order].get(unique_indices=True), jnp.asarray(labels)[order]
    for doubling in range((size - 1).bit_length()):  # each row takes in those of its label after it
        shift = 1 << doubling
        is_same = (jnp.roll(labels, -shift) == labels) & (jnp.arange(size) < size - shift)
        later = jnp.where(is_same, jnp.roll(rows, -shift, axis=0).T, neutral).T
        rows = combine(rows, later)
    every = jnp.arange(count)
    firsts = jnp.searchsorted(labels, every, method="scan_unrolled")
    firsts = jnp.where(labels[firsts] == every, firsts, size + every)
    return rows.at[firsts].get(mode="fill", fill_value=neutral, unique_indices=True)


def looked_up(rows: Any, labels: Any) -> jax.Array:
    """`rows[labels]`: [M, ...] rows, for labels of any shape."""
    rows, labels = jnp.asarray(rows), jnp.asarray(labels)
    return rows[labels] if scatters_well() else _looked_up(rows, labels)


@jax.custom_jvp
def _looked_up(rows: jax.Array, labels: jax.Array) -> jax.Array:
    return rows[labels]


@_looked_up.defjvp
def _looked_up_tangent(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (rows, labels), result = primals, _looked_up(*primals)
    add_up = functools.partial(summed, labels=labels.ravel() % len(rows), count=len(rows))
    spread = jax.linear_transpose(add_up, result.reshape(-1, *rows.shape[1:]))
    return result, spread(tangents[0])[0].reshape(result.shape)
