"""The beliefs that a round backs up. Each lane starts anew as soon as its episode or trial ends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, pick, take
from jaxpomdp.solvers.resident.inputs import (
    Advice,
    Beliefs,
    EpisodeDraws,
    Problem,
    TrialDraws,
    drawn,
    either,
)
from jaxpomdp.solvers.resident.lower import Graph, Offer, worth
from jaxpomdp.solvers.resident.plans import Plan
from jaxpomdp.solvers.resident.upper import Keys, Points, look_ahead
from jaxpomdp.solvers.trials import nearly_best
from jaxpomdp.solvers.walker import POLICY, QMDP, STATE


class Episodes(NamedTuple):
    """They go on from one round to the next, and so reach rewards that lie deep."""

    beliefs: Beliefs  # [n]
    places: Array  # [n] of the hidden states
    is_live: Array  # [n]


def _entry(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return pick(rows[..., None], columns)[..., 0]


def episodes_walked(
    plan: Plan,
    problem: Problem,
    advice: Advice,
    core: Graph,
    episodes: Episodes,
    draws: EpisodeDraws,
) -> tuple[Episodes, Beliefs]:
    """L steps on, and the [L, n] beliefs on the way."""
    tables, offer = problem.tables, Offer.whole(problem, advice, core)
    starts = problem.opening.at(draws.roots.ravel())
    first_places = drawn(starts.weights, draws.uniforms[..., 0].ravel()).reshape(draws.roots.shape)

    def step(episodes: Episodes, inputs: tuple[EpisodeDraws, jax.Array]) -> tuple:
        (restarts, roots, guides, uniforms), first_places = inputs
        start = problem.opening.at(roots), first_places
        beliefs, places = either(episodes.is_live & ~restarts, episodes[:2], start)
        nodes = offer.best(plan, beliefs)
        caps = tables.products(problem.ceiling, *beliefs)
        by_state = problem.ceiling[beliefs.blocks, :, places]
        scores = either(guides == QMDP, caps, either(guides == STATE, by_state, uniforms[:, 3:]))
        actions = jnp.where(take(tables.allowed, beliefs.blocks), scores, -jnp.inf).argmax(axis=1)
        actions = jnp.where(guides == POLICY, take(core.actions, nodes), actions)[:, None]
        hidden = jax.nn.one_hot(places, beliefs.weights.shape[1], dtype=beliefs.weights.dtype)
        targets, outcomes = (
            each[:, 0] for each in tables.successors(beliefs.blocks, hidden, actions)
        )
        branches = drawn(outcomes.sum(axis=-1), uniforms[:, 1])
        joint = pick(tables.successors(beliefs.blocks, beliefs.weights, actions)[1][:, 0], branches)
        is_open = caps.max(axis=1) - worth(core, nodes, beliefs) > advice.tolerance
        after = Beliefs(_entry(targets, branches), joint).cleaned()
        places = drawn(pick(outcomes, branches), uniforms[:, 2])
        return Episodes(after, places, is_open & joint.any(axis=1)), beliefs

    return jax.lax.scan(step, episodes, (draws, first_places))


def trials_walked(
    plan: Plan,
    problem: Problem,
    advice: Advice,
    core: Graph,
    points: Points,
    keys: Keys,
    draws: TrialDraws,
) -> Beliefs:
    """The [L, n] beliefs of trials, by the rules in `solvers.trials`."""
    offer, discount = Offer.whole(problem, advice, core), jnp.maximum(problem.tables.discount, 1e-9)
    opening = problem.opening.cleaned()

    def begun(draws: TrialDraws) -> tuple:
        return opening.at(draws.roots), draws.aims, draws.enough, draws.daring

    def step(carry: tuple, draws: TrialDraws) -> tuple:
        beliefs, aims, enough, daring = either(carry[0], carry[1], begun(draws))
        q_values, after, bounds = look_ahead(problem, points, keys, beliefs)
        spread = daring * (q_values.max(axis=1) - aims)
        actions = nearly_best(q_values, spread, draws.uniforms[:, 1:])
        slack, enough = (_entry(q_values, actions) - aims) / discount, enough / discount
        lanes = jnp.arange(len(actions))
        after, bounds = jax.tree.map(lambda each: each[lanes, actions], (after, bounds.values))
        chances = after.weights.sum(axis=-1)  # [n, R]
        gaps = jnp.maximum(bounds - worth(core, offer.best(plan, after), after), 0)
        excess = jnp.maximum(gaps - enough[:, None] * chances, 0) * (chances > 0)
        branches = drawn(excess, draws.uniforms[:, 0])
        after, bound, gap, chance = jax.tree.map(
            lambda each: each[lanes, branches], (after, bounds, gaps, chances)
        )
        aims = (bound - slack * gap / gaps.sum(axis=1)) / chance
        return ((slack > 0) & excess.any(axis=1), (after.cleaned(), aims, enough, daring)), beliefs

    first = jax.tree.map(lambda each: each[0], draws)
    return jax.lax.scan(step, (jnp.zeros(len(first.roots), bool), begun(first)), draws)[1]
