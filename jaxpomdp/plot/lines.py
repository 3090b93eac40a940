"""The value function along a line of beliefs."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, TransformedBbox

from jaxpomdp.explain.switching import Profile, profile
from jaxpomdp.model import Model
from jaxpomdp.plot import style
from jaxpomdp.plot.slices import Move, Slice
from jaxpomdp.plot.words import PLAIN, SMALL, Look, named, shown, width

_ROW = 23  # points for one observation's arrow and its text
_RIVALS = 3  # actions that are drawn although they are never the best


def value(
    model: Model,
    policy: Any,
    first: Any = None,
    second: Any = None,
    *,
    belief: Any = None,
    action: str | int | None = None,
    steps_left: int | None = None,
    observed: str | int | None = None,
    lookahead: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each action's value between two beliefs, where each is the best, the thresholds between
    them, and where each observation moves a belief. The curves are exact, not sampled.

    Args:
        policy: a `Solution`, or any policy with vectors.
        first, second: states or beliefs. By default the two live states; of more, two that are
            likely at the start and call for different actions.
        belief: where the arrows begin; by default the start if it lies between the ends, or the
            middle. A hollow end marks a posterior that has left the line, and is projected on it.
        action: the one whose observations are shown. By default the policy's, or if that tells
            nothing, the one that tells most.

    The other arguments are as for `jaxpomdp.explain.thresholds`.
    """
    line = Slice(model, policy, [first, second], steps_left, observed, lookahead)
    curves, origin = profile(line.ahead, line.corners, line.left, lookahead), line.origin(belief)
    heading, moves = line.moves(origin, action)
    rows = len(moves) + 0.8 if moves else 0
    ax = style.axes_for(ax, (style.SIZE[0], 3.9 + rows * _ROW / 72))
    strip = min(0.55, rows * _ROW / (0.92 * style.extent(ax)[1]))  # its share of the height
    winners = [curves.first, *(model.actions.index(change.after) for change in curves.thresholds)]
    top = _draw_regions(ax, model, [change.share for change in curves.thresholds], winners, strip)
    entries = _draw_curves(ax, model, curves, winners, strip, top)
    if moves:
        _draw_moves(ax, origin[1], heading, moves, strip)
    if not all(move.is_inside for move in moves):
        hollow = Line2D([], [], color=style.INK, marker="o", mfc="white", ls="")
        entries.append((hollow, "projected on the line"))
    names = line.names
    ticks = [f"0\n{names[0]}", "0.25", "0.5", "0.75", f"1\n{names[1]}"]
    ax.set_xticks(np.linspace(0, 1, 5), ticks, **PLAIN)
    ends = ax.get_xticklabels()
    ends[0].set_horizontalalignment("left")  # or long names would narrow the axes
    ends[-1].set_horizontalalignment("right")
    ax.set_xlabel(f"P({names[1]})" if line.is_of_states else "share of the way", **PLAIN)
    ax.set_ylabel(line.worth, y=(top + strip) / 2)
    ax.set_xlim(0, 1)
    style.legend_below(ax, entries, 42)
    return ax


