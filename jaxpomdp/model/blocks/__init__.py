"""A model cut into blocks of states, such that every reachable belief lies within one block.

Beliefs and vectors are then dense over one block alone. Any model is the case of a single block.
"""

from jaxpomdp.model.blocks.layout import Layout, Points
from jaxpomdp.model.blocks.opening import Opening
from jaxpomdp.model.blocks.partition import find_layout
from jaxpomdp.model.blocks.steps import IMPOSSIBLE, Blocks, Forecast

__all__ = ["IMPOSSIBLE", "Blocks", "Forecast", "Layout", "Opening", "Points", "find_layout"]
