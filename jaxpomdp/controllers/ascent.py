"""The kernel of `optimise`: one restart's whole run of an optax optimiser."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.controllers import kernels
from jaxpomdp.controllers.chain import Chain
from jaxpomdp.controllers.equations import Equations, Limits
from jaxpomdp.controllers.logits import Logits
from jaxpomdp.controllers.world import World

_SWEEPS = 10  # of each equation in a step, where they are solved by iteration


class _Tracks(NamedTuple):
    """The last step's solutions, from which the next step's are a few sweeps away."""

    values: jax.Array  # [S, K]
    visits: jax.Array  # [S, K]


class _Climb(NamedTuple):
    logits: Logits
    state: Any  # the optimiser's
    tracks: _Tracks
    best: Logits
    least: jax.Array  # [] its loss


def climb(
    world: World, logits: Logits, limits: Limits, optimiser: Any, steps: int
) -> tuple[Logits, jax.Array]:
    """The best logits that were met, and the [steps] estimates of their maximised values."""

    def exact_loss(logits: Logits) -> jax.Array:
        return -kernels.value(world, logits.controller(), limits).result

    def advance(before: _Climb, step: jax.Array) -> tuple[_Climb, jax.Array]:
        logits, tracks = before.logits, before.tracks
        if world.horizon is None:
            sweeps = jnp.where(step == 0, limits.iterations, _SWEEPS)
            loss, gradient, tracks = _tracked(world, logits, tracks, Limits(0.0, sweeps))
        else:
            loss, gradient = jax.value_and_grad(exact_loss)(logits)
        updates, state = optimiser.update(
            gradient, before.state, logits, value=loss, grad=gradient, value_fn=exact_loss
        )
        best, least = jax.tree.map(
            lambda new, old: jnp.where(loss < before.least, new, old),
            (logits, loss),
            (before.best, before.least),
        )
        return _Climb(jax.tree.map(jnp.add, logits, updates), state, tracks, best, least), -loss

    none = jnp.zeros((len(world.start), len(logits.actions)))
    first = _Climb(logits, optimiser.init(logits), _Tracks(none, none), logits, jnp.array(jnp.inf))
    last, history = jax.lax.scan(advance, first, jnp.arange(steps))
    return last.best, history


def _tracked(
    world: World, logits: Logits, tracks: _Tracks, limits: Limits
) -> tuple[jax.Array, Logits, _Tracks]:
    """The loss and its gradient, from the Lagrangian of the value's equation.

    That is the implicit gradient, but both solves start warm. The loss is off by no more than the
    product of their errors.
    """
    equations = Equations(world, Chain.of(world, logits.controller()))
    level, found = equations.values(tracks.values, limits)
    values, visits = found.value, equations.visits(tracks.visits, limits).value

    def loss(logits: Logits) -> jax.Array:
        chain = Chain.of(world, logits.controller())
        backup = chain.reward(world.stages) + world.discount * chain.pull(world.stages, values)
        residual = backup - values - world.stopping * level
        return -(level + (chain.first * values).sum() + (visits * residual).sum())

    return *jax.value_and_grad(loss)(logits), _Tracks(level + values, visits)
