"""How the host's search divides its memory budget, and how fast it takes the host to be."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpomdp.model.blocks import Blocks
from jaxpomdp.model.limits import machine_memory
from jaxpomdp.solvers.scan import MOST_ROWS, Shape
from jaxpomdp.solvers.shelf import Speeds

# Shares of the budget.
CEILING_SHARE = 1 / 8
_TILE_SHARE = 1 / 8
_POOL_SHARE = 1 / 5
_GRAPH_SHARE = 2 / 5
_POINT_SHARE = 3 / 20
# Bytes for each place of a block, with every working copy.
_SLOT_BYTES = 40
_NODE_BYTES = 64
_POINT_BYTES = 12
_ARC_BYTES = 80
_FEWEST_VECTORS = 16
_VECTORS = 4096
# Nominal rates: schedules count work, not time, so that a seed repeats.
_PRODUCTS, _RATIOS = Speeds(4e10, 7e10, 2e-5, 1e-3), Speeds(8e8, 7e9, 1e-5, 4e-4)


def default_memory() -> float:
    return max(4e9, machine_memory() / 3)


def _power_of_two(about: float, least: int, most: int) -> int:
    return int(np.clip(2 ** round(np.log2(max(about, 1))), least, most))


class Sizes(NamedTuple):
    tile: int  # beliefs backed up at once
    widest: int  # the same, where their order matters little
    episodes: int  # in a round
    trials: int  # in a round
    vectors: int  # the most that pruning leaves, beside those it never drops
    slots: int  # room for those, and for a sweep's new ones
    nodes: int  # in the largest policy graph
    points: int  # of the upper bound
    scoring: tuple[Shape, Speeds]
    interpolating: tuple[Shape, Speeds]
    dtype: np.dtype  # of the shelves
    is_cramped: bool  # the budget, not the default cap, limits the vectors

    @classmethod
    def fitting(cls, blocks: Blocks, memory: float, beliefs: int, reserved: int) -> "Sizes | None":
        """Sizes with room for `beliefs`, beside `reserved` vectors that are never pruned, if they
        fit in `memory` bytes; None if nothing does."""
        count, width, actions = blocks.layout.count, blocks.layout.width, blocks.num_actions
        successors = actions * blocks.mean_branches
        wanted = max(_VECTORS * (1 + (count > 1)), beliefs)
        vectors = int(min(wanted, _POOL_SHARE * memory / (2 * _SLOT_BYTES * width) - reserved))
        node_bytes = _NODE_BYTES * width + 32 * blocks.num_signals
        nodes = int(min(8 * wanted + 2 * reserved, _GRAPH_SHARE * memory / node_bytes))
        points = _POINT_SHARE * memory / (_POINT_BYTES * width + _ARC_BYTES * successors)
        # Small tiles see each other's results sooner; large ones spread the cost of a call.
        tile = _power_of_two(3e5 / (successors * width), 8, 32) if count == 1 else 64
        affordable = _TILE_SHARE * memory / (32 * actions * width + 100 * successors)
        widest = int(min(tile if count == 1 else 4 * tile, vectors / 2, affordable))
        if widest < 1 or vectors < _FEWEST_VECTORS:
            return None
        tile = min(tile, widest)
        scoring = Shape(
            tile=_power_of_two(tile * successors / 4, 16, 256) if count == 1 else 32,
            page=(128 if count == 1 else 32),
            staged=_power_of_two(min(2 * widest * actions, (1 << 22) / width), 64, 1 << 16),
        )
        interpolating = Shape(
            tile=(64 if count == 1 else 16) // (1 if width < 200 else 2),
            page=_power_of_two(2e4 / width, 32, 256),
            staged=_power_of_two((1 << 20) / width, 64, 4096),
        )
        return cls(
            tile=tile,
            widest=widest,
            episodes=tile if count > 1 else max(-(-tile // 2), min(tile, 8)),
            trials=int(min(256, 4 * affordable)),
            vectors=vectors,
            slots=2 * (vectors + reserved),
            nodes=nodes,
            points=int(min(points, MOST_ROWS / 2)),
            scoring=(scoring, _PRODUCTS),
            interpolating=(interpolating, _RATIOS),
            dtype=np.dtype(jnp.result_type(float)),
            is_cramped=vectors < wanted,
        )
