"""Array helpers that every layer shares."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray


def contract(subscripts: str, *operands: Array) -> jax.Array:
    """`einsum` at full precision: the default is TF32 on a GPU and bfloat16 on a TPU."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def is_traced(tree: Any) -> bool:
    """Whether any leaf is abstract (under jit, vmap or grad), so that its values are unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def pick(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Row `index[...]` of each `rows[..., :, :]`: [..., N, M] and [...] give [..., M]."""
    return jnp.take_along_axis(rows, index[..., None, None], axis=-2, mode="clip")[..., 0, :]


def batches(count: int, floats_each: int, floats: int = 1 << 18) -> Iterator[slice]:
    """Slices over `count` items, each small enough that its temporaries stay in cache."""
    size = max(1, floats // max(1, floats_each))
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def best_on_host(rows: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest product of each of [N, S] with any of [K, S], and which: [N] and [N]."""
    values, indices = np.empty(len(rows)), np.empty(len(rows), np.intp)
    for batch in batches(len(rows), min(len(vectors), 4096)):
        scores = rows[batch] @ vectors.T
        indices[batch] = scores.argmax(axis=1)
        values[batch] = scores[np.arange(len(scores)), indices[batch]]
    return values, indices
