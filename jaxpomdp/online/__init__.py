"""Online planning: models given by a simulator, particle beliefs, and POMCP."""

from typing import Any

from jaxpomdp.errors import require_extra
from jaxpomdp.online.agents import ParticleAgent
from jaxpomdp.online.generating import Generative, generative
from jaxpomdp.online.particles import Particles
from jaxpomdp.online.planner import POMCP
from jaxpomdp.online.searcher import Decision

__all__ = ["POMCP", "Decision", "Generative", "ParticleAgent", "Particles", "generative", "gym_env"]


def gym_env(model: Any) -> Any:
    """A Gymnasium environment for a tabular or generative model."""
    require_extra("gym", "gym_env")
    from jaxpomdp.online.environments import environment

    return environment(model)
