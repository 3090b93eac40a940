"""For tests of plots: reading back what was drawn."""

import itertools

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text


def blank(count=1, size=(8, 6)):
    """Axes that pyplot does not keep."""
    return Figure(size).subplots(1, count)


def lines(ax, gid):
    return [np.asarray(line.get_xydata()) for line in ax.lines if line.get_gid() == gid]


def legend(owner):
    (made,) = getattr(owner, "legends", None) or [owner.get_legend()]
    return [text.get_text() for text in made.get_texts()]


def words(ax):
    """Every text of the figure, once it has been rendered."""
    FigureCanvasAgg(ax.figure).draw()
    return [text.get_text() for text in ax.figure.findobj(Text)]


def overlaps(ax):
    """The pairs of texts within the axes that cover each other."""
    words(ax)
    texts = [(t.get_text(), t.get_window_extent().padded(-1)) for t in ax.texts if t.get_text()]
    return [
        (a, b) for (a, one), (b, other) in itertools.combinations(texts, 2) if one.overlaps(other)
    ]


def network(ax):
    """{box: its lines of text} and {(source, target): label}."""
    boxes, arrows = {}, {}
    for artist in [*ax.patches, *ax.texts]:
        kind, *ends = (artist.get_gid() or "").split("-")
        if kind == "box":
            boxes.setdefault(int(ends[0]), []).append(artist.get_text())
        elif kind == "arrow":
            arrows[*map(int, ends)] = artist.get_text() if isinstance(artist, Text) else ""
    return boxes, arrows
