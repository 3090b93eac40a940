"""The spread of returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxpomdp.errors import InputError
from jaxpomdp.model import Model, require_model
from jaxpomdp.plot import style
from jaxpomdp.plot.episodes import policy_in
from jaxpomdp.plot.words import Look, shown
from jaxpomdp.simulation import Simulation, simulate

_BINS = 41


def returns(
    model: Model,
    run: Any,
    *,
    episodes: int = 1000,
    steps: int | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of the episodes' discounted returns, or costs, with their mean.

    The legend gives the mean's standard error, and the range that holds the middle 90%.

    Args:
        run: a `Simulation`; a policy or a `Solution`, which is simulated with the other arguments;
            or {name: any of these}, to compare them.
    """
    require_model(model)
    results = {
        name: each
        if isinstance(each, Simulation)
        else simulate(seed, model, policy_in(each), episodes=episodes, steps=steps)
        for name, each in (run if isinstance(run, Mapping) else {"": run}).items()
    }
    if not results:
        raise InputError("there is no run to draw.")
    pooled = np.concatenate([result.returns for result in results.values()])
    low, high = pooled.min(), pooled.max()
    spare = 0.05 * (abs(high) or 1) * (high - low <= 1e-9 * abs(high))  # if all are the same
    edges = np.linspace(low - spare, high + spare, _BINS + 1)
    ax, entries = style.axes_for(ax), []
    for place, (name, result) in enumerate(results.items()):
        shares = np.histogram(result.returns, edges)[0] / len(result.returns)
        stroke, marker = style.stroke(place), style.MARKERS[place % len(style.MARKERS)]
        ax.stairs(shares, edges, fill=True, color=stroke["color"], alpha=0.15)
        ax.stairs(shares, edges, linewidth=1.5, gid="shares", **stroke)
        ends: Look = {"marker": marker, "markevery": [1], "clip_on": False}
        mean = ax.axvline(result.mean, linewidth=1.2, gid="mean", **ends, **stroke)
        entries.append((mean, f"{shown(name)}: " * (name != "") + _summary(result)))
    worth = "cost" if model.objective == "cost" else "return"
    is_discounted = model.discount is not None and model.discount < 1
    ax.set(xlabel="discounted " * bool(is_discounted) + worth, ylabel="share of the episodes")
    style.legend_below(ax, entries)
    return ax


def _summary(result: Simulation) -> str:
    if len(result.returns) == 1:
        return f"{result.mean:.4g}, in one episode"
    low, high = np.quantile(result.returns, [0.05, 0.95], method="inverted_cdf")
    error = result.stderr if result.stderr > 1e-12 * abs(result.mean) else 0
    return f"mean {result.mean:.4g} ± {error:.2g}; 90% from {low:.4g} to {high:.4g}"
