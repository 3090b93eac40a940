"""What the pictures share: axes, legends, and series that differ by more than colour."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm, to_rgb
from matplotlib.transforms import ScaledTranslation

from jaxpomdp.errors import InputError, require_type
from jaxpomdp.plot.words import PLAIN, SMALL, Look, width

# Okabe and Ito's colours, without the yellow. Lengths differ, so combinations seldom repeat.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_DASHES = "-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2))
MARKERS = "osD^vPX*"
INK, FAINT = "#222222", "#777777"
SIZE = 7.0, 4.0  # inches
_SHADES = LinearSegmentedColormap.from_list("belief", ["#ffffff", "#7fc0e6", "#00517f"])


def stroke(index: int) -> dict[str, Any]:
    """The colour and dashes of a series."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def tint(index: int, strength: float = 0.18) -> tuple[float, float, float]:
    """A series' colour, pale enough to write on."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(stroke(index)["color"]))
    return red, green, blue


def shading() -> dict[str, Any]:
    """For an image of probabilities. The square root keeps a thinly spread belief visible."""
    return {"cmap": _SHADES, "norm": PowerNorm(0.5, 0, 1), "interpolation": "nearest"}


def colour_bar(image: Any, axes: Any, label: str, **options: Any) -> None:
    bar = image.figure.colorbar(image, ax=axes, ticks=[0, 0.05, 0.25, 0.5, 1], **options)
    bar.ax.tick_params(labelsize=SMALL)
    bar.set_label(label, size=SMALL, **PLAIN)


def _figure(size: tuple[float, float]) -> Any:
    from matplotlib import pyplot  # which a caller who brings axes may do without

    return pyplot.figure(figsize=size, layout="constrained")


def axes_for(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    if ax is None:
        ax = _figure(size).add_subplot()
    require_type("ax", ax, Axes, "one Matplotlib Axes")
    return tidy(ax)


def tidy(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels_for(ax: Any, count: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    """[count] axes: the first of those given, or new ones of about this size each."""
    if ax is None:
        rows = math.ceil(count / columns)
        columns = math.ceil(count / rows)
        figure = _figure((max(columns * size[0], 5), rows * size[1] + 0.6))
        ax = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    given = np.ravel(ax)
    if len(given) < count:
        raise InputError(f"there are {count} panels to draw, and ax holds {len(given)}.")
    return np.array([axes_for(each) for each in given[:count]])


def extent(ax: Axes) -> np.ndarray:
    """The width and height, in points."""
    return np.asarray(ax.bbox.size) * 72 / ax.figure.dpi


def title(ax: Axes, text: str, **options: Any) -> None:
    look: Look = {"fontsize": SMALL + 1, **PLAIN, **options}
    ax.set_title(text, **look)


def legend(owner: Any, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Of axes or a figure. Texts are set afterwards, or one that began with "_" would be lost."""
    options = {
        "frameon": False,
        "fontsize": SMALL,
        "handlelength": 2.6,
        "columnspacing": 1.4,
    } | options
    made = owner.legend([handle for handle, _ in entries], ["-"] * len(entries), **options)
    for text, (_, words) in zip(made.get_texts(), entries, strict=True):
        text.set(text=words, **PLAIN)


def legend_below(ax: Axes, entries: Sequence[tuple[Any, str]], drop: float = 32) -> None:
    """In as many columns as fit, `drop` points under the axes."""
    shift = ScaledTranslation(0, -drop / 72, ax.figure.dpi_scale_trans)
    place = {"bbox_to_anchor": (0.5, 0), "bbox_transform": ax.transAxes + shift}
    columns = _columns(entries, 1.1 * extent(ax)[0])
    legend(ax, entries, loc="upper center", ncols=columns, **place)


def legend_of_panels(panels: np.ndarray, entries: Sequence[tuple[Any, str]], is_ours: bool) -> None:
    """Under a figure that was made for them; on the caller's, under the first."""
    if is_ours:
        figure = panels[0].figure
        columns = _columns(entries, 72 * figure.get_figwidth() - 20)
        legend(figure, entries, loc="outside lower center", ncols=columns)
    else:
        legend_below(panels[0], entries, 32 if panels[0].get_xlabel() else 0)


def _columns(entries: Sequence[tuple[Any, str]], room: float) -> int:
    """The most that fit in so many points."""
    widths = [width(words) + 4.8 * SMALL for _, words in entries]
    counts = range(len(entries), 0, -1)
    return next((n for n in counts if sum(map(max, np.array_split(widths, n))) <= room), 1)
