"""The kernel that advances a batch of episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import NOT_TRACEABLE, Array
from jaxpomdp.backups import on_cpu
from jaxpomdp.belief import Sighting, posterior_or_prediction
from jaxpomdp.errors import InputError
from jaxpomdp.model import Sampler, Tables
from jaxpomdp.simulation.dice import uniforms_at


class Trajectories(NamedTuple):
    """Step t holds the state and belief before acting. Past an episode's length, the integers
    are -1 and the rest 0. `actions`, `observations` and `lengths` suit `jaxpomdp.filter`."""

    states: Array  # [E, T]
    beliefs: Any  # [E, T, S]; None for a generative model, or if they were not asked for
    actions: Array  # [E, T]
    observations: Array  # [E, T]
    rewards: Array  # [E, T] the mean for the action and state, undiscounted; or costs


class Records(NamedTuple):
    """What is kept of each step."""

    steps: bool
    beliefs: bool


class Steps(NamedTuple):
    """A stretch of T steps, including those after an episode's end."""

    states: Array  # [T, E]
    actions: Array  # [T, E]
    beliefs: Array | None  # [T, E, S] if recorded
    observations: Array | None  # [T, E] if recorded


class Links(NamedTuple):
    """A policy graph or a controller, which needs no belief."""

    actions: jax.Array  # [K], or [K, A] probabilities
    successors: jax.Array  # [K, A or 1, Z'], or the same with [K] probabilities
    offsets: jax.Array | None  # [S] signal = offsets[next state] + observation

    def act(self, nodes: Any, uniforms: list, allowed: jax.Array | None) -> jax.Array:
        """[E] actions. `allowed` is [E, A]."""
        choices = self.actions[nodes]
        if choices.ndim == 1:
            return choices
        if allowed is not None:
            lawful = choices * allowed
            choices = jnp.where(lawful.any(axis=1, keepdims=True), lawful, choices)
        return _draw(choices, uniforms[2])

    def follow(
        self, nodes: Any, actions: jax.Array, seen: jax.Array, states: Any, uniforms: list
    ) -> jax.Array:
        signals = seen + (0 if self.offsets is None else self.offsets[states])
        choices = self.successors[nodes, actions if self.successors.shape[1] > 1 else 0, signals]
        return choices if choices.ndim == 1 else _draw(choices, uniforms[3])


def _draw(chances: jax.Array, uniforms: jax.Array) -> jax.Array:
    """An index for each row of [E, N] chances."""
    cumulative = chances.cumsum(axis=1)
    is_past = (cumulative > uniforms[:, None] * cumulative[:, -1:]) & (chances > 0)
    return jnp.where(is_past.any(axis=1), is_past.argmax(axis=1), chances.argmax(axis=1)).astype(
        jnp.int32
    )


class World(NamedTuple):
    sampler: Sampler
    stops: jax.Array  # [S] bool
    observed: jax.Array | None  # [S] what the agent sees of each state
    allowed: jax.Array | None  # [A, S]


class Episodes(NamedTuple):
    states: Array  # [E]
    nodes: Array | None  # [E] for a graph
    beliefs: Array | None  # [E, S] where they are needed
    lengths: Array  # [E]
    surprises: Array  # [E] observations that the belief had ruled out
    misfires: Array  # [E] bool: the policy gave something that is no action
    forbidden: Array  # [E] an action that was not allowed, which stopped the episode; or -1


