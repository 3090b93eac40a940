"""Finite-state controllers: their exact values and occupancy, and their optimisation."""

from jaxpomdp.controllers.failures import NotConverged
from jaxpomdp.controllers.logits import Logits, memoryless
from jaxpomdp.controllers.optimising import Optimised, optimise
from jaxpomdp.controllers.values import occupancy

__all__ = ["Logits", "NotConverged", "Optimised", "memoryless", "occupancy", "optimise"]
