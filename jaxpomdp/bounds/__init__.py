"""Bounds on the optimal value that need no search. All are certified in float64.

For a reward model, `blind` lies below the optimum and `qmdp` >= `fib` >= `tib` lie above it.
For a cost model every inequality turns round.
"""

from jaxpomdp.bounds.standalone import Bound, blind, fib, qmdp, tib

__all__ = ["Bound", "blind", "fib", "qmdp", "tib"]
