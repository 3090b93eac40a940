"""Point-based value iteration on given beliefs, with static shapes: jit, vmap and grad apply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, contract, is_traced
from jaxpomdp.backups import assemble, best_offered, largest_tile, select, select_links
from jaxpomdp.errors import InputError, require_count, require_type
from jaxpomdp.model import Model, Tables, checks
from jaxpomdp.policy.vectors import AlphaVectors


class _Rules(NamedTuple):
    """Of a model in which not every action is allowed."""

    allowed: Array  # [A, S]
    allowed_in: Array  # [A, X]
    observed: Array  # [S]

    def offered(self, beliefs: jax.Array) -> jax.Array:
        """[B, A] what each belief allows; everything, if its observed states share no action."""
        is_lawful = contract("bs,as->ba", beliefs, (~self.allowed).astype(beliefs.dtype)) == 0
        return is_lawful | ~is_lawful.any(axis=1, keepdims=True)

    def with_floors(
        self, tables: Tables, old: jax.Array, new: jax.Array, actions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The `new` vectors and one more for each action, so that the best is always allowed.

        A floor is an action's reward followed by the least that the `old` vectors give any belief
        inside an observed state. Where its action is not allowed, a vector is set to its floor,
        which the penalty puts below the floor of every action that is.
        """
        worst = jax.ops.segment_min(old.T, self.observed, self.allowed_in.shape[1])  # [X, K]
        floors = tables.reward + tables.discount * worst.max(axis=1).min()
        new = jnp.where(self.allowed[actions], new, floors[actions])
        every_action = jnp.arange(len(floors), dtype=jnp.int32)
        return jnp.concatenate([new, floors]), jnp.concatenate([actions, every_action])


def _rules(model: Model) -> _Rules | None:
    parts: Any = model.allowed, model.structure.allowed_in, model.observed
    return None if model.allowed is None else _Rules(*parts)


def backup(
    model: Model, policy: AlphaVectors, beliefs: Any, *, temperature: Any = 0.0
) -> AlphaVectors:
    """One backup of `policy` at [B, S] beliefs: B vectors, each the best at its own belief.

    `temperature`, and the vectors added for `allowed`, are as in `pbvi`.
    The result carries no guarantee.
    """
    if model.discount is None:
        model.require_discounted()
    require_type("policy", policy, AlphaVectors, "AlphaVectors, such as solution.policy")
    vectors = policy.vectors
    # Links play no part, and a traced dense model has more signals than they were made for.
    AlphaVectors(vectors, policy.actions, objective=policy.objective).check_fits(model)
    inputs = vectors, _checked(model, beliefs), _softness(temperature)
    return AlphaVectors(*_sweep(model.tables(), _rules(model), *inputs), objective=model.objective)


def pbvi(
    model: Model, beliefs: Any, *, iterations: int = 100, temperature: Any = 0.0
) -> AlphaVectors:
    """`iterations` backups at [B, S] beliefs, from the value of the best worst-case action.

    Above temperature 0, each backup mixes the actions by a softmax of their values and adds
    the entropy times the temperature. The result carries no guarantee; `solve` gives one.

    A model with `allowed` gets one more vector for each action, which keeps the policy's action
    an allowed one at every belief inside an observed state.
    """
    model.require_discounted()
    inputs = model.tables(), _rules(model), _checked(model, beliefs), _softness(temperature)
    return AlphaVectors(
        *_iterate(*inputs, require_count("iterations", iterations)), objective=model.objective
    )


def _checked(model: Model, given: Any) -> Array:
    beliefs = checks.beliefs(given, model.states)
    if beliefs.size == 0:
        raise InputError("there must be at least one belief.")
    return beliefs.reshape(-1, model.num_states)


def _softness(temperature: Any) -> Any:
    """None for a concrete 0, which selects the cheaper hard backup."""
    if is_traced(temperature):
        return temperature
    if not 0 <= temperature < np.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    return float(temperature) or None


def _soft_backup(
    tables: Tables,
    vectors: jax.Array,
    beliefs: jax.Array,
    temperature: jax.Array,
    offered: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    every_action = jnp.broadcast_to(
        jnp.arange(len(tables.reward)), (len(beliefs), len(tables.reward))
    )
    links = select_links(tables, vectors, len(vectors), tables.push_all(beliefs), every_action)
    candidates = assemble(tables, vectors, every_action, links)  # [B, A, S]
    q_values = contract("bs,bas->ba", beliefs, candidates)
    actions = best_offered(q_values, offered)
    logs = jax.nn.log_softmax(q_values / jnp.where(temperature > 0, temperature, 1), where=offered)
    chances = jnp.where(temperature > 0, jnp.exp(logs), every_action == actions[:, None])
    logs = logs if offered is None else jnp.where(offered, logs, 0)
    return contract("ba,bas->bs", chances, candidates - temperature * logs[..., None]), actions


@jax.jit
def _sweep(
    tables: Tables,
    rules: _Rules | None,
    vectors: jax.Array,
    beliefs: jax.Array,
    temperature: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    def back_up(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        offered = None if rules is None else rules.offered(tile)
        if temperature is not None:
            return _soft_backup(tables, vectors, tile, temperature, offered)
        actions, links = select(tables, vectors, len(vectors), tile, offered)
        return assemble(tables, vectors, actions, links), actions

    count, states = beliefs.shape
    tiles = -(-count // largest_tile(tables.likelihood.shape))
    size = -(-count // tiles)
    padded = jnp.pad(beliefs, ((0, tiles * size - count), (0, 0)), mode="edge")
    # Rematerialised, or a gradient would keep every tile's [B, Z, S] intermediates.
    new, actions = jax.lax.map(jax.checkpoint(back_up), padded.reshape(tiles, size, states))
    new, actions = new.reshape(-1, states)[:count], actions.ravel()[:count]
    return (new, actions) if rules is None else rules.with_floors(tables, vectors, new, actions)


@jax.jit(static_argnums=4)
def _iterate(
    tables: Tables,
    rules: _Rules | None,
    beliefs: jax.Array,
    temperature: jax.Array | None,
    iterations: int,
) -> tuple[jax.Array, jax.Array]:
    count, states = beliefs.shape
    sure = tables.reward.min(axis=1).max()  # a reward that some policy gets at every step
    if rules is not None:
        count += len(tables.reward)
        sure = jnp.maximum(sure, tables.reward.min(where=rules.allowed, initial=jnp.inf))
    first = jnp.full((count, states), sure / (1 - tables.discount)), jnp.zeros(count, jnp.int32)
    return jax.lax.fori_loop(
        0, iterations, lambda _, last: _sweep(tables, rules, last[0], beliefs, temperature), first
    )
