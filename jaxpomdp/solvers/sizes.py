"""How a solve divides its memory budget, and how fast it takes the device to be."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.backups import largest_tile, on_cpu, page_size, tile_bytes
from jaxpomdp.model import Exact

_FEWEST_VECTORS = 16


class Sizes(NamedTuple):
    tile: int  # beliefs in one call of the backup kernel
    walkers: int  # episodes in one call of the walking kernel
    vectors: int  # slots on the device; half at most are filled when a sweep begins
    nodes: int  # in the largest policy graph
    bound_bytes: float  # for the upper bound
    terms_per_second: float  # nominal: schedules count work, not time, so a seed repeats
    is_cramped: bool  # the budget, not the default cap, limits the vectors

    @classmethod
    def fitting(cls, exact: Exact, memory: float, least_vectors: int = 0) -> "Sizes | None":
        """None if no search fits in `memory` bytes."""
        shape = actions, observations, states = exact.likelihood.shape
        rate, smallest, largest, slots = (
            (7e10, 8, 32, 8192) if on_cpu() else (1e13, 256, 2048, 32768)
        )
        # Small tiles see each other's results sooner; large ones spread the cost of a call.
        worth_a_call = 2.5e-4 * rate / (exact.likelihood.size * page_size())
        tile = np.clip(2 ** round(np.log2(worth_a_call)), smallest, largest)
        tile = int(min(tile, max(smallest, largest_tile(shape)), memory / 4 // tile_bytes(shape)))
        wanted = max(slots, 2 * least_vectors, 4 * actions)
        vectors = int(min(wanted, memory / 4 // (40 * states)))
        nodes = int(min(4 * wanted, memory / 4 // (48 * states + 32 * observations)))
        if tile < 1 or min(vectors, nodes) < 2 * max(actions, _FEWEST_VECTORS):
            return None
        tile = min(tile, vectors // 4)
        return cls(
            tile, max(tile // 2, min(tile, 8)), vectors, nodes, memory / 4, rate, vectors < wanted
        )
