"""Sampling a model's steps, in time logarithmic in the length of a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array
from jaxpomdp.model.sparse import PaddedRows
from jaxpomdp.model.tables import Tables, dense_rows


class RowSampler(NamedTuple):
    """The distributions of one table, end to end."""

    cumulative: Array  # [N] within each row, and ending at exactly 1
    outcome: Array  # [N]
    first: Array  # [A, S] where each row begins
    width: Array  # [A, S]

    @classmethod
    def of(cls, rows: PaddedRows) -> "RowSampler":
        xp = rows.buckets[0].weights.__array_namespace__()
        widths = np.concatenate([np.full(len(b.columns), b.columns.shape[1]) for b in rows.buckets])
        return cls(
            xp.concatenate([_cumulative(bucket.weights).ravel() for bucket in rows.buckets]),
            xp.concatenate([bucket.columns.ravel() for bucket in rows.buckets]),
            xp.asarray(np.cumsum(widths) - widths, dtype=np.int32)[rows.position],
            xp.asarray(widths, dtype=np.int32)[rows.position],
        )

    def draw(self, uniforms: jax.Array, actions: Array | int, states: Array | int) -> jax.Array:
        """An outcome for each uniform from [0, 1): the first whose cumulative chance exceeds it."""

        def halve(_: jax.Array, ends: jax.Array) -> jax.Array:
            low, high = ends
            middle = (low + high) >> 1
            beyond = self.cumulative[middle] <= uniforms
            return jnp.stack([jnp.where(beyond, middle + 1, low), jnp.where(beyond, high, middle)])

        low = jnp.broadcast_to(self.first[actions, states], uniforms.shape)
        ends = jnp.stack([low, low + self.width[actions, states] - 1])
        halvings = 32 - jax.lax.clz(self.width.max() - 1)
        return jnp.asarray(self.outcome[jax.lax.fori_loop(0, halvings, halve, ends)[0]])


def _cumulative(weights: Array) -> Array:
    xp = weights.__array_namespace__()
    # A parallel sum can creep up across zeros, which would make an impossible outcome possible.
    sums = xp.maximum.accumulate(xp.where(weights > 0, weights.cumsum(axis=1), 0), axis=1)
    return xp.where(sums < sums[:, -1:], sums / sums[:, -1:], 1)


class Sampler(NamedTuple):
    """Draws from uniforms that the caller supplies, since a random generator is slow to compile."""

    starts: RowSampler
    moves: RowSampler
    observations: RowSampler

    @classmethod
    def of(cls, tables: Tables) -> "Sampler":
        """Traced tables give a traced sampler; tables in NumPy give one without compiling."""
        rows = (
            dense_rows(tables.start[None, None]),
            tables.moves.rows(),
            dense_rows(tables.likelihood.swapaxes(1, 2)),
        )
        return cls(*map(RowSampler.of, rows))

    def start(self, uniforms: jax.Array) -> jax.Array:
        """A start state for each of [B] uniforms."""
        return self.starts.draw(uniforms, 0, 0)

    def step(
        self, uniforms: jax.Array, states: jax.Array, actions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Next states and observations, from [2, B] uniforms and [B] states and actions."""
        reached = self.moves.draw(uniforms[0], actions, states)
        return reached, self.observations.draw(uniforms[1], actions, reached)
