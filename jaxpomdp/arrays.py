"""Array helpers that every layer shares."""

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
