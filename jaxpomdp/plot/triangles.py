"""The value function on a triangle of beliefs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.tri import Triangulation

from jaxpomdp.arrays import batches
from jaxpomdp.errors import InputError
from jaxpomdp.explain.switching import planes
from jaxpomdp.model import Model
from jaxpomdp.plot import style
from jaxpomdp.plot.slices import Move, Slice
from jaxpomdp.plot.words import PLAIN, SMALL, Look, named, width

CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_DIVISIONS = 120  # of each side
_CLEAR = 0.035  # of a side: the room that a contour's label needs
_HATCHES = "", "//", "..", "\\\\", "xx", "||", "--", "oo"


def simplex(
    model: Model,
    policy: Any,
    corners: Any = None,
    *,
    belief: Any = None,
    action: str | int | None = None,
    steps_left: int | None = None,
    observed: str | int | None = None,
    lookahead: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The best action at the mixtures of three beliefs, the contours of its value, and where each
    observation moves a belief. Borders are interpolated from 120 steps along each side.

    Args:
        corners: three states or beliefs: left, right and top. By default live states.

    The other arguments are as for `value`.
    """
    is_list = isinstance(corners, Iterable) and not isinstance(corners, str)
    given = list(corners) if is_list else [corners] * 3 * (corners is None)
    if len(given) != 3:
        raise InputError("corners must list three states or beliefs.")
    face = Slice(model, policy, given, steps_left, observed, lookahead)
    origin = face.origin(belief)
    heading, moves = face.moves(origin, action)
    weights, triangles = _mesh(_DIVISIONS)
    terms = planes(face.ahead, face.corners, face.left, lookahead)
    values = {each: sum(_highest(part, weights) for part in parts) for each, parts in terms}
    table = np.array(list(values.values()))  # [actions, P]

    texts = [f"{move.seen}, then {move.then}" for move in moves]
    ax = style.axes_for(ax, (5.6 + max(map(width, [*texts, f"this belief; {heading}:"])) / 72, 4.2))
    across, up = (weights @ CORNERS).T
    mesh = Triangulation(across, up, triangles)
    entries = _draw_regions(ax, mesh, face, list(values), table)
    best = model.sign * table.max(axis=0)
    if np.ptp(best) > 1e-9 * np.abs(best).max():
        levels = ax.tricontour(mesh, best, 6, colors=style.INK, linewidths=0.6, linestyles="solid")
        levels.set_gid("contours")
        _label_contours(ax, levels, origin, moves)
        entries.append((Line2D([], [], color=style.INK, linewidth=0.6), face.worth))
    ax.fill(*CORNERS.T, fill=False, edgecolor=style.INK, linewidth=1)
    for corner, name, side in zip(CORNERS, face.names, ("left", "right", "center"), strict=True):
        shift = 16 * corner[0] - 8, 7 if side == "center" else -15
        ax.annotate(name, corner, shift, textcoords="offset points", ha=side, **PLAIN)
    entries += _draw_moves(ax, origin, heading, moves, texts) if moves else []
    ax.set(aspect="equal", xlim=(-0.05, 1.05), ylim=(-0.06, 0.92), anchor="W")
    ax.set_axis_off()
    style.legend(ax, entries, loc="upper left", bbox_to_anchor=(0.92, 1), handleheight=1.5)
    return ax


def _mesh(divisions: int) -> tuple[np.ndarray, np.ndarray]:
    """[P, 3] weights of the corners, and [T, 3] the points of each small triangle."""
    right, up = np.indices((divisions + 1,) * 2)
    is_inside = right + up <= divisions
    number = np.where(is_inside, is_inside.cumsum().reshape(right.shape) - 1, -1)
    shared = number[1:, :-1], number[:-1, 1:]
    triangles = np.reshape(
        [np.dstack([number[:-1, :-1], *shared]), np.dstack([number[1:, 1:], *shared[::-1]])],
        (-1, 3),
    )
    weights = np.dstack([divisions - right - up, right, up])[is_inside] / divisions
    return weights, triangles[(triangles >= 0).all(axis=1)]


def _highest(planes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[P] the maximum of [C, 3] planes. Most lie wholly under one that wins on a coarse mesh."""
    for winner in planes[np.unique((_mesh(4)[0] @ planes.T).argmax(axis=1))]:
        planes = np.vstack([winner, planes[(planes > winner).any(axis=1)]])
    parts = batches(len(weights), len(planes))
    return np.concatenate([(weights[part] @ planes.T).max(axis=1) for part in parts])


def _draw_regions(
    ax: Axes, mesh: Triangulation, face: Slice, actions: list[int], table: np.ndarray
) -> list[tuple[Any, str]]:
    # Of equals the earliest wins, as everywhere.
    table = table - face.ahead.tolerance(table.max(axis=0)) * np.arange(len(table))[:, None]
    entries = []
    for place, row in enumerate(np.unique(table.argmax(axis=0))):
        rivals = np.delete(table, row, axis=0)
        lead = table[row] - rivals.max(axis=0) if len(rivals) else np.ones(table.shape[1])
        action, hatch = actions[row], _HATCHES[place % len(_HATCHES)]
        pale, strong = style.tint(action, 0.25), style.tint(action, 0.55)
        region = ax.tricontourf(mesh, lead, [0, 2 * lead.max() + 1], colors=[pale], hatches=[hatch])
        region.set(edgecolor=strong, linewidth=1, gid=f"action-{action}")
        key = Patch(facecolor=pale, edgecolor=strong, hatch=hatch)
        entries.append((key, named(face.model.actions, action)))
    return entries


def _label_contours(ax: Axes, contours: Any, origin: np.ndarray, moves: list[Move]) -> None:
    """Each where it is furthest from the sides, the arrows and the other labels."""
    legs = [*zip(CORNERS, np.roll(CORNERS, 1, axis=0), strict=True)]
    legs += [(origin @ CORNERS, move.weights @ CORNERS) for move in moves]
    taken = np.concatenate([np.linspace(*leg, 40) for leg in legs])
    ground = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
    for level, path in zip(contours.levels, contours.get_paths(), strict=True):
        distances = np.linalg.norm(path.vertices[:, None] - taken, axis=2).min(axis=1)
        if distances.max(initial=0) > _CLEAR:
            place = path.vertices[distances.argmax()]
            text: Look = {"ha": "center", "va": "center", "fontsize": SMALL - 1, "bbox": ground}
            ax.text(place[0], place[1], f"{level + 0:.6g}", **text)
            taken = np.vstack([taken, *(place + _CLEAR * np.array([[-1, 0], [0, 0], [1, 0]]))])


def _draw_moves(
    ax: Axes, origin: np.ndarray, heading: str, moves: list[Move], texts: list[str]
) -> list[tuple[Any, str]]:
    source = origin @ CORNERS
    ink: Look = {"color": style.INK, "linestyle": "", "zorder": 4}
    entries = [(ax.plot(*source, marker="*", markersize=10, **ink)[0], f"this belief; {heading}:")]
    for move, text, marker in zip(moves, texts, style.MARKERS, strict=False):
        place, face = move.weights @ CORNERS, style.INK if move.is_inside else "white"
        if np.hypot(*(place - source)) > 0.05:
            arrow = {"arrowstyle": "->", "color": style.INK, "shrinkA": 3, "shrinkB": 4}
            ax.annotate("", place, source, arrowprops=arrow)
        (point,) = ax.plot(*place, marker=marker, mfc=face, gid="posterior", **ink)
        entries.append((point, text + "\n(projected)" * (not move.is_inside)))
    return entries
