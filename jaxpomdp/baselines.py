"""Policies from the fully observed problem, to simulate as baselines. They report no bound."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, contract, is_traced
from jaxpomdp.bounds.mdp import value_iteration
from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, Names, checks
from jaxpomdp.model.blocks import Layout
from jaxpomdp.model.limits import check_entries
from jaxpomdp.policy.steps import Steps
from jaxpomdp.policy.vectors import AlphaVectors

__all__ = ["most_likely_state", "qmdp"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MostLikelyState:
    """Takes `actions[s]`, of [S] indices, where s is the likeliest state. It promises nothing."""

    actions: Array  # [S]

    def action(self, belief: Any) -> Array:
        """The action for the likeliest state of [..., S] beliefs: [...]."""
        beliefs = checks.beliefs(belief, Names("state", len(self.actions)))
        return (jnp.asarray(self.actions) if is_traced(beliefs) else self.actions)[
            beliefs.argmax(axis=-1)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class ByStep:
    """Either baseline, for a model with a horizon."""

    q_values: np.ndarray = dataclasses.field(repr=False)  # [H, A, S] from one step left on
    is_certain: bool  # of the likeliest state

    @classmethod
    def of(cls, model: Model, is_certain: bool) -> "ByStep":
        """From the fully observed Q-values of each step, [H, A, S]."""
        steps = Steps(model, Layout.whole(model.num_states))
        check_entries("baseline", steps.horizon * model.reward.size)
        # Centred, so that float32 can tell the actions apart, and finite, to be multiplied by 0.
        centred = [np.maximum(q - q.max(axis=0), -1e30) for q in steps.state_q_values()]
        return cls(np.stack(centred), is_certain)

    def action(self, belief: Any, steps_left: Any) -> Array:
        """The action at [..., S] beliefs: [...]."""
        beliefs = checks.beliefs(belief, Names("state", self.q_values.shape[-1]))
        if not is_traced(steps_left):
            steps_left = require_count("steps_left", steps_left, 1, len(self.q_values))
        on_host = not is_traced((beliefs, steps_left))
        table = jnp.asarray(self.q_values) if is_traced(steps_left) else self.q_values
        q_values: Any = table[steps_left - 1] if on_host else jnp.asarray(table[steps_left - 1])
        if self.is_certain:
            return q_values[:, beliefs.argmax(axis=-1)].argmax(axis=0)
        scores = beliefs @ q_values.T if on_host else contract("...s,as->...a", beliefs, q_values)
        return scores.argmax(axis=-1)


def qmdp(model: Model) -> AlphaVectors | ByStep:
    """Acts as if the state will be seen from the next step on, so never just to learn it.

    The policy's `action` takes [..., S] beliefs to [...] indices. It comes with no bound.
    """
    if model.horizon is not None:
        return ByStep.of(model, is_certain=False)
    vectors = model.sign * value_iteration(model).q_values
    actions = np.arange(model.num_actions, dtype=np.int32)
    return AlphaVectors(vectors, actions, objective=model.objective)


def most_likely_state(model: Model) -> MostLikelyState | ByStep:
    """Acts as if the likeliest state were the true one.

    The policy's `action` takes [..., S] beliefs to [...] indices. It comes with no bound.
    """
    if model.horizon is not None:
        return ByStep.of(model, is_certain=True)
    return MostLikelyState(value_iteration(model).policy.astype(np.int32))
