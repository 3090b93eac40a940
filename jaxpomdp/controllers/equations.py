"""The linear equations of a controller's values and visits, over an infinite horizon."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve

from jaxpomdp.controllers.chain import Chain
from jaxpomdp.controllers.world import World
from jaxpomdp.implicit import FixedPoint, fixed_point

DIRECT_UP_TO = 256  # pairs of a state and a node
_ROUNDING = 64  # epsilons by which the chances of a step may miss 1


class Limits(NamedTuple):
    tolerance: Any  # [] of a residual
    iterations: Any  # []


class Equations:
    """A few pairs are solved for by elimination, and more by iteration, without a matrix."""

    def __init__(self, world: World, chain: Chain) -> None:
        self._world, self._chain, self._factors = world, chain, None
        if chain.first.size <= DIRECT_UP_TO:
            matrix = jnp.eye(chain.first.size) - world.discount * chain.matrix(world.stages)
            self._factors = lu_factor(jax.lax.stop_gradient(matrix))

    def visits(self, guess: jax.Array, limits: Limits) -> FixedPoint:
        """[S, K] discounted."""
        return self._solve(self._chain.first, guess, limits, forwards=True)

    def values(self, guess: jax.Array, limits: Limits) -> tuple[jax.Array, FixedPoint]:
        """A level that all of the [S, K] guess reaches, and the values less that level.

        At a high discount the values are large and much alike, and float32 would lose their
        differences. It would also take a row's rounding for a chance that the episode ends.
        """
        world, chain, guess = self._world, self._chain, jax.lax.stop_gradient(guess)
        level = jnp.clip(0, guess.min(), guess.max())
        gain = chain.pull(world.stages, jnp.ones_like(guess)) - 1
        is_rounding = jnp.abs(gain) < _ROUNDING * jnp.finfo(gain.dtype).eps
        gain -= jax.lax.stop_gradient(gain * is_rounding)
        reward = chain.reward(world.stages) + level * (world.discount * gain - world.stopping)
        return level, self._solve(reward, guess - level, limits, forwards=False)

    def _solve(
        self, constant: jax.Array, guess: jax.Array, limits: Limits, forwards: bool
    ) -> FixedPoint:
        world, factors = self._world, self._factors
        move = functools.partial(self._chain.push if forwards else self._chain.pull, world.stages)
        if factors is None:
            found = fixed_point(
                lambda point: constant + world.discount * move(point),
                guess,
                tolerance=limits.tolerance,
                max_iterations=limits.iterations,
            )
        else:

            def eliminate(transposed: bool, _: object, target: jax.Array) -> jax.Array:
                return lu_solve(factors, target.ravel(), int(transposed)).reshape(target.shape)

            point = jax.lax.custom_linear_solve(
                lambda point: point - world.discount * move(point),
                constant,
                functools.partial(eliminate, forwards),
                functools.partial(eliminate, not forwards),
            )
            found = FixedPoint(point, jnp.zeros(()), jnp.int32(0), jnp.isfinite(point).all())
        # Nearer to 1, a discount cannot be told from the rounding of the chances.
        is_discounted = world.stopping > 8 * jnp.finfo(constant.dtype).eps
        return found._replace(converged=found.converged & is_discounted)
