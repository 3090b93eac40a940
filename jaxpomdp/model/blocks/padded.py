"""A model's blocks in arrays of fixed shape, for a search that stays on the device.

Every block and action has E edges and R branches. Those that it lacks have no likelihood.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, contract, ranges, take
from jaxpomdp.model.blocks.steps import Blocks

_DENSE_FROM = 1 / 16  # the share of a block that the longest row must fill


def _along(rows: Array, indices: Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(rows, indices, axis=axis, mode="promise_in_bounds")


class Matrices(NamedTuple):
    """C matrices, of which the first is the identity. Each place is a sum of D terms."""

    weights: Array  # [C, D, W]
    places: Array | None  # [C, D, W] what each term reads; None if term d reads place d

    @classmethod
    def of(cls, blocks: Blocks, forward: bool, most: float) -> "Matrices | None":
        """None if they would have over `most` entries."""
        width, (kinds, reads, writes, chances) = blocks.layout.width, blocks.edges.entries(forward)
        count, cells = np.count_nonzero(blocks.edges.sizes) + 1, kinds * width + writes
        depth = np.bincount(cells).max(initial=1)
        is_dense = blocks.layout.count == 1 and depth > max(8, _DENSE_FROM * width)
        if count * width * (width if is_dense else depth) > most:
            return None
        if is_dense:
            weights = np.zeros((count, width, width))
            weights[0], weights[kinds + 1, reads, writes] = np.eye(width), chances
            return cls(weights, None)
        order = cells.argsort(kind="stable")
        terms = np.arange(len(cells)) - cells[order].searchsorted(cells[order])
        shape, at = (count, depth, width), (kinds[order] + 1, terms, writes[order])
        weights, places = (
            np.zeros(shape),
            np.tile(np.arange(width, dtype=np.int32), (int(count), depth, 1)),
        )
        weights[0, 0], weights[at], places[at] = 1, chances[order], reads[order]
        return cls(weights, places)

    @property
    def terms(self) -> int:
        """That each place gathers or keeps, in `multiply`."""
        return len(self.weights) if self.places is None else self.places.shape[1]

    def multiply(self, rows: Array, kinds: jax.Array) -> jax.Array:
        """[N, 1 or M, W] rows, each through its own of [N, M] matrices: [N, M, W]."""
        if self.places is None:  # there is one block, so one row for all its edges
            return _along(contract("ns,cst->nct", rows[:, 0], self.weights), kinds[..., None], 1)
        terms = _along(rows[:, :, None], take(self.places, kinds), 3)
        return (terms * take(self.weights, kinds)).sum(axis=2)


class PaddedBlocks(NamedTuple):
    """In float64. Branch r of a block and action is the r-th that `Blocks.branches_of` gives."""

    forward: Matrices
    backward: Matrices
    kinds: Array  # [X, A, E] each edge's matrix
    edges: Array  # [X, A, R]
    rows: Array  # [X, A, R] of `likelihood`
    targets: Array  # [X, A, R]
    likelihood: Array  # [F, W]
    reward: Array  # [X, A, W]
    allowed: Array  # [X, A]
    is_real: Array  # [X, W] False at a spare place
    discount: Array  # []

    @classmethod
    def of(cls, blocks: Blocks, most: float = np.inf) -> "PaddedBlocks | None":
        """On the host; or None, if the matrices of either direction would pass `most` entries."""
        forward, backward = (Matrices.of(blocks, forward, most) for forward in (True, False))
        if forward is None or backward is None:
            return None
        shape, branches, firsts = blocks.allowed.shape, blocks.branches, blocks.edges_from

        def padded(firsts: np.ndarray, values: np.ndarray, fill: int = 0) -> np.ndarray:
            counts = np.diff(firsts)
            table = np.full((len(counts), counts.max()), fill, np.int32)
            table[ranges(np.zeros_like(counts), counts)] = values
            return table.reshape(*shape, -1)

        moves = blocks.edges.sizes > 0
        slots = ranges(np.zeros(len(firsts) - 1, int), np.diff(firsts))[1]
        used, rows = np.unique(branches.rows, return_inverse=True)
        likelihood = branches.likelihood[np.append(used, used[:1])]
        likelihood[-1] = 0
        return cls(
            forward,
            backward,
            kinds=padded(firsts, moves * moves.cumsum()),
            edges=padded(branches.firsts[firsts], slots[branches.edges]),
            rows=padded(branches.firsts[firsts], rows, len(used)),
            targets=padded(branches.firsts[firsts], branches.targets),
            likelihood=likelihood,
            reward=blocks.reward.swapaxes(0, 1),
            allowed=blocks.allowed,
            is_real=blocks.layout.states >= 0,
            discount=np.array(blocks.exact.discount),
        )

    def _of(self, table: Array, blocks: Array, actions: Array) -> jax.Array:
        return take(table.reshape(-1, table.shape[-1]), blocks * table.shape[1] + actions)

    def successors(
        self,
        blocks: Array,  # [N]
        beliefs: Array,  # [N, W]
        actions: Array | None = None,  # [N, M], or else all
        doubt: float = 0.0,  # added to every predicted place
    ) -> tuple[jax.Array, jax.Array]:
        """The [N, M, R] block that each branch leads to, and [N, M, R, W] P(signal, place)."""
        actions = jnp.arange(self.allowed.shape[1])[None] if actions is None else actions
        kinds, edges, rows, targets = (
            self._of(table, blocks[:, None], actions)
            for table in (self.kinds, self.edges, self.rows, self.targets)
        )
        predicted = self.forward.multiply(beliefs[:, None], kinds.reshape(len(kinds), -1))
        predicted = predicted.reshape(*kinds.shape, -1)
        if kinds.shape[-1] > 1:
            predicted = _along(predicted, edges[..., None], 2)
        return targets, (predicted + doubt) * take(self.likelihood, rows)

    def back_up(self, vectors: Array, blocks: Array, actions: Array, links: Array) -> jax.Array:
        """The value of [N] actions, each followed by its [N, R] links to [K, W] vectors: [N, W]."""
        kinds, edges, rows, reward = (
            self._of(table, blocks, actions)
            for table in (self.kinds, self.edges, self.rows, self.reward)
        )
        weighed = (take(vectors, links) * take(self.likelihood, rows))[:, None]  # [N, 1, R, W]
        if kinds.shape[-1] > 1:
            is_along = edges[:, None] == jnp.arange(kinds.shape[-1])[:, None]
            weighed = jnp.where(is_along[..., None], weighed, 0)
        future = self.backward.multiply(weighed.sum(axis=2), kinds).sum(axis=1)
        return reward + self.discount * future

    def products(self, table: Array, blocks: Array, rows: Array) -> jax.Array:
        """Of [..., W] rows with their [...] blocks' part of an [X, C, W] table: [..., C]."""
        if len(table) == 1:
            return contract("...w,cw->...c", rows, table[0])
        return (take(table, blocks) * rows[..., None, :]).sum(axis=-1)

    def q_values(self, blocks: Array, beliefs: Array, future: jax.Array) -> jax.Array:
        """[N, A] from the [N, A, R] values of the successors; -inf where not allowed."""
        values = self.products(self.reward, blocks, beliefs) + self.discount * future.sum(axis=-1)
        return jnp.where(take(self.allowed, blocks), values, -jnp.inf)
