"""Sampling a model's steps, in time logarithmic in the length of a row."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array, batches
from jaxpomdp.model.exact import Exact
from jaxpomdp.model.sparse import PaddedRows, row_range
from jaxpomdp.model.tables import SparseMoves, Tables


def _search(
    cumulative: Array, uniforms: jax.Array, low: Array, width: Array | int, halvings: int
) -> jax.Array:
    """For each uniform from [0, 1), the first entry from `low` on whose cumulative exceeds it."""

    def halve(done: jax.Array, found: jax.Array) -> jax.Array:
        stride = jnp.int32(1) << jnp.int32(halvings - 1 - done)
        return found + stride * (cumulative[jnp.minimum(found + stride - 1, last)] <= uniforms)

    low = jnp.broadcast_to(low, uniforms.shape).astype(jnp.int32)
    last = low + width - 1
    # Written out, the search is one kernel on an accelerator, in place of one for each halving.
    return jax.lax.fori_loop(0, halvings, halve, low, unroll=jax.default_backend() != "cpu")


def _halvings(widest: int | np.integer) -> int:
    return (int(widest) - 1).bit_length()


class DenseSampler(NamedTuple):
    cumulative: Array  # [A, S, N] ending at exactly 1

    @classmethod
    def of(cls, table: Array) -> "DenseSampler":
        return cls(_cumulative(table))

    def draw(self, uniforms: jax.Array, actions: Array | int, states: Array | int) -> jax.Array:
        _, size, width = self.cumulative.shape
        low = jnp.asarray((actions * size + states) * width)
        return _search(self.cumulative.ravel(), uniforms, low, width, _halvings(width)) - low


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseSampler:
    """The distributions of one table, end to end."""

    cumulative: Array  # [N] within each row, and ending at exactly 1
    outcome: Array  # [N]
    first: Array  # [A, S] where each row begins
    width: Array  # [A, S]
    halvings: int = dataclasses.field(metadata={"static": True})  # that the widest row needs

    @classmethod
    def of(cls, rows: PaddedRows) -> "SparseSampler":
        xp = rows.buckets[0].weights.__array_namespace__()
        widths = np.concatenate([np.full(len(b.columns), b.columns.shape[1]) for b in rows.buckets])
        return cls(
            xp.concatenate([_cumulative(bucket.weights).ravel() for bucket in rows.buckets]),
            xp.concatenate([bucket.columns.ravel() for bucket in rows.buckets]),
            xp.asarray(np.cumsum(widths) - widths, dtype=np.int32)[rows.position],
            xp.asarray(widths, dtype=np.int32)[rows.position],
            _halvings(widths.max()),
        )

    @classmethod
    def of_matrix(cls, matrix: scipy.sparse.csr_array) -> "SparseSampler":
        """From an [A x S, S'] matrix with no stored zeros."""
        cumulative = np.empty(matrix.nnz, jnp.result_type(float))
        for chunk in batches(matrix.shape[0], 16 + matrix.nnz // matrix.shape[0]):
            rows = row_range(matrix, chunk)
            sums = rows.data.cumsum()
            ends = rows.indptr[1:] - 1
            sums -= np.append(0, sums[ends[:-1]]).repeat(np.diff(rows.indptr))
            sums[ends] = 1
            cumulative[matrix.indptr[chunk.start] : matrix.indptr[chunk.stop]] = sums
        bounds, size = matrix.indptr.astype(np.int32, copy=False), matrix.shape[1]
        first, width = bounds[:-1].reshape(-1, size), np.diff(bounds).reshape(-1, size)
        return cls(cumulative, matrix.indices, first, width, _halvings(width.max()))

    def draw(self, uniforms: jax.Array, actions: Array | int, states: Array | int) -> jax.Array:
        row = self.first[actions, states], self.width[actions, states]
        return jnp.asarray(self.outcome[_search(self.cumulative, uniforms, *row, self.halvings)])


def _cumulative(weights: Array) -> Array:
    xp = weights.__array_namespace__()
    # A parallel sum can creep up across zeros, which would make an impossible outcome possible.
    sums = xp.where(weights > 0, weights.cumsum(axis=-1), 0)
    running_max = np.maximum.accumulate if xp is np else jax.lax.cummax
    sums = running_max(sums, axis=weights.ndim - 1)
    return xp.where(sums < sums[..., -1:], sums / sums[..., -1:], 1)


class Sampler(NamedTuple):
    """Draws from uniforms that the caller supplies, since a random generator is slow to compile."""

    starts: DenseSampler
    moves: DenseSampler | SparseSampler
    observations: DenseSampler

    @classmethod
    def of(cls, tables: Tables) -> "Sampler":
        """For use under a trace."""
        moves = tables.moves
        return cls(
            DenseSampler.of(tables.start[None, None]),
            SparseSampler.of(moves.by_state)
            if isinstance(moves, SparseMoves)
            else DenseSampler.of(moves.table),
            DenseSampler.of(tables.likelihood.swapaxes(1, 2)),
        )

    @classmethod
    def of_exact(cls, exact: Exact) -> "Sampler":
        """Built on the host, with nothing to compile. It draws observations, not signals."""
        actions, states = exact.reward.shape
        seen = np.empty((actions, states, exact.num_observations), jnp.result_type(float))
        for action in range(actions):
            seen[action] = _cumulative(exact.observation_likelihood(action).T)
        starts = DenseSampler.of(exact.start[None, None])
        return cls(starts, SparseSampler.of_matrix(exact.transition), DenseSampler(seen))

    def start(self, uniforms: jax.Array) -> jax.Array:
        """A start state for each of [B] uniforms."""
        return self.starts.draw(uniforms, 0, 0)

    def step(
        self, uniforms: jax.Array | list, states: jax.Array, actions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Next states and observations, from [2, B] uniforms and [B] states and actions."""
        reached = self.moves.draw(uniforms[0], actions, states)
        return reached, self.observations.draw(uniforms[1], actions, reached)
