"""Sparse transitions: differentiable weights on a fixed pattern, and their padded layout."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array, contract

# A written-out sum fuses with its gathers, which is several times faster on a CPU than a reduction.
_UNROLLED_UP_TO = 16


def _gather(vectors: jax.Array, columns: Array) -> jax.Array:
    return vectors.at[..., columns].get(mode="promise_in_bounds")


class Bucket(NamedTuple):
    """Rows of similar length, padded to one width with zero weights."""

    columns: Array  # [R, W]
    weights: Array  # [R, W]

    def multiply(self, vectors: jax.Array) -> jax.Array:
        """[..., S] to [..., R]."""
        if self.columns.shape[1] > _UNROLLED_UP_TO:
            return contract("...rw,rw->...r", _gather(vectors, self.columns), self.weights)
        slices = zip(self.columns.T, self.weights.T, strict=True)
        return functools.reduce(jnp.add, (_gather(vectors, at) * weight for at, weight in slices))


class PaddedRows(NamedTuple):
    """A sparse matrix of A x S rows that multiplies by gathers alone, with no scatter.

    Rows are bucketed by length, so a reset row or a terminal state's column pads no other.
    """

    buckets: tuple[Bucket, ...]
    position: Array  # [A, S] where each row stands in the buckets, taken end to end

    def multiply(self, vectors: jax.Array) -> jax.Array:
        """[..., S] to [..., A, S]."""
        rows = jnp.concatenate([bucket.multiply(vectors) for bucket in self.buckets], axis=-1)
        return _gather(rows, self.position)

    def filled(self, weights: Array) -> "PaddedRows":
        """This layout, whose weights are entry numbers from 1, with those entries put in."""
        xp = weights.__array_namespace__()
        padded = xp.concatenate([xp.zeros(1, weights.dtype), weights])
        buckets = tuple(Bucket(columns, padded[entries]) for columns, entries in self.buckets)
        return PaddedRows(buckets, self.position)


def _lay_out(matrix: scipy.sparse.csr_array) -> PaddedRows:
    """Bucket the rows, longest first, so that padding at most doubles the stored entries."""
    lengths = np.diff(matrix.indptr)
    order = np.argsort(-lengths, kind="stable")
    buckets, rest = [], order
    while rest.size:
        sizes = np.maximum(lengths[rest], 1)
        count = np.count_nonzero(sizes[0] * np.arange(1, rest.size + 1) <= 2 * np.cumsum(sizes))
        rows, rest = rest[:count], rest[count:]
        used = np.arange(sizes[0]) < lengths[rows, None]  # [R, W]
        entry = np.where(used, matrix.indptr[rows, None] + np.arange(sizes[0]), 0)
        buckets.append(Bucket(matrix.indices[entry].astype(np.int32), matrix.data[entry] * used))
    position = np.argsort(order).astype(np.int32)
    return PaddedRows(tuple(buckets), position.reshape(-1, matrix.shape[1]))


class Pattern:
    """Where the entries of an [A x S, S'] matrix are. Static in a pytree, compared by content."""

    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        self.num_states: int = matrix.shape[1]
        self.num_actions: int = matrix.shape[0] // self.num_states
        self._indptr = matrix.indptr.astype(np.int32)
        self._indices = matrix.indices.astype(np.int32)

    @functools.cached_property
    def _identity(self) -> tuple[int, bytes]:
        digest = hashlib.sha256(self._indptr.tobytes() + self._indices.tobytes()).digest()
        return self.num_states, digest

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._identity == other._identity

    def __len__(self) -> int:
        return len(self._indices)

    def matrix(self, weights: np.ndarray) -> scipy.sparse.csr_array:
        shape = (self.num_actions * self.num_states, self.num_states)
        return scipy.sparse.csr_array((weights, self._indices, self._indptr), shape, copy=True)

    @functools.cached_property
    def layouts(self) -> tuple[PaddedRows, PaddedRows]:
        """By (action, state) and by (action, next state), holding entry numbers from 1."""
        numbered = self.matrix(np.arange(1, len(self) + 1, dtype=np.int32))
        entries = numbered.tocoo()
        state = entries.row % self.num_states
        flipped = (entries.data, (entries.row - state + entries.col, state))
        return _lay_out(numbered), _lay_out(scipy.sparse.csr_array(flipped, numbered.shape))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseTransition:
    """The non-zero transition probabilities, ordered by action, state and next state."""

    weights: Array  # [N]
    pattern: Pattern = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> "SparseTransition":
        """From an [A x S, S'] matrix."""
        return cls(matrix.data, Pattern(matrix))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.pattern.num_actions, self.pattern.num_states, self.pattern.num_states
