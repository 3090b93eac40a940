"""Transition products for the kernels that get differentiated.

A sparse product is made of gathers. Their transposes are scatters, which take ten times as long.
But pushing and pulling are each other's transposes, so here reverse mode gathers too.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxpomdp.arrays import contract, take
from jaxpomdp.model.segments import looked_up
from jaxpomdp.model.sparse import Bucket, PaddedRows, longest_sum
from jaxpomdp.model.tables import DenseMoves, Tables


def push(tables: Tables, beliefs: jax.Array, actions: Any) -> jax.Array:
    """`Tables.push`."""
    if isinstance(tables.moves, DenseMoves):
        return tables.push(beliefs, actions)
    return _batched(tables.moves.by_next_state, tables.moves.by_state, beliefs, actions)


def pull(tables: Tables, values: jax.Array, actions: Any) -> jax.Array:
    """`Tables.pull`."""
    if isinstance(tables.moves, DenseMoves):
        return tables.pull(values, actions)
    return _batched(tables.moves.by_state, tables.moves.by_next_state, values, actions)


def chances_of(tables: Tables, actions: Any, observations: Any) -> jax.Array:
    """The likelihood of [...] observations after their actions: [..., S']."""
    _, count, states = tables.likelihood.shape
    return looked_up(tables.likelihood.reshape(-1, states), count * actions + observations)


def pull_each(tables: Tables, values: jax.Array) -> jax.Array:
    """Each action's own row of values: [B, A, S'] to [B, A, S]."""
    if isinstance(tables.moves, DenseMoves):
        return contract("bat,ast->bas", values, tables.moves.table)
    by_column = values.reshape(len(values), -1).T
    return _product(*tables.moves, by_column, None).T.reshape(values.shape)


def _batched(rows: PaddedRows, flipped: PaddedRows, vectors: jax.Array, actions: Any) -> jax.Array:
    by_column = vectors.reshape(-1, vectors.shape[-1]).T  # so that a gather copies whole rows
    return _product(rows, flipped, by_column, actions.ravel()).T.reshape(vectors.shape)


def _places(rows: PaddedRows) -> list[tuple[jax.Array, jax.Array]]:
    """For each bucket, the action and the state of its rows: [R] and [R]."""
    position, numbers = rows.position.ravel(), jnp.arange(rows.position.size, dtype=jnp.int32)
    order = jnp.zeros_like(position).at[position].set(numbers, unique_indices=True)
    ends = list(itertools.accumulate(len(bucket.columns) for bucket in rows.buckets))
    return [jnp.divmod(part, rows.position.shape[1]) for part in jnp.split(order, ends[:-1])]


def _multiply(rows: PaddedRows, vectors: jax.Array, actions: jax.Array | None) -> jax.Array:
    """[S, N] vectors, each through its own action; or [A x S, N], each part through its own."""
    states, parts = rows.position.shape[1], []
    for (columns, weights), (action, _) in zip(rows.buckets, _places(rows), strict=True):
        columns = columns + states * action[:, None] if actions is None else columns
        parts.append(Bucket(columns, weights).multiply(vectors))
    products, position = jnp.concatenate(parts), jnp.asarray(rows.position)
    if actions is None:
        return take(products, position.ravel())
    return _own(products, take(position, actions).T)


def _weight_slopes(
    rows: PaddedRows, vectors: jax.Array, actions: jax.Array | None, slopes: jax.Array
) -> list[jax.Array]:
    """The transpose of `_multiply` in its weights: [R, W] for each bucket."""
    (count, states), parts, first = rows.position.shape, [], 0
    for (columns, _), (action, state) in zip(rows.buckets, _places(rows), strict=True):
        if actions is None:
            own = take(slopes, states * action + state)
            parts.append(_row_products(vectors, columns + states * action[:, None], own))
        elif len(columns) <= states or columns.shape[1] > longest_sum(columns):
            own = jnp.where(actions == action[:, None], take(slopes, state), 0)
            parts.append(_row_products(vectors, columns, own))
        else:  # each vector meets only S of these rows, so go by state and then sum by action
            places = take(jnp.asarray(rows.position), actions).T
            places = jnp.clip(places - first, 0, len(columns) - 1)
            is_taken = jax.nn.one_hot(actions, count, dtype=slopes.dtype)
            terms = (_own(vectors, take(at, places)) * slopes for at in columns.T)
            sums = jnp.stack([contract("sn,na->sa", term, is_taken).ravel() for term in terms], 1)
            parts.append(take(sums, count * state + action))
        first += len(columns)
    return parts


def _row_products(rows: jax.Array, indices: Any, others: jax.Array) -> jax.Array:
    """[R, W] products of the [K, N] rows that the indices name with [R, N] others."""
    if indices.shape[1] > longest_sum(indices):
        return contract("rwn,rn->rw", take(rows, indices), others)
    return jnp.stack([(take(rows, at) * others).sum(axis=1) for at in indices.T], axis=1)


def _own(vectors: jax.Array, places: jax.Array) -> jax.Array:
    """[S, N] entries, each from its own column of [M, N]."""
    return jnp.take_along_axis(vectors, places, axis=0, mode="promise_in_bounds")


@jax.custom_jvp
def _product(
    rows: PaddedRows, flipped: PaddedRows, vectors: jax.Array, actions: jax.Array | None
) -> jax.Array:
    return _multiply(rows, vectors, actions)


def _product_tangent(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Each term is written as the transpose of the gathers that reverse mode is to do."""
    rows, flipped, vectors, actions = primals
    # Both layouts hold every weight, so follow the changes in the one with less padding.
    sizes = [sum(bucket.columns.size for bucket in layout.buckets) for layout in (rows, flipped)]
    side = int(sizes[1] < sizes[0])
    result, changes = _product(*primals), [bucket.weights for bucket in tangents[side].buckets]

    def through_weights(layout: PaddedRows, vectors: jax.Array, changes: list) -> jax.Array:
        def slopes(cotangent: jax.Array) -> list[jax.Array]:
            gathered, own = (cotangent, vectors) if side else (vectors, cotangent)
            return _weight_slopes(layout, gathered, actions, own)

        return jax.linear_transpose(slopes, result)(changes)[0]

    terms = []
    if not isinstance(tangents[2], SymbolicZero):
        back = functools.partial(_multiply, flipped, actions=actions)
        terms.append(jax.linear_transpose(back, result)(tangents[2])[0])
    if not all(isinstance(change, SymbolicZero) for change in changes):
        changes = [jnp.zeros(c.shape) if isinstance(c, SymbolicZero) else c for c in changes]
        terms.append(
            jax.checkpoint(through_weights, prevent_cse=False)(primals[side], vectors, changes)
        )
    return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)


_product.defjvp(_product_tangent, symbolic_zeros=True)
