"""Belief updates. A belief is [..., S]; leading axes broadcast against actions and observations.

Concrete inputs are validated, and may use names: a belief may be one state's, or {state: chance}.
Everything works under jit, vmap and grad.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, contract, is_traced
from jaxpomdp.errors import ImpossibleObservation, InputError
from jaxpomdp.model import Model, Tables, checks, named
from jaxpomdp.model.moving import chances_of, push
from jaxpomdp.model.segments import looked_up
from jaxpomdp.sharded import takes_sharded


def normalise(joint: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., S] over its sum, and that sum. No mass gives all zeros, with finite gradients."""
    evidence = joint.sum(axis=-1)
    divisor = jnp.where(evidence > 0, evidence, 1)[..., None]
    # The derivative of a quotient squares the divisor, which underflows; so divide by about 1.
    size = jax.lax.stop_gradient(divisor)
    return (joint / size) / (divisor / size), evidence


class Sighting(NamedTuple):
    """The observed states that were seen."""

    labels: Array  # [S] the observed state of each state
    seen: Array  # [...]

    def matches(self) -> Array:
        """[..., S] bool."""
        return self.labels == self.seen[..., None]


def given_observed(beliefs: Any, sighting: Sighting | None) -> Any:
    """[..., S] beliefs, conditioned. Uniform over an observed state that they had ruled out."""
    if sighting is None:
        return beliefs
    matches = sighting.matches()
    joint = beliefs * matches
    joint = joint + (matches & ~joint.any(axis=-1, keepdims=True))
    if isinstance(joint, np.ndarray):  # the host keeps its float64
        return joint / joint.sum(axis=-1, keepdims=True)
    return normalise(joint)[0]


def _condition(
    tables: Tables,
    predicted: jax.Array,
    actions: jax.Array,
    observations: jax.Array,
    sighting: Sighting | None,
) -> tuple[jax.Array, jax.Array]:
    joint = predicted * chances_of(tables, actions, observations)
    return normalise(joint if sighting is None else joint * sighting.matches())


@jax.jit
def posterior(
    tables: Tables,
    beliefs: jax.Array,
    actions: jax.Array,
    observations: jax.Array,
    sighting: Sighting | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The core of `update`, on inputs that share their leading axes."""
    return _condition(tables, push(tables, beliefs, actions), actions, observations, sighting)


def posterior_or_prediction(
    tables: Tables,
    beliefs: jax.Array,
    actions: jax.Array,
    observations: jax.Array,
    sighting: Sighting | None = None,
) -> tuple[jax.Array, jax.Array]:
    """For episodes, which must go on: an impossible observation is flagged and counts as missed."""
    predicted = push(tables, beliefs, actions)
    updated, evidence = _condition(tables, predicted, actions, observations, sighting)
    missed = given_observed(predicted, sighting)
    return jnp.where(evidence[..., None] > 0, updated, missed), evidence <= 0


@jax.jit
def all_successors(tables: Tables, beliefs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The core of `successors`."""
    return normalise(tables.weigh_all(tables.push_all(beliefs)))


_predict = jax.jit(push)


@jax.jit
def _observation_probabilities(tables: Tables, beliefs: jax.Array, actions: jax.Array) -> jax.Array:
    return contract(
        "...s,...zs->...z", push(tables, beliefs, actions), looked_up(tables.likelihood, actions)
    )


@jax.jit
def _reward(tables: Tables, beliefs: jax.Array, actions: jax.Array) -> jax.Array:
    return contract("...s,...s->...", beliefs, looked_up(tables.reward, actions))


def _broadcast(model: Model, belief: Any, *indices: Array) -> list[Any]:
    """A checked belief and index arrays, on the same leading axes."""
    belief = checks.beliefs(named.spelled_out(belief, model.axes), model.states)
    shapes = [belief.shape[:-1], *(index.shape for index in indices)]
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InputError(f"the inputs' batch shapes, {listed}, do not broadcast.") from None
    wanted = [(belief, (*batch, model.num_states)), *((index, batch) for index in indices)]
    return [array.__array_namespace__().broadcast_to(array, shape) for array, shape in wanted]


def impossible(
    model: Model, action: int, observation: int | None, observed: int | None = None, at: str = ""
) -> ImpossibleObservation:
    seen = [] if observation is None else [model.observations.describe(observation)]
    if observed is not None:
        seen.append(model.structure.require_observed()[0].describe(observed))
    return ImpossibleObservation(
        f"{' with '.join(seen) or 'what was seen'} is impossible after "
        f"{model.actions.describe(action)} from this belief{at}."
    )


@takes_sharded
def predict(model: Model, belief: Any, action: Any) -> jax.Array:
    """The distribution of the next state, before anything is observed: [..., S].

    `belief` is [..., S], and `action` a name, an index or [...] of them.
    """
    return _predict(
        model.stated_tables(), *_broadcast(model, belief, model.actions.indices(action))
    )


@takes_sharded
def update(
    model: Model, belief: Any, action: Any, observation: Any, *, observed: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The posterior, [..., S], and the evidence P(observation | belief, action), [...].

    `belief` is [..., S]; actions and observations are names or indices, whose axes broadcast with
    its leading ones.

    `observed` is the observed state after the move. If given, it counts as part of the observation.
    An impossible observation raises `ImpossibleObservation`. Under a trace it gives evidence 0
    and an all-zero belief.
    """
    indices = [model.actions.indices(action), model.observations.indices(observation)]
    if observed is not None:
        names, labels = model.structure.require_observed()
        indices.append(names.indices(observed))
    belief, action, observation, *seen = _broadcast(model, belief, *indices)
    sighting = Sighting(labels, *seen) if seen else None
    updated, evidence = posterior(model.stated_tables(), belief, action, observation, sighting)
    if not is_traced(evidence):
        for at in map(tuple, np.argwhere(np.asarray(evidence) <= 0)[:1].tolist()):
            place = f" (batch entry {list(at)})" if at else ""
            reached = int(seen[0][at]) if seen else None
            raise impossible(model, int(action[at]), int(observation[at]), reached, place)
    return updated, evidence


@takes_sharded
def observation_probabilities(model: Model, belief: Any, action: Any) -> jax.Array:
    """P(observation | belief, action) for every observation: [..., Z].

    `belief` is [..., S], and `action` a name, an index or [...] of them.
    """
    inputs = _broadcast(model, belief, model.actions.indices(action))
    return _observation_probabilities(model.stated_tables(), *inputs)


@takes_sharded
def successors(model: Model, belief: Any) -> tuple[jax.Array, jax.Array]:
    """Every posterior, [..., A, Z, S], and its probability, [..., A, Z]. Impossible ones are 0.

    `belief` is [..., S].
    """
    return all_successors(model.stated_tables(), *_broadcast(model, belief))


@takes_sharded
def belief_reward(model: Model, belief: Any, action: Any) -> jax.Array:
    """The expected immediate reward, or cost in a cost model: [...].

    `belief` is [..., S], and `action` a name, an index or [...] of them.
    """
    inputs = _broadcast(model, belief, model.actions.indices(action))
    return model.sign * _reward(model.stated_tables(), *inputs)
