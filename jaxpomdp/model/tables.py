"""A model as the kernels see it: laid out for the device, behind a few operations."""

from typing import NamedTuple

import jax

from jaxpomdp.arrays import Array, contract, pick
from jaxpomdp.model.segments import looked_up
from jaxpomdp.model.sparse import PaddedRows, SparseTransition


class DenseMoves(NamedTuple):
    table: Array  # [A, S, S']

    def push(self, beliefs: jax.Array) -> jax.Array:
        return contract("...s,ast->...at", beliefs, self.table)

    def pull(self, values: jax.Array) -> jax.Array:
        return contract("...t,ast->...as", values, self.table)


class SparseMoves(NamedTuple):
    by_state: PaddedRows
    by_next_state: PaddedRows

    def push(self, beliefs: jax.Array) -> jax.Array:
        return self.by_next_state.multiply(beliefs)

    def pull(self, values: jax.Array) -> jax.Array:
        return self.by_state.multiply(values)


def lay_out_moves(transition: Array | SparseTransition) -> DenseMoves | SparseMoves:
    if isinstance(transition, SparseTransition):
        layouts = transition.pattern.layouts
        return SparseMoves(*(layout.filled(transition.weights) for layout in layouts))
    return DenseMoves(transition)


class Tables(NamedTuple):
    """Arrays only, so models of the same shapes share compiled code. Rewards are maximised.

    Every operation takes any leading batch axes. One action for each belief is served by doing
    all actions and picking: a matrix product beats gathering a table for each belief.
    """

    moves: DenseMoves | SparseMoves
    likelihood: jax.Array  # [A, Z, S'] P(observation | action, next state)
    reward: jax.Array  # [A, S]
    start: jax.Array  # [S]
    discount: jax.Array  # []

    def push_all(self, beliefs: jax.Array) -> jax.Array:
        """The next state's distribution under every action: [..., S] to [..., A, S']."""
        return self.moves.push(beliefs)

    def push(self, beliefs: jax.Array, actions: jax.Array) -> jax.Array:
        """The next state's distribution: [..., S] and [...] to [..., S']."""
        return pick(self.moves.push(beliefs), actions)

    def pull(self, values: jax.Array, actions: jax.Array) -> jax.Array:
        """The expected next value from each state: [..., S'] and [...] to [..., S]."""
        return pick(self.moves.pull(values), actions)

    def weigh_each(self, rows: jax.Array, actions: jax.Array) -> jax.Array:
        """[..., Z or 1, S'] times the likelihood of each observation, as [..., Z, S']."""
        return rows * looked_up(self.likelihood, actions)

    def weigh_all(self, rows: jax.Array) -> jax.Array:
        """[..., A, S'] times every likelihood, as [..., A, Z, S']."""
        return rows[..., None, :] * self.likelihood
