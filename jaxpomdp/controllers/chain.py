"""The Markov chain that a controller and a model make together, on pairs of a state and a node.

Arrays over pairs are [S, K]: with the nodes last, a sparse move reads and writes whole rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, contract
from jaxpomdp.controllers.world import Stage, World
from jaxpomdp.model.segments import looked_up
from jaxpomdp.policy.controller import Controller, is_random


class Chain(NamedTuple):
    actions: Array  # [K, A]
    successors: Array  # [K, A or 1, Z', K], or integers without the last axis
    first: jax.Array  # [S, K] the chance of starting in each pair
    scale: jax.Array  # [S or 1, K] makes the chances of the allowed actions sum to 1, or is 0

    @classmethod
    def of(cls, world: World, controller: Controller) -> "Chain":
        """From a checked controller."""
        count, choices = controller.num_nodes, world.stages.reward.shape[-2]
        actions, start = _chances(controller.actions, choices), _chances(controller.start, count)
        first = (start if start.ndim == 1 else looked_up(start, world.observed)) * world.start[
            :, None
        ]
        scale = jnp.ones((1, count))
        if world.allowed is not None:
            lawful = contract("as,ka->sk", world.allowed.astype(actions.dtype), actions)
            scale = (lawful > 0) / jnp.where(lawful > 0, lawful, 1)
        return cls(actions, controller.successors, first, scale)

    def reward(self, stage: Stage) -> jax.Array:
        """[S, K] of one step."""
        return self.scale * contract("as,ka->sk", stage.reward, self.actions)

    def pull(self, stage: Stage, values: jax.Array) -> jax.Array:
        """The mean of [S', K] values one step on, from each pair: [S, K]."""
        if not is_random(self.successors):
            linked = looked_up(values.T, self.successors)
            future = contract("atz,kazt->atk", stage.likelihood, linked)
        elif self.successors.shape[1] == 1:
            linked = contract("tn,kzn->tzk", values, self.successors[:, 0])
            future = contract("atz,tzk->atk", stage.likelihood, linked)
        else:
            future = contract("atz,tn,kazn->atk", stage.likelihood, values, self.successors)
        return self.scale * stage.moves.pull(future * self.actions.T[:, None])

    def push(self, stage: Stage, weights: jax.Array) -> jax.Array:
        """Where [S, K] weights are one step on."""
        return jax.vjp(functools.partial(self.pull, stage), jnp.zeros_like(weights))[1](weights)[0]

    def matrix(self, stage: Stage) -> jax.Array:
        """`pull` written out: [S x K, S' x K]."""
        (states, count), choices = self.first.shape, self.actions.shape[1]
        links = _chances(self.successors, count) * self.actions[..., None, None]
        onward = contract("atz,kazn->atkn", stage.likelihood, links)
        moves = stage.moves.written_out((choices, states, states))
        pairs = self.scale[..., None, None] * contract("ast,atkn->sktn", moves, onward)
        return pairs.reshape(self.first.size, -1)


def _chances(field: Array | int, count: int) -> jax.Array:
    return jnp.asarray(field, float) if is_random(field) else jax.nn.one_hot(field, count)
