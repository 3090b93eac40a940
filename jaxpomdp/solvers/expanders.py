"""The built-in ways to collect beliefs, as ordinary `expand=` plug-ins.

Each takes a `Search` and returns [N, S] beliefs. The bounds are true whichever is used.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxpomdp.model.blocks import Points
from jaxpomdp.solvers import collecting
from jaxpomdp.solvers.search import Search
from jaxpomdp.solvers.walker import Walker

__all__ = ["farthest_successors", "guided_episodes", "mixed", "random_episodes", "survey"]


def _plug_in(collect: Callable[[Walker], Points]) -> Callable[[Search], np.ndarray]:
    @functools.wraps(collect, assigned=("__name__", "__qualname__", "__doc__"))
    def expand(search: Search) -> np.ndarray:
        return search.walker.blocks.layout.spread(collect(search.walker))

    return expand


mixed = _plug_in(collecting.mixed)
guided_episodes = _plug_in(collecting.guided_episodes)
survey = _plug_in(collecting.survey)
random_episodes = _plug_in(collecting.random_episodes)
farthest_successors = _plug_in(collecting.farthest_successors)
