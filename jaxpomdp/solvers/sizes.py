"""How a solve divides its memory budget, and how fast it takes the device to be."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.backups import largest_tile, on_cpu, page_size, tile_bytes
from jaxpomdp.model import Exact

# Shares of the budget.
BOUND_SHARE = 1 / 8
_TILE_SHARE = 1 / 8
_POOL_SHARE = 1 / 2
_GRAPH_SHARE = 1 / 4
# Per state, for a slot or a node, with every working copy that is made of it.
_BYTES_PER_STATE = 96
_FEWEST_VECTORS = 16


class _Machine(NamedTuple):
    terms_per_second: float  # nominal: schedules count work, not time, so that a seed repeats
    smallest_tile: int
    largest_tile: int
    slots: int


_CPU = _Machine(7e10, 8, 32, 8192)
_ACCELERATOR = _Machine(1e13, 256, 2048, 32768)


class Sizes(NamedTuple):
    tile: int  # beliefs in one call of the backup kernel
    episodes: int  # in a round
    slots: int  # for vectors; half at most are filled when a sweep begins
    nodes: int  # in the largest policy graph
    terms_per_second: float
    is_cramped: bool  # the budget, not the default cap, limits the slots

    @classmethod
    def fitting(cls, exact: Exact, memory: float, beliefs: int = 0) -> "Sizes | None":
        """Sizes with room for `beliefs`, if they fit in `memory` bytes; None if nothing does."""
        shape = actions, observations, states = exact.likelihood.shape
        machine = _CPU if on_cpu() else _ACCELERATOR
        wanted = max(machine.slots, 2 * beliefs, 4 * actions)
        node_bytes = _BYTES_PER_STATE * states + 32 * observations
        slots = int(min(wanted, _POOL_SHARE * memory / node_bytes))
        nodes = int(min(4 * wanted, _GRAPH_SHARE * memory / node_bytes))
        # Small tiles see each other's results sooner; large ones spread the cost of a call.
        worth_a_call = 2.5e-4 * machine.terms_per_second / (exact.likelihood.size * page_size())
        tile = min(2 ** round(np.log2(worth_a_call)), machine.largest_tile, largest_tile(shape))
        tile = max(tile, machine.smallest_tile)
        tile = int(min(tile, slots / 4, _TILE_SHARE * memory / tile_bytes(shape)))
        if tile < 1 or slots < 2 * max(actions, _FEWEST_VECTORS):
            return None
        episodes = max(-(-tile // 2), min(tile, 8))
        return cls(tile, episodes, slots, nodes, machine.terms_per_second, slots < wanted)
