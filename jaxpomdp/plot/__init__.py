"""Pictures of solves, values, beliefs and policies. They need the `plot` extra.

Each function draws on `ax`, or else on a new pyplot figure, and returns the axes: an array of them
where there are panels. None changes a global setting. Numbers are in the model's own sense.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxpomdp.errors import require_extra

if TYPE_CHECKING:
    from jaxpomdp.domains.grids import Grid
    from jaxpomdp.plot.graphs import graph
    from jaxpomdp.plot.histories import beliefs, probabilities
    from jaxpomdp.plot.lines import value
    from jaxpomdp.plot.progress import benchmark, bounds, race
    from jaxpomdp.plot.spreads import returns
    from jaxpomdp.plot.trees import tree
    from jaxpomdp.plot.triangles import simplex

_HOMES = {
    "Grid": "domains.grids",
    "graph": "plot.graphs",
    "returns": "plot.spreads",
    "simplex": "plot.triangles",
    "tree": "plot.trees",
    "value": "plot.lines",
    **dict.fromkeys(["beliefs", "probabilities"], "plot.histories"),
    **dict.fromkeys(["benchmark", "bounds", "race"], "plot.progress"),
}
__all__ = [
    "Grid",
    "beliefs",
    "benchmark",
    "bounds",
    "graph",
    "probabilities",
    "race",
    "returns",
    "simplex",
    "tree",
    "value",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("plot", "plotting")
    return getattr(importlib.import_module(f"jaxpomdp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
