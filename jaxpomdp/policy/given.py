"""The policy in whatever a user passes for one."""

from typing import Any

import jax
import numpy as np

from jaxpomdp.policy.controller import Controller
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.vectors import AlphaVectors


def policy_of(given: Any) -> Any:
    """The policy of a `Solution` or a like result. What can act by itself stays as it is."""
    held = getattr(given, "policy", None)
    acts = callable(given) or hasattr(given, "action")
    is_policy = isinstance(held, AlphaVectors | HorizonPolicy | Controller)
    return held if is_policy and not acts else given


def on_host(policy: Any) -> Any:
    """Vectors that are on a device, fetched once and in float64. Any other policy as it is."""
    has_vectors = isinstance(policy, AlphaVectors | HorizonPolicy)
    if not (has_vectors and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(policy))):
        return policy
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, float if np.asarray(leaf).dtype.kind == "f" else None), policy
    )
