"""`solve`: checks its settings and starts a run."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from jaxpomdp.errors import InputError, require_amount, require_count
from jaxpomdp.model import Model, Names, checks, require_model
from jaxpomdp.solvers.methods import METHODS
from jaxpomdp.solvers.run import Run
from jaxpomdp.solvers.search import Expand, Search
from jaxpomdp.solvers.solution import Solution
from jaxpomdp.solvers.stopping import Stopping

DEFAULT_MEMORY = 4e9


def solve(
    model: Model,
    *,
    time_limit: float | None = None,
    gap: float | None = None,
    relative_gap: float = 0.0,
    max_rounds: int | None = None,
    memory: float = DEFAULT_MEMORY,
    seed: int = 0,
    method: str = "auto",
    beliefs: Any = None,
    expand: Expand | None = None,
    callback: Callable[[Solution], object] | None = None,
) -> Solution:
    """A policy with certified bounds on the optimal value at the start belief.

    Stops at the first limit that it meets, at Ctrl-C, or when it no longer improves.

    Args:
        time_limit: seconds, compilation included. With neither this nor `max_rounds`, it is 60.
        gap, relative_gap: stop when upper - lower is this small, or this share of the optimum.
            `gap` is 0.001 by default, times the range of the rewards if that is below 1.
        max_rounds: with the same seed, on the same device, gives the same result every time.
        memory: bytes for the search, the policy and the upper bound, beyond the model itself.
        method: "auto", or the textbook "pbvi" or "perseus".
        beliefs: the most beliefs to hold; or [N, S] beliefs to use in place of collecting any.
        expand: called each round with a `Search`; returns [..., S] beliefs to back up.
        callback: called with the solution so far whenever a bound moves. A true result stops it.
    """
    require_model(model)
    for name, function in ("expand", expand), ("callback", callback):
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not {type(function).__name__}.")
    if gap is None:
        gap = 1e-3 * min(1, np.ptp(model.exact.reward) or 1)
    stopping = Stopping(time_limit, gap, relative_gap, max_rounds)
    model.require_discounted()
    methods = Names.of("method", len(METHODS), METHODS)
    chosen = METHODS[str(methods[methods.index(method)])]
    most = None
    if isinstance(beliefs, numbers.Number):
        most = require_count("beliefs", beliefs)
    elif beliefs is not None:
        if expand is not None:
            raise InputError("give either an array of beliefs or expand, not both.")
        given = np.asarray(checks.beliefs(beliefs, model.states)).reshape(-1, model.num_states)
        expand, most = _always(given), len(given) + 1
    chosen = chosen._replace(expand=expand or chosen.expand)
    settings = require_amount("memory", memory), require_count("seed", seed, 0), most
    # Idle BLAS threads spin, and would take the cores from XLA's.
    with stopping.catching_interrupt(), threadpoolctl.threadpool_limits(1, "blas"):
        return Run(model, chosen, stopping, callback, *settings).to_end()


def _always(beliefs: np.ndarray) -> Callable[[Search], np.ndarray]:
    return lambda _: beliefs
