"""The point-based backup of one tile of beliefs, as `select` and then `assemble`.

`select` is discrete. It loops over pages of vectors up to a count that may be a runtime value, so
nothing recompiles as the set grows. `assemble` is linear, and is what gradients go through.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import contract, pick
from jaxpomdp.model import Tables

Count = jax.Array | int
_Carry = TypeVar("_Carry")

# Gives an observation that a belief rules out the link that suits its likelihood alone, which
# makes the new vector useful at other beliefs too.
TRACE_OF_DOUBT = 1e-20


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def page_size() -> int:
    """Vectors scored at once: what fits a CPU's cache, or enough to fill an accelerator."""
    return 64 if on_cpu() else 1024


def tile_bytes(shape: tuple[int, ...]) -> int:
    """Working memory for each belief of a tile, in a model of this [A, Z, S] shape."""
    actions, observations, states = shape
    return 4 * actions * observations * (2 * states + page_size())


def largest_tile(shape: tuple[int, ...]) -> int:
    """Beliefs backed up at once, within 8 MiB of a CPU's cache or 1 GiB of an accelerator."""
    return max(1, (8 << 20 if on_cpu() else 1 << 30) // tile_bytes(shape))


def _fold_scores(
    rows: jax.Array,  # [N, S]
    vectors: jax.Array,  # [K, S], of which the first `count` are in use
    count: Count,
    fold: Callable[[_Carry, jax.Array, jax.Array], _Carry],
    carry: _Carry,
) -> _Carry:
    """Fold over each page's [N, P] scores and the [P] indices of its vectors."""
    rows, vectors = jax.lax.stop_gradient((rows, vectors))
    size = min(page_size(), len(vectors))

    def visit(page: jax.Array, carry: _Carry) -> _Carry:
        # The last page repeats a vector: masking scores would split the fused product and max.
        indices = jnp.minimum(page * size + jnp.arange(size), count - 1).astype(jnp.int32)
        page_vectors = vectors.at[indices].get(mode="promise_in_bounds")
        return fold(carry, contract("ns,ks->nk", rows, page_vectors), indices)

    return jax.lax.fori_loop(0, (count + size - 1) // size, visit, carry)


def best_values(rows: jax.Array, vectors: jax.Array, count: Count) -> jax.Array:
    """The largest product of each row with any vector in use: [..., S] to [...]. No gradient."""
    flat = rows.reshape(-1, rows.shape[-1])
    worst = jnp.full(len(flat), -jnp.inf, jnp.result_type(rows, vectors))
    best = _fold_scores(
        flat, vectors, count, lambda best, scores, _: jnp.maximum(best, scores.max(axis=1)), worst
    )
    return best.reshape(rows.shape[:-1])


def best_vectors(rows: jax.Array, vectors: jax.Array, count: Count) -> jax.Array:
    """The first vector in use that has the largest product with each row: [..., S] to [...]."""

    def fold(carry: tuple, scores: jax.Array, indices: jax.Array) -> tuple:
        best, winner = carry
        top = scores.max(axis=1)
        # A max and a min in floating point run four times as fast as XLA's argmax on a CPU.
        places = indices.astype(scores.dtype)
        first = jnp.where(scores >= top[:, None], places, places[-1]).min(axis=1)
        return jnp.maximum(best, top), jnp.where(top > best, first.astype(jnp.int32), winner)

    flat = rows.reshape(-1, rows.shape[-1])
    worst = jnp.full(len(flat), -jnp.inf, jnp.result_type(rows, vectors))
    _, winner = _fold_scores(flat, vectors, count, fold, (worst, jnp.zeros(len(flat), jnp.int32)))
    return winner.reshape(rows.shape[:-1])


def best_offered(q_values: jax.Array, offered: jax.Array | None) -> jax.Array:
    """[B, A] to [B]."""
    scores = q_values if offered is None else jnp.where(offered, q_values, -jnp.inf)
    return scores.argmax(axis=-1).astype(jnp.int32)


def select_links(
    tables: Tables, vectors: jax.Array, count: Count, predicted: jax.Array, actions: jax.Array
) -> jax.Array:
    """The best vector after each observation: [..., S'] predictions and [...] give [..., Z]."""
    joint = tables.weigh_each(predicted[..., None, :] + TRACE_OF_DOUBT, actions)
    return best_vectors(joint, vectors, count)


def select(
    tables: Tables,
    vectors: jax.Array,
    count: Count,
    beliefs: jax.Array,
    offered: jax.Array | None = None,  # [B, A] the actions to choose from, if not all
) -> tuple[jax.Array, jax.Array]:
    """The best action at each of [B, S] beliefs, [B], and its links, [B, Z]."""
    predicted = tables.push_all(beliefs)  # [B, A, S']
    future = best_values(tables.weigh_all(predicted), vectors, count).sum(axis=-1)  # [B, A]
    q_values = contract("bs,as->ba", beliefs, tables.reward) + tables.discount * future
    actions = best_offered(q_values, offered)
    return actions, select_links(tables, vectors, count, pick(predicted, actions), actions)


def assemble(tables: Tables, vectors: jax.Array, actions: jax.Array, links: jax.Array) -> jax.Array:
    """The value of taking each of [...] actions and then following its [..., Z] links: [..., S]."""
    linked = vectors.at[links].get(mode="promise_in_bounds")  # [..., Z, S']
    future = tables.pull(tables.weigh_each(linked, actions).sum(axis=-2), actions)
    return tables.reward[actions] + tables.discount * future
