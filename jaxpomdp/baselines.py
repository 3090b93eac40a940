"""Policies from the fully observed problem, to simulate as baselines. They report no bound."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array
from jaxpomdp.bounds.mdp import value_iteration
from jaxpomdp.model import Model, Names, checks
from jaxpomdp.policy.vectors import AlphaVectors


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MostLikelyState:
    actions: Array  # [S]

    def action(self, belief: Any) -> jax.Array:
        """The action for the likeliest state of [..., S] beliefs: [...]."""
        beliefs = checks.beliefs(belief, Names("state", len(self.actions)))
        return jnp.asarray(self.actions)[beliefs.argmax(axis=-1)]


def qmdp(model: Model) -> AlphaVectors:
    """Acts as if the state will be seen from the next step on, so never just to learn it."""
    vectors = model.sign * value_iteration(model).q_values
    actions = np.arange(model.num_actions, dtype=np.int32)
    return AlphaVectors(vectors, actions, objective=model.objective)


def most_likely_state(model: Model) -> MostLikelyState:
    """Acts as if the likeliest state were the true one."""
    return MostLikelyState(value_iteration(model).policy.astype(np.int32))
