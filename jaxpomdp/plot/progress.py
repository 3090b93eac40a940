"""Both bounds, or their gap, against time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxpomdp.display.text import AtLeast, AtMost
from jaxpomdp.errors import InputError
from jaxpomdp.experiments import Benchmark
from jaxpomdp.plot import style, traces
from jaxpomdp.plot.traces import Panels, Trace
from jaxpomdp.plot.words import SMALL, Look, shown, worth

_LONG_RUN = 30  # times its first row's seconds
_GAPS_IN_VIEW = 3
_MOST_PANELS = 100


def bounds(
    solution: Any,
    *,
    gap: bool = False,
    log_time: bool | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The certified lower and upper bounds against time, as steps that end in ▲ and ▼.

    Args:
        solution: a `Solution`, a benchmark's `Run`, [N, 3] rows of seconds, lower and upper, or
            the path of what `solve --json` printed; or {name: any of these}.
        gap: draw upper - lower instead, on a log scale.
        log_time: by default, if the run is far longer than the wait for its first bounds.
        label: the run's name in the legend. Runs that are drawn on the same axes join it.
    """
    given = traces.opened(solution)
    if isinstance(given, Benchmark):
        raise InputError("this is a whole benchmark; draw it with jaxpomdp.plot.benchmark.")
    runs = given if isinstance(given, Mapping) and "trace" not in given else {label or "": given}
    drawn = [traces.trace_of(*run) for run in runs.items()]
    if not drawn:
        raise InputError("there is no run to draw.")
    ax = style.axes_for(ax)
    # An earlier call's runs keep their strokes.
    names = [line.get_label()[1:] for line in ax.lines if line.get_gid()]  # type: ignore[index]
    names = list(dict.fromkeys([*names, *(trace.name for trace in drawn)]))
    _draw(ax, drawn, names, gap, log_time)
    if any(names):
        style.legend_below(ax, _entries(names, gap))
    elif not gap:
        style.legend(ax, _entries([], gap))
    if len(names) == 1:
        seconds, lower, upper = drawn[0].rows[-1]
        summary = f"{AtLeast(lower)!s} to {AtMost(upper)!s} after {seconds:.3g} s"
        style.title(ax, summary, gid="summary")
    elif ax.title.get_gid() == "summary":
        ax.set_title("")
    return ax


def benchmark(result: Any, *, gap: bool = False, ax: Any = None) -> np.ndarray:
    """`bounds` for a `Benchmark` or its CSV: [M] panels, one for each model, with a stroke for each
    method and a line for each seed. Failed runs are left out. `ax` holds M axes or more."""
    return _draw_panels(traces.of_benchmark(result), gap, None, ax)


def race(records: Any, *, gap: bool = True, ax: Any = None) -> np.ndarray:
    """Solvers' gaps, or bounds, against log time: [M] panels, one for each model.

    Args:
        records: [{"model": name, "traces": {solver: rows of seconds, lower and upper}}], or the
            path of that as JSON.
    """
    return _draw_panels(traces.of_race(records), gap, True, ax)


def _draw_panels(models: Panels, gap: bool, log_time: bool | None, ax: Any) -> np.ndarray:
    if len(models) > _MOST_PANELS:
        raise InputError(f"{len(models)} models are too many for one figure; draw {_MOST_PANELS}.")
    columns = 3 if len(models) <= 9 else 4 if len(models) <= 12 else 5
    size = (6.0, 3.2) if len(models) == 1 else (3.0, 2.4) if columns == 3 else (2.2, 1.8)
    panels = style.panels_for(ax, len(models), columns, size)
    names = list(dict.fromkeys(trace.name for runs in models.values() for trace in runs))
    for panel, (model, runs) in zip(panels, models.items(), strict=True):
        _draw(panel, runs, names, gap, log_time)
        style.title(panel, shown(model))
        panel.tick_params(which="both", labelsize=SMALL - 1)
        for axis in panel.xaxis, panel.yaxis:
            axis.label.set_size(SMALL)
    style.legend_of_panels(panels, _entries(names, gap), ax is None)
    return panels


def _entries(names: list[str], gap: bool) -> list[tuple[Any, str]]:
    entries = [(Line2D([], [], **style.stroke(at)), shown(name)) for at, name in enumerate(names)]
    ends = [] if gap else [("v", "upper bound"), ("^", "lower bound")]
    colour = style.INK if names else style.COLOURS[0]
    return entries + [(Line2D([], [], color=colour, marker=m, ls=""), text) for m, text in ends]


def _draw(ax: Axes, runs: list[Trace], names: list[str], gap: bool, log_time: bool | None) -> None:
    for name, rows, _ in runs:
        (seconds, lower, upper), stroke = rows.T, style.stroke(names.index(name))
        sides = (
            [("gap", upper - lower, "o")] if gap else [("lower", lower, "^"), ("upper", upper, "v")]
        )
        for side, values, marker in sides:
            ends: Look = {"marker": marker, "markevery": [-1], "markersize": 5}
            ax.step(seconds, values, where="post", gid=side, label=f"_{name}", **stroke, **ends)
        if not gap and len(runs) == len(names):
            ax.fill_between(seconds, lower, upper, step="post", fc=stroke["color"], alpha=0.1)
    lines = [np.asarray(line.get_xydata()) for line in ax.lines if line.get_gid()]
    times, values = np.concatenate(lines).T
    if (times > 0).any() and (
        times.max() > _LONG_RUN * times[times > 0].min() if log_time is None else log_time
    ):
        ax.set_xscale("log")
        _plain_ticks(ax.xaxis, times)
    if not gap:
        _focus(ax, values, np.array([line[-1, 1] for line in lines]))
    elif (values > 0).any():
        ax.set_yscale("log")
        is_near = values <= _reach(np.array([run.rows[-1, 1:] for run in runs]))
        ax.set_autoscaley_on(True)
        if len(lines) == len(runs) and not is_near.all() and len(set(values[is_near]) - {0}) > 2:
            values = values[is_near & (values > 0)]
            spare = (values.max() / values.min()) ** 0.05
            ax.set_ylim(values.min() / spare, values.max() * spare)
        ax.autoscale_view()
        _plain_ticks(ax.yaxis, values)
    ax.set(xlabel="seconds", ylabel="gap" if gap else f"{worth(runs[0].objective)} at the start")


def _plain_ticks(axis: Any, values: np.ndarray) -> None:
    """Few and plain numbers on a log axis, however little of it is in view."""
    decades = np.ptp(np.log10(values[values > 0]))
    if decades < 0.7:
        axis.set_major_locator(ticker.MaxNLocator(4))
    else:
        subs = (1, 2, 5) if decades < 1.4 else (1, 3) if decades < 2.2 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def _reach(finals: np.ndarray) -> float:
    """How far from the last bounds the view goes. First ones can be so loose as to flatten all."""
    return float(max(_GAPS_IN_VIEW * np.ptp(finals), np.abs(finals).max()))


def _focus(ax: Axes, values: np.ndarray, finals: np.ndarray) -> None:
    reach = _reach(finals)
    clipped = np.clip(values, finals.min() - reach, finals.max() + reach)
    near = values[values == clipped]
    low, high = (
        extreme(near if np.ptp(near) > 0.05 * reach else clipped) for extreme in (min, max)
    )
    if high - low > 1e-9 * abs(high):
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
