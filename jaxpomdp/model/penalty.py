"""How planners are kept from an action that is not allowed: it costs more than anything gains."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, is_traced


def penalised(reward: Array, allowed: np.ndarray | None, discount: Any) -> Array:
    """[A, S] the reward that planners maximise.

    The penalty followed by the best reward for ever is worth less than the worst reward for ever.
    Without a discount below 1 no number is that low, and it is only lower than any one reward.
    """
    if allowed is None:
        return reward
    xp: Any = jnp if is_traced((reward, discount)) else np
    least = xp.min(reward, where=allowed, initial=np.inf)
    spread = xp.max(reward, where=allowed, initial=-np.inf) - least
    scale = xp.maximum(spread, 1e-3 * abs(least))  # large enough to show in float32
    margin = spread + xp.where(scale > 0, scale, 1)
    return xp.where(allowed, reward, least - margin / xp.where(discount < 1, 1 - discount, 1))
