"""Checkpoints: policy files that also hold the upper bound's points. No value in one is trusted."""

import os
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import batches, summed_by
from jaxpomdp.errors import InputError, file_error
from jaxpomdp.model import Model, Names
from jaxpomdp.model.blocks import Blocks, Layout, Opening, Points
from jaxpomdp.policy import files
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.upper import Upper

Path = str | os.PathLike[str]
_FORMS: files.Forms = {
    "points": ("f", 2),
    "point_blocks": ("i", 1),
    "point_values": ("f", 1),
    "arcs": ("i", 1),
}
_MOST_WRITING = 0.1  # as a share of the time
_MOST_STEPS = 256
_NEGLIGIBLE = 1e-7  # of the demand


class SavedPoints(NamedTuple):
    points: np.ndarray  # [N, W]
    point_blocks: np.ndarray  # [N]
    point_values: np.ndarray  # [N] only a first guess
    arcs: np.ndarray  # [R] the point that each successor is interpolated from

    @classmethod
    def of(cls, upper: Upper) -> "SavedPoints":
        weights = upper.weights.astype(np.float32, copy=False)
        return cls(weights, upper.points.homes, upper.points.values, upper.arcs.sources)

    def check_fits(self, layout: Layout) -> None:
        points, blocks, values, arcs = self
        Names("block", layout.count).indices(blocks)
        Names("point", len(points)).indices(arcs)
        if not (
            points.shape == (len(values), layout.width)
            and len(blocks) == len(values) > 0
            and (points >= 0).all()
            and np.allclose(points.sum(axis=1, dtype=float), 1, rtol=0, atol=0.1)
            and np.isfinite(values).all()
            and not points[layout.states[blocks] < 0].any()
        ):
            raise InputError("this checkpoint's beliefs are damaged.")

    def restore(self, upper: Upper, must_end: Callable[[float], bool]) -> bool:
        """Rebuild `upper`, working every value out again. Returns whether there was time to."""
        nodes = np.empty(min(len(self.points), upper.room), np.intp)
        for batch in batches(len(nodes), self.points.shape[1], 1 << 18):
            if must_end(0):
                return False
            nodes[batch] = upper.add(
                Points(self.point_blocks[batch].astype(np.intp), self.points[batch].astype(float))
            )
        # With another start the arcs are numbered differently, and trials link them anew.
        if len(self.arcs) == upper.arcs.size and np.array_equal(
            nodes, np.arange(upper.points.size)
        ):
            owners, actions = upper.blocks.allowed[upper.points.homes].nonzero()
            upper.interpolate(owners, actions, lambda: must_end(0), self.arcs)
            upper.settle(
                0.5 + upper.work, 0, np.clip(self.point_values, upper.least, upper.points.values)
            )
        return not must_end(0)


def load_checkpoint(path: Path, model: Model) -> tuple[files.Saved, SavedPoints | None]:
    policy, extras = files.load_with_extras(path, model, _FORMS)
    if extras is None or not isinstance(policy, PolicyGraph):
        return policy, None
    try:
        (saved := SavedPoints(**extras)).check_fits(policy.layout)
    except InputError as error:
        raise file_error(path, error) from None
    return policy, saved


class Checkpointer:
    def __init__(self, path: Path, seconds: float, model: Model) -> None:
        self._path, self._seconds, self._model = path, seconds, model
        self._due = time.perf_counter() + seconds

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def write(self, policy: files.Saved, points: SavedPoints | None) -> None:
        began = time.perf_counter()
        try:
            files.save_with_extras(
                self._path, self._model, policy, points._asdict() if points else {}
            )
        except InputError as error:  # a full disk must not cost the solve
            warnings.warn(f"no checkpoint was written: {error}", stacklevel=1)
        now = time.perf_counter()
        self._due = now + max(self._seconds, (now - began) / _MOST_WRITING)


def demand_for(nodes: Nodes, blocks: Blocks, opening: Opening) -> np.ndarray:
    """[K, W]: roughly, the discounted weight of each state while the graph is at each node."""
    demand, discount = np.zeros_like(nodes.vectors), blocks.exact.discount
    arrivals, weights = (
        nodes.best(opening.points)[1],
        opening.points.scaled(opening.weights).weights,
    )
    for _ in range(_MOST_STEPS):
        at, groups = np.unique(arrivals, return_inverse=True)
        weights = summed_by(groups, weights, len(at))
        demand[at] += weights
        is_live = weights.sum(axis=1) > _NEGLIGIBLE
        if not is_live.any():
            break
        at, points = at[is_live], Points(nodes.blocks[at[is_live]], discount * weights[is_live])
        forecast = blocks.forecast(points, np.arange(len(at)), nodes.actions[at])
        arrivals = nodes.links[at[forecast.owners], blocks.branches.signals[forecast.branches]]
        weights = blocks.joint(forecast).weights
    return demand / max(demand.sum(), 1e-300)
