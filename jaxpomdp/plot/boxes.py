"""Boxes of text joined by labelled arrows."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.text import Text

from jaxpomdp.plot import style
from jaxpomdp.plot.layering import TURN, Layout, laid_out
from jaxpomdp.plot.words import PLAIN, SMALL, Look, width

_LINE, _PADDING = 1.3 * SMALL, 5.0  # points
_NOTE = SMALL - 1
_MOST_ZOOM = 1.4
_LARGEST = np.array([11.0, 14.0])  # inches


class Box(NamedTuple):
    title: list[str]
    notes: list[str]
    action: int | None = None  # gives the colour; with none there is no frame


class Arrow(NamedTuple):
    source: int
    target: int
    label: str
    weight: float = 1.0  # the line's width


class _Fitted(Text):
    """Its size is in the layout's points, so it keeps to its box however the axes are resized."""

    def __init__(self, place: Any, text: str, size: float, **options: Any) -> None:
        options |= {"ha": "center", "va": "center", "color": style.INK, "in_layout": False, **PLAIN}
        super().__init__(place[0], place[1], text, fontsize=size, clip_on=False, **options)
        self._planned = size

    def draw(self, renderer: Any) -> None:
        zoom = self.get_transform().get_matrix()[0, 0] / renderer.points_to_pixels(1)
        size = max(1, self._planned * min(zoom, _MOST_ZOOM))
        if size != self.get_fontsize():  # or an interactive figure would redraw for ever
            self.set_fontsize(size)
        super().draw(renderer)


def layout_of(boxes: list[Box], arrows: list[Arrow], sideways: bool = False) -> Layout:
    way = -1 if sideways else 1
    return laid_out(
        [_box_size(box)[::way] for box in boxes],
        [arrow[:2] for arrow in arrows],
        [_label_size(arrow.label)[::way] for arrow in arrows],
    )


def draw(boxes: list[Box], arrows: list[Arrow], heading: str, sideways: bool, ax: Any) -> Axes:
    """From box 0 downwards, or to the right. A new figure gets the size that the text needs; on
    the caller's axes, the text is scaled to fit."""
    way = -1 if sideways else 1
    layout = layout_of(boxes, arrows, sideways)
    centres, sizes = layout.centres[:, ::way], layout.sizes[:, ::way]
    low, high = (centres - sizes / 2).min(axis=0) - 8, (centres + sizes / 2).max(axis=0) + 8
    inches = np.maximum(high - low, (width(heading, SMALL + 1), 0)) / 72
    inches *= min(1, *(_LARGEST / inches))
    is_ours, ax = (
        ax is None,
        style.axes_for(
            ax, tuple(inches + np.array([0.15, 0.15 + 0.2 * len(heading.splitlines())]))
        ),
    )
    scale = min(1.2, *((72 * inches if is_ours else style.extent(ax)) / (high - low)))
    ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
    ax.set_axis_off()
    style.title(ax, heading)
    for number, (box, centre, size) in enumerate(zip(boxes, centres, sizes, strict=False)):
        if box.action is not None:
            colours: Look = {"fc": style.tint(box.action), "ec": style.stroke(box.action)["color"]}
            frame = FancyBboxPatch(
                centre - size / 2, size[0], size[1], "round,pad=0,rounding_size=4", **colours
            )
            ax.add_patch(frame)
        lines = [*box.title, *box.notes]
        for row, line in enumerate(lines):
            points, weight = (SMALL, "bold") if row < len(box.title) else (_NOTE, "normal")
            place = centre + np.array([0, _LINE * (row - (len(lines) - 1) / 2)])
            ax.add_artist(_Fitted(place, line, points, weight=weight, gid=f"box-{number}"))
    for arrow, route, path in zip(arrows, layout.routes, _paths(layout), strict=True):
        name = f"arrow-{arrow.source}-{arrow.target}"
        look: Look = {
            "color": "#555555",
            "linewidth": scale * arrow.weight,
            "mutation_scale": 10 * scale,
        }
        curve = Path(np.asarray(path.vertices)[:, ::way], path.codes)
        ax.add_patch(FancyArrowPatch(path=curve, arrowstyle="-|>", gid=name, **look))
        if arrow.label:
            turns = layout.centres[route[0], 1] == layout.centres[route[-1], 1]
            place = centres[route[1]] + np.array([0, turns * TURN / 2])[::way]
            ground = {"facecolor": "white", "edgecolor": "none", "pad": scale}
            ax.add_artist(_Fitted(place, arrow.label, _NOTE, bbox=ground, gid=name))
    return ax


def _box_size(box: Box) -> tuple[float, float]:
    widths = [width(line, weight="bold") for line in box.title]
    widths += [width(line, _NOTE) for line in box.notes]
    return max(widths) + 2 * _PADDING + 4, len(widths) * _LINE + _PADDING


def _label_size(label: str) -> tuple[float, float]:
    return (width(label, _NOTE) + 4, 1.3 * _NOTE * (label.count("\n") + 1)) if label else (0, 0)


def _paths(layout: Layout) -> list[Path]:
    """Straight through each layer, and curved between them."""
    (across, along), lengths, depths = layout.centres.T, layout.sizes[:, 1] / 2, layout.depths / 2
    ports, paths = _ports(layout), []
    for number, (source, *slots, target) in enumerate(layout.routes):
        leaves, arrives = np.sign(along[[slots[0], target]] - along[[source, slots[-1]]])
        start, end = ports[number, 0], ports[number, -1]
        # Each straight stretch is a place across, and where it begins and ends along.
        stretches = [(start, *along[source] + leaves * np.array([lengths[source], depths[source]]))]
        for slot in slots:
            first, last = along[slot] - leaves * depths[slot], along[slot] + leaves * depths[slot]
            if leaves == arrives:
                stretches.append((across[slot], first, last))
            else:  # it turns round just short of its label
                side, last = np.copysign(5, end - start), along[slot] - lengths[slot] + TURN - 6
                stretches += [
                    (across[slot] - side, first, last),
                    (across[slot] + side, last, first),
                ]
        head = np.array([depths[target] + 5, lengths[target] + 0.5])
        paths.append(_joined([*stretches, (end, *along[target] - arrives * head)]))
    return paths


def _joined(stretches: list[tuple]) -> Path:
    points, codes = [stretches[0][:2]], [Path.MOVETO]
    for across, begin, end in stretches:
        last_across, last = points[-1]
        if len(points) > 1:
            middle = (last + begin) / 2 if last != begin else last + 6 * (across != last_across)
            points += [(last_across, middle), (across, middle), (across, begin)]
            codes += [Path.CURVE4] * 3
        points.append((across, end))
        codes.append(Path.LINETO)
    return Path(points, codes)


def _ports(layout: Layout) -> dict[tuple[int, int], float]:
    """Where each arrow leaves (0) and meets (-1) a box, across: spread out, and in order."""
    sides: dict[tuple[int, bool], list[tuple[float, int, int]]] = {}
    for number, route in enumerate(layout.routes):
        for end, neighbour in (0, route[1]), (-1, route[-2]):
            across, along = layout.centres[neighbour]
            side = route[end], along > layout.centres[route[end], 1]
            sides.setdefault(side, []).append((across, number, end))
    ports = {}
    for (box, _), ends in sides.items():
        pitch = min(12, layout.sizes[box, 0] / (len(ends) + 0.5))
        for place, (_, number, end) in enumerate(sorted(ends)):
            ports[number, end] = layout.centres[box, 0] + pitch * (place - (len(ends) - 1) / 2)
    return ports
