"""Differentiable planning and model fitting. jit, vmap and grad go through; nothing is a bound."""

from jaxpomdp.learning.fitting import Fit, fit
from jaxpomdp.learning.parameters import unconstrain
from jaxpomdp.learning.plans import Plan, StateValues
from jaxpomdp.learning.point_based import pbvi
from jaxpomdp.learning.stacking import stack
from jaxpomdp.learning.state_based import qmdp, value_iteration
from jaxpomdp.learning.sweeping import sweep

__all__ = [
    "Fit",
    "Plan",
    "StateValues",
    "fit",
    "pbvi",
    "qmdp",
    "stack",
    "sweep",
    "unconstrain",
    "value_iteration",
]
