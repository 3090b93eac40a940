"""What a round is given: the problem, which stays on the device, and its random choices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, take
from jaxpomdp.model.blocks.padded import PaddedBlocks

# A point without its negligible entries fits under more beliefs.
NEGLIGIBLE = 1e-6


class Beliefs(NamedTuple):
    blocks: Array  # [...]
    weights: Array  # [..., W]

    def at(self, indices: Array) -> "Beliefs":
        return Beliefs(take(self.blocks, indices), take(self.weights, indices))

    def cleaned(self) -> "Beliefs":
        """Summing to 1, with no negligible entry. A row of zeros stays one."""
        top = self.weights.max(axis=-1, keepdims=True)
        weights = jnp.where(self.weights >= NEGLIGIBLE * top, self.weights, 0)
        return Beliefs(self.blocks, weights / jnp.where(top > 0, weights.sum(-1, keepdims=True), 1))


class Problem(NamedTuple):
    tables: PaddedBlocks
    ceiling: Array  # [X, A, W] vectors whose best product with a belief bounds its value above
    opening: Beliefs  # [O]
    opening_weights: Array  # [O]
    scale: Array  # [] a small but real difference of reward
    rounding: Array  # [] a bound on the error of one backup of the upper bound


class Advice(NamedTuple):
    """From the bounds so far."""

    centre: Array  # [] a typical value
    tolerance: Array  # [] a gap that needs no work


class EpisodeDraws(NamedTuple):
    """For each of [L, n] steps and episodes."""

    restarts: Array  # bool
    roots: Array  # the opening's point to restart at
    guides: Array
    uniforms: Array  # [L, n, 3 + A]


class TrialDraws(NamedTuple):
    """For each of [L, n] steps and lanes, the trial that begins there if the last has ended."""

    roots: Array
    aims: Array
    enough: Array
    daring: Array
    uniforms: Array  # [L, n, 1 + A]


def either(is_first: Array, first: Any, second: Any) -> Any:
    """Row by row, from two trees of [N, ...] arrays."""
    return jax.tree.map(lambda a, b: jnp.where(is_first, a.T, b.T).T, first, second)


def drawn(weights: Array, uniforms: Array) -> jax.Array:
    """A column for each row of [N, C] weights."""
    totals = weights.cumsum(axis=1)
    return ((totals > uniforms[:, None] * totals[:, -1:]) & (weights > 0)).argmax(axis=1)