def _decide(
    rule: Callable, beliefs: jax.Array, uniforms: jax.Array, count: int, allowed: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """[E] actions, and where the rule's output was invalid. `allowed` is [E, A]."""
    expected = f"a policy must return one action index or {count} probabilities"

    def decide(belief: jax.Array) -> jax.Array:
        choice = rule(belief)
        if choice is None or isinstance(choice, str):
            raise InputError(f"{expected}, not {choice!r}.")
        return jnp.asarray(choice)

    try:
        chosen = jax.vmap(decide)(beliefs)
    except NOT_TRACEABLE as error:
        raise InputError(
            "a simulated policy is traced by JAX, so it must use jax.numpy (jnp.where, not if). "
            "Run a plain Python policy through jaxpomdp.Agent."
        ) from error
    if chosen.shape == (len(beliefs), count) and jnp.issubdtype(chosen.dtype, jnp.floating):
        is_valid = (chosen >= 0).all(axis=1) & (jnp.abs(chosen.sum(axis=1) - 1) < 5e-3)
        if allowed is not None:  # any chance of such an action counts as taking it
            is_unlawful = (chosen > 0) & ~allowed
            chosen = jnp.where(is_unlawful.any(axis=1, keepdims=True), is_unlawful, chosen)
        return _draw(chosen, uniforms), ~is_valid
    if chosen.ndim > 1 or not jnp.issubdtype(chosen.dtype, jnp.integer):
        raise InputError(f"{expected}, not {chosen.dtype} of shape {chosen.shape[1:]}.")
    return chosen.astype(jnp.int32), (chosen < 0) | (chosen >= count)


@jax.jit(static_argnames=("length", "records"))
def advance(
    world: World,
    assumed: Tables | None,  # where beliefs are tracked
    policy: Any,  # Links, or a jax.tree_util.Partial from a belief and the steps taken to an action
    episodes: Episodes,
    seeds: jax.Array,  # [2, E]
    first: int,  # steps so far
    limit: int,  # steps in a whole episode
    length: int,
    records: Records,
) -> tuple[Episodes, Steps]:
    """The episodes `length` steps on, and those steps. Rewards are left to `earn`."""

    def step(before: Episodes, taken: jax.Array) -> tuple[Episodes, Steps]:
        # For the move, the observation, the action and the link.
        uniforms = [uniforms_at(seeds, 4 * taken + use) for use in range(4)]
        is_live = ~world.stops[before.states] & (before.lengths < limit) & (before.forbidden < 0)
        allowed = None if world.allowed is None else world.allowed[:, before.states].T
        if isinstance(policy, Links):
            actions, misfires = policy.act(before.nodes, uniforms, allowed), before.misfires
        else:
            beliefs, count = jnp.asarray(before.beliefs), len(world.sampler.observations.cumulative)
            actions, misfires = _decide(
                lambda belief: policy(belief, taken), beliefs, uniforms[2], count, allowed
            )
        misfires, forbidden = before.misfires | (misfires & is_live), before.forbidden
        if world.allowed is not None:
            is_unlawful = is_live & ~world.allowed[actions, before.states]
            is_live, forbidden = is_live & ~is_unlawful, jnp.where(is_unlawful, actions, forbidden)
        states, observations = world.sampler.step(uniforms[:2], jnp.asarray(before.states), actions)
        after = before._replace(
            states=jnp.where(is_live, states, before.states),
            lengths=before.lengths + is_live,
            misfires=misfires,
            forbidden=forbidden,
        )
        if before.nodes is not None:
            nodes = policy.follow(before.nodes, actions, observations, states, uniforms)
            after = after._replace(nodes=nodes)
        if assumed is not None:
            seen = (
                None if world.observed is None else Sighting(world.observed, world.observed[states])
            )
            beliefs, surprised = posterior_or_prediction(
                assumed, jnp.asarray(before.beliefs), actions, observations, seen
            )
            after = after._replace(
                beliefs=beliefs, surprises=before.surprises + (surprised & is_live)
            )
        recorded = (
            before.beliefs if records.beliefs else None,
            observations if records.steps else None,
        )
        return after, Steps(before.states, actions, *recorded)

    return jax.lax.scan(step, episodes, jnp.int32(first) + jnp.arange(length, dtype=jnp.int32))


@jax.jit
def earn(
    earned: jax.Array,  # [E]
    reward: jax.Array,  # [A, S]
    weights: jax.Array,  # [T] the discounts
    steps: Steps,
    lengths: jax.Array,  # [E]
    first: int,
) -> jax.Array:
    """[E] with a stretch's rewards added. It is apart from `advance` so as to run in float64,
    while the user's policy keeps JAX's own precision."""

    def add(time: jax.Array, earned: jax.Array) -> jax.Array:
        paid = weights[time] * reward[steps.actions[time], steps.states[time]]
        return earned + jnp.where(first + time < lengths, paid, 0)

    return jax.lax.fori_loop(0, len(weights), add, earned, unroll=not on_cpu())