def _draw_curves(
    ax: Axes, model: Model, curves: Profile, winners: list[int], strip: float, top: float
) -> list[tuple[Any, str]]:
    """Between two heights of the axes. Gives the legend's entries."""
    best = np.max(list(curves.values.values()), axis=0)
    # The view is for the best values, with room to see the others fall away from them.
    span = max(np.ptp(best), 0.02 * np.abs(best).max()) or 1.0
    worst = max(min(map(np.min, curves.values.values())), best.min() - 0.35 * span)
    low, high = np.sort(model.sign * np.array([worst, best.max()]))
    low, high = low - 0.06 * span, high + 0.06 * span
    ax.set_ylim(*low + (high - low) * (np.array([0, 1]) - strip) / (top - strip))
    window = TransformedBbox(Bbox([[0, strip], [1, top]]), ax.transAxes)
    ticks = np.asarray(MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(low, high))
    ax.set_yticks(ticks[(ticks >= low) & (ticks <= high)])
    near = [action for action, values in curves.values.items() if values.max() >= worst]
    near.sort(key=lambda action: (best - curves.values[action]).min())
    entries = []
    for action in sorted({*winners, *[each for each in near if each not in winners][:_RIVALS]}):
        values, look = model.sign * curves.values[action], style.stroke(action)
        (curve,) = ax.plot(curves.knots, values, linewidth=1.3, gid=f"action-{action}", **look)
        curve.set_clip_box(window)
        entries.append((curve, named(model.actions, action)))
    borders = itertools.pairwise([0, *(change.share for change in curves.thresholds), 1])
    for action, (left, right) in zip(winners, borders, strict=True):
        knots = np.unique(np.clip(curves.knots, left, right))
        values, colour = (
            model.sign * np.interp(knots, curves.knots, best),
            style.stroke(action)["color"],
        )
        ax.plot(knots, values, color=colour, linewidth=3.2, solid_capstyle="butt", gid="best")
    return entries


def _draw_regions(
    ax: Axes, model: Model, shares: list[float], winners: list[int], strip: float
) -> float:
    """Gives the height of the axes up to which their names leave room."""
    (across, down), frame, tallest = style.extent(ax), ax.get_xaxis_transform(), float(SMALL)
    text = {"transform": frame, "fontsize": SMALL, "ha": "center", **PLAIN}
    for action, (left, right) in zip(winners, itertools.pairwise([0, *shares, 1]), strict=True):
        ax.axvspan(left, right, strip, 1, color=style.tint(action), linewidth=0, zorder=0)
        name, room = named(model.actions, action), (right - left) * across
        if room > SMALL:
            turn = 0 if room > width(name) + 4 else 90
            name = shown(name, 12) if turn else name
            tallest = max(tallest, width(name)) if turn else tallest
            ax.text((left + right) / 2, 0.98, name, va="top", rotation=turn, **text)
    free = -np.inf
    for share in shares:
        ax.axvline(share, strip, 1, color=style.FAINT, linewidth=0.8, gid="threshold")
        half = width(number := f"{share:.3g}") / 2 + 2
        if share * across - half > free:
            ax.text(share, 1.01, number, va="bottom", **text)
            free = share * across + half
    return max(0.97 - tallest / down, (1 + strip) / 2)


def _draw_moves(ax: Axes, origin: float, heading: str, moves: list[Move], strip: float) -> None:
    across, frame = style.extent(ax)[0], ax.get_xaxis_transform()
    row = strip / (len(moves) + 0.8)
    ax.plot([0, 1], [strip] * 2, transform=frame, color=style.FAINT, linewidth=0.8, zorder=2.3)
    ink: Look = {"transform": frame, "color": style.INK, "zorder": 3, "clip_on": False}

    def write(words: str, middle: float, height: float, **options: Any) -> None:
        half = min(0.5, (width(words) / 2 + 10) / across)
        middle = float(np.clip(middle, half, 1 - half))
        ax.text(middle, height, words, ha="center", fontsize=SMALL, **ink, **PLAIN, **options)

    write(f"from {origin:.3g}, {heading}:", origin, strip - 0.2 * row, va="top", style="italic")
    for place, move in enumerate(moves):
        height, share = strip - (place + 1.55) * row, move.weights[1]
        arrow = {"arrowstyle": "->", "color": style.INK, "shrinkA": 0, "shrinkB": 3}
        if abs(share - origin) * across > 8:
            ax.annotate("", (share, height), (origin, height), frame, frame, arrow)
        ax.plot(origin, height, marker="|", **ink)
        face = style.INK if move.is_inside else "white"
        ax.plot(share, height, marker="o", markersize=5, mfc=face, gid="posterior", **ink)
        write(
            f"{move.seen}: {share:.3g}, then {move.then}",
            (origin + share) / 2,
            height + 0.17 * row,
            va="bottom",
        )
