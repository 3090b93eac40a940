"""The default solver for a finite horizon: the same kernels, with a layer for each step."""

from jaxpomdp.solvers.finite.run import FiniteRun

__all__ = ["FiniteRun"]
