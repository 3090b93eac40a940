"""The shapes of a round, and how the devices share them."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import AXIS
from jaxpomdp.model.blocks.padded import PaddedBlocks

LOWEST = -3  # level
SHORTLIST = 8  # upper points, for each successor
PASSES, ACCELERATIONS = 8, 12  # in evaluating a core: so many passes to each accelerated step
_GROWTH = 3  # of a round's width, from one level to the next
_ROUGH_FROM = 512  # places in a block


class _Machine(NamedTuple):
    successors: int  # in a step at level 0
    places: int  # likewise, over all those successors
    terms: float  # in the products of the longest round


# The figures for a GPU are not tuned on one.
_MACHINES = {"gpu": _Machine(12_000, 8_000_000, 2e14), "cpu": _Machine(1_000, 200_000, 1e12)}


class Plan(NamedTuple):
    steps: int  # L
    episodes: int  # in each step, on all devices together
    trials: int  # likewise
    nodes: int  # K, in the graph that is kept between rounds
    points: int  # P, of the upper bound
    devices: int
    platform: str
    precision: str  # of the products that pick links

    @classmethod
    def at(cls, level: int, tables: PaddedBlocks, first: int, mesh: Mesh) -> "Plan":
        """With room for `first` nodes. Levels below 0 are for a device that is short of memory."""
        count, actions, branches = tables.rows.shape
        devices, platform = mesh.size, mesh.devices[0].platform
        machine = _MACHINES[platform]
        width, successors = tables.reward.shape[-1], actions * branches
        lanes = np.clip(min(machine.successors, machine.places / width) / successors, 16, 256)
        half = _multiple(lanes * _GROWTH**level / 2, devices * (8 if level >= 0 else 1))
        steps = 32 + 16 * int(np.clip(level, -1, 2))
        least = cls.at(level - 1, tables, first, mesh).nodes if level > LOWEST else first + count
        nodes = _multiple(max(16 * half + 2 * count * max(level + 1, 1), least), 2 * half)
        precision = "highest" if width < _ROUGH_FROM else "default"
        return cls(steps, half, half, nodes, 2 * steps * half, devices, platform, precision)

    @property
    def lanes(self) -> int:
        """N, the beliefs that are backed up at once."""
        return self.episodes + self.trials

    def _gathers(self, tables: PaddedBlocks) -> tuple[float, float]:
        """The numbers that one step gathers, and that one pass over the core does."""
        (count, actions, branches), edges = tables.rows.shape, tables.kinds.shape[-1]
        moved = 1 if tables.forward.places is None else actions * edges
        bounded = actions * branches * (SHORTLIST + actions * (count > 1)) / 2
        step = self.lanes / self.devices * (moved * tables.forward.terms + bounded)
        core = self.nodes * edges * (tables.backward.terms + branches)
        return step * tables.reward.shape[-1], core * tables.reward.shape[-1]

    def bytes_needed(self, tables: PaddedBlocks) -> float:
        """Roughly, on each device, with every working copy."""
        (_, actions, branches), width = tables.rows.shape, tables.reward.shape[-1]
        layers, lanes = self.steps * self.lanes, self.lanes / self.devices
        rows = 40 * self.nodes + 5 * layers + 5 * self.points + 4 * lanes * actions * branches
        scores = lanes * max(actions * branches * (self.nodes + self.points), layers)
        links = 8 * (self.nodes + layers) * branches
        return 8 * (rows * width + scores + links + 2.5 * max(self._gathers(tables)))

    def is_brief(self, tables: PaddedBlocks) -> bool:
        """Whether a round takes seconds at most, since nothing can interrupt it."""
        (_, actions, branches), width = tables.rows.shape, tables.reward.shape[-1]
        scores = self.steps * self.lanes / self.devices * actions * branches * self.nodes
        step, core = self._gathers(tables)
        # A number costs as much to store as 500 terms, and a term in TF32 a sixth of a full one.
        terms = scores * (width + 500) * (6 if self.precision == "highest" else 1)
        stored = 2 * self.steps * step + PASSES * ACCELERATIONS * core
        return terms + 500 * stored <= _MACHINES[self.platform].terms

    def gathered(self, tree: Any, axis: int = 0) -> Any:
        """Every device's part, end to end."""
        return tree if self.devices == 1 else jax.lax.all_gather(tree, AXIS, axis=axis, tiled=True)

    def summed(self, tree: Any) -> Any:
        return tree if self.devices == 1 else jax.lax.psum(tree, AXIS)

    def largest(self, tree: Any) -> Any:
        return tree if self.devices == 1 else jax.lax.pmax(tree, AXIS)

    def agreed(self, array: jax.Array) -> jax.Array:
        """The first device's, since two devices may round differently."""
        return self.gathered(array[None])[0]

    def own(self, rows: Any) -> jax.Array:
        """This device's share of [K, ...] rows, a step's worth at a time: [K / N, n, ...]."""
        tiles = rows.reshape(-1, self.devices, self.lanes // self.devices, *rows.shape[1:])
        return tiles[:, 0 if self.devices == 1 else jax.lax.axis_index(AXIS)]

    def whole(self, tree: Any) -> Any:
        """The inverse of `own`."""
        return jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), self.gathered(tree, 1))


def _multiple(least: float, unit: int) -> int:
    return unit * int(-(-least // unit))
