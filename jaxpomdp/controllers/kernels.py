"""A controller's value and visits, as pure functions of arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import contract
from jaxpomdp.controllers.chain import Chain
from jaxpomdp.controllers.equations import Equations, Limits
from jaxpomdp.controllers.world import World
from jaxpomdp.implicit import FixedPoint
from jaxpomdp.policy.controller import Controller


class Report(NamedTuple):
    result: jax.Array  # NaN, as are its derivatives, after either failure
    converged: jax.Array  # []
    iterations: jax.Array  # []
    misstep: jax.Array  # [] state x K + node, for a pair that is reached and may not act; or -1


@jax.jit
def value(world: World, controller: Controller, limits: Limits) -> Report:
    """The maximised reward from the start."""
    chain = Chain.of(world, controller)
    if world.horizon is not None:
        return _report(world, chain, (chain.first * _values_by_steps(world, chain)).sum())
    guess, spent = jnp.zeros_like(chain.first), jnp.int32(0)
    equations = Equations(world, chain)
    if guess.dtype == jnp.float32:  # a first solve finds the level to take off
        rough = Equations(*jax.lax.stop_gradient((world, chain))).values(guess, limits)[1]
        guess, spent = rough.value, rough.iterations
    level, found = equations.values(guess, limits)
    total = (chain.first * found.value).sum() + level * chain.first.sum()
    return _report(world, chain, total, found._replace(iterations=spent + found.iterations))


@jax.jit(static_argnames="by_node")
def occupancy(world: World, controller: Controller, limits: Limits, by_node: bool) -> Report:
    """Discounted decisions, on [K, S] or [A, S]."""
    chain, found = Chain.of(world, controller), None
    if world.horizon is None:
        found = Equations(world, chain).visits(chain.first, limits)
        visits = found.value
    else:
        visits = _visits_by_steps(world, chain)
    visits *= world.is_live[:, None]
    if by_node:
        return _report(world, chain, visits.T, found)
    by_action = contract("sk,ka->as", visits * chain.scale, chain.actions)
    return _report(world, chain, by_action * (1 if world.allowed is None else world.allowed), found)


def _report(
    world: World, chain: Chain, result: jax.Array, found: FixedPoint | None = None
) -> Report:
    converged = jnp.array(True) if found is None else found.converged
    iterations = jnp.int32(world.horizon) if found is None else found.iterations
    misstep = _misstep(*jax.lax.stop_gradient((world, chain)))
    spoiled = result * jnp.where(converged & (misstep < 0), 1, jnp.nan)
    return Report(spoiled, converged, iterations, misstep)


def _values_by_steps(world: World, chain: Chain) -> jax.Array:
    @jax.checkpoint  # so that a gradient keeps only the values of each step
    def back_up(values: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        stage = world.at(step)
        return chain.reward(stage) + world.discount * chain.pull(stage, values), None

    final = jnp.zeros_like(chain.first) + world.final[:, None]
    return jax.lax.scan(back_up, final, jnp.arange(world.horizon), reverse=True)[0]


def _visits_by_steps(world: World, chain: Chain) -> jax.Array:
    @jax.checkpoint
    def advance(carry: tuple, step: jax.Array) -> tuple[tuple, None]:
        now, before = carry
        return (world.discount * chain.push(world.at(step), now), before + now), None

    carry = chain.first, jnp.zeros_like(chain.first)
    return jax.lax.scan(advance, carry, jnp.arange(world.horizon))[0][1]


def _misstep(world: World, chain: Chain) -> jax.Array:
    if world.allowed is None:
        return jnp.int32(-1)
    is_stuck = (chain.scale == 0) & world.is_live[:, None]

    def goes_on(search: tuple) -> jax.Array:
        step, latest, _ = search
        is_over = world.horizon is not None and step + 1 >= world.horizon
        return is_stuck.any() & latest.any() & jnp.logical_not(is_over)

    def spread(search: tuple) -> tuple:
        step, latest, reached = search
        latest = chain.push(world.at(step), latest.astype(chain.first.dtype)) > 0
        if world.schedule is None:  # the same tables would only repeat an earlier visit
            latest &= ~reached
        return step + 1, latest, reached | latest

    opens = chain.first > 0
    missteps = is_stuck & jax.lax.while_loop(goes_on, spread, (0, opens, opens))[2]
    return jnp.where(missteps.any(), missteps.argmax(), -1).astype(jnp.int32)
