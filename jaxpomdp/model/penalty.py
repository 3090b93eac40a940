"""How planners are kept from an action that is not allowed: it costs more than anything gains."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, is_traced


def floor_and_penalty(reward: Array, allowed: Array, discount: Any) -> tuple[Array, Array]:
    """A value that every lawful policy reaches, and a reward after which no policy does.

    Without a discount below 1 there is no such pair, and they hold for one step only.
    """
    xp: Any = jnp if is_traced((reward, allowed, discount)) else np
    least = xp.min(reward, where=allowed, initial=np.inf)
    most = xp.max(reward, where=allowed, initial=-np.inf)
    scale = xp.maximum(most - least, 1e-3 * abs(least))  # the second term shows in float32
    margin = most - least + xp.where(scale > 0, scale, 1)
    share = xp.where(discount < 1, 1 - discount, 1)
    return least / share, least - margin / share


def penalised(reward: Array, allowed: np.ndarray | None, discount: Any) -> Array:
    """[A, S] the reward that planners maximise."""
    if allowed is None:
        return reward
    xp: Any = jnp if is_traced((reward, discount)) else np
    return xp.where(allowed, reward, floor_and_penalty(reward, allowed, discount)[1])
