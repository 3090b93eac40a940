"""A tabular model as a simulator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, Sampler


class Parts(NamedTuple):
    """With observed states, an observation is observed state x Z + the model's own observation."""

    sampler: Sampler
    chances: jax.Array  # [A, S', Z]
    reward: jax.Array  # [A, S]
    final_reward: jax.Array  # [S]
    terminal: jax.Array  # [S] bool
    observed: jax.Array  # [S]
    allowed: jax.Array | None  # [S, A]

    @classmethod
    def of(cls, model: Model) -> "Parts":
        exact, none = model.exact, np.zeros(model.num_states, np.int32)
        observed = none if model.observed is None else model.observed
        codes = (int(observed.max()) + 1) * model.num_observations
        require_count("observed states x observations", codes, most=2**31 - 1)
        tables = (
            *(np.asarray(t, np.float32) for t in (model.observation, exact.reward)),
            np.asarray(model.final_reward, np.float32),
            none > 0 if model.terminal is None else model.terminal,
            observed,
            None if model.allowed is None else np.ascontiguousarray(model.allowed.T),
        )
        return cls(model.sampler(), *jax.device_put(tables))

    def reset(self, key: jax.Array) -> jax.Array:
        return self.sampler.start(jax.random.uniform(key))

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        uniforms = jax.random.uniform(key, (2,))
        reached = self.sampler.moves.draw(uniforms[0], action, state).astype(jnp.int32)
        observation = self.observe(uniforms[1], reached, action)
        return reached, observation, self.reward[action, state], self.terminal[reached]

    def observe(self, uniform: jax.Array, reached: jax.Array, action: jax.Array) -> jax.Array:
        own = self.sampler.observations.draw(uniform, action, reached)
        return (self.observed[reached] * self.chances.shape[2] + own).astype(jnp.int32)

    def legal(self, state: jax.Array) -> jax.Array:
        return jnp.asarray(self.allowed)[state]

    def likelihood(self, state: jax.Array, action: jax.Array, observation: jax.Array) -> jax.Array:
        seen, own = divmod(observation, self.chances.shape[2])
        return jnp.where(self.observed[state] == seen, self.chances[action, state, own], 0)

    def final(self, state: jax.Array) -> jax.Array:
        return self.final_reward[state]
