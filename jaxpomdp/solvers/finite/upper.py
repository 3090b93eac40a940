"""The upper bound of a finite-horizon search: points for each step, with arcs to the next one's."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Opening, Points
from jaxpomdp.policy.steps import Steps
from jaxpomdp.solvers import trials
from jaxpomdp.solvers.anchors import Anchors, Roots
from jaxpomdp.solvers.finite.lower import Lower
from jaxpomdp.solvers.lookahead import Lookahead
from jaxpomdp.solvers.sizes import Sizes

# Reachable beliefs are listed while a step has no more of them, or of their successors' numbers.
_MOST_LISTED, _MOST_LISTED_FLOATS = 2048, 1 << 21
_LISTING_WORK, _LISTING_WORK_PER_STEP = 0.3, 5e-3  # nominal seconds


class UpperLayers:
    """`layers[k]` is for k steps left, up to those at the opening. With one left, or none, the
    ceiling is exact."""

    def __init__(self, layers: list[Anchors], opening: Opening, sizes: Sizes) -> None:
        self.layers, self.sizes, self.roots = layers, sizes, Roots(layers[-1], opening)
        self._pruned_at = [256] * len(layers)

    @classmethod
    def of(
        cls,
        steps: Steps,
        opening: Opening,
        ceilings: list[Ceiling],
        sizes: Sizes,
        must_end: Callable[[], bool],
    ) -> "UpperLayers | None":
        """None if there was no time to make them."""
        layers, spare = list[Anchors](), sizes.trials + len(opening.points) + _MOST_LISTED
        for left in range(steps.left_at(opening) + 1):
            if must_end():
                return None
            parts = steps.blocks(left), sizes, ceilings[left], steps.roundings[left], spare
            layers.append(Lookahead(*parts, layers[-1]) if left > 1 else Anchors(*parts))
            layers[-1].add(opening.points[:1])  # for arcs to point at, until they are linked
        return cls(layers, opening, sizes)

    @property
    def work(self) -> float:
        return sum(layer.work for layer in self.layers)

    def _stepping(self) -> list[tuple[int, Lookahead]]:
        """The layers that have arcs, from the start on."""
        return [(k, cast(Lookahead, self.layers[k])) for k in range(len(self.layers) - 1, 1, -1)]

    def _beliefs(self, met: dict[int, np.ndarray], horizon: int) -> list[Points]:
        nowhere = self.roots.opening.points[:0]
        return [self.layers[k].beliefs(met[k]) if k in met else nowhere for k in range(horizon + 1)]

    def list_all(self, horizon: int, must_end: Callable[[], bool]) -> list[Points] | None:
        """The reachable beliefs for each count of steps left, which makes this bound exact; or
        None, if they are too many."""
        met = {len(self.layers) - 1: np.unique(self.roots.nodes)}
        allowance = _LISTING_WORK
        for left, layer in self._stepping():
            blocks, nodes, began = layer.blocks, met[left], layer.work + layer.after.work
            floats = len(nodes) * blocks.num_actions * blocks.mean_branches * blocks.layout.width
            if floats > _MOST_LISTED_FLOATS or allowance < 0 or must_end():
                return None
            which, actions = blocks.allowed[layer.points.homes[nodes]].nonzero()
            arcs, joint, *_ = layer.successors(nodes[which], actions)
            if len(joint.normalised().distinct()) > min(_MOST_LISTED, layer.after.room):
                return None
            met[left - 1] = np.unique(layer.open(arcs, joint))
            allowance += _LISTING_WORK_PER_STEP - (layer.work + layer.after.work - began)
        self._settle()
        return self._beliefs(met, horizon)

    def run_trials(
        self,
        lower: Lower,
        rng: np.random.Generator,
        target: float,
        credit: float,
        must_end: Callable[[], bool],
    ) -> list[Points]:
        """Tighten towards a gap of `target`, for `credit` nominal seconds at most. Returns the
        beliefs met, for each count of steps left."""
        top, met = len(self.layers) - 1, dict[int, np.ndarray]()
        floors = lower.values(top, self.roots.opening.points)
        count, claim = self.sizes.trials, self.roots.opening.value(floors)
        going = trials.begin_at(self.roots, floors, count, rng, target, claim)
        for left, layer in self._stepping():
            if not len(going.nodes) or (met and (credit < 0 or must_end())):
                break
            met[left], began = np.unique(going.nodes), layer.work + layer.after.work
            layer.points.floors[met[left]] = lower.values(left, layer.beliefs(met[left]))
            floor = functools.partial(lower.values, left - 1)
            going = trials.step(layer, floor, rng, going, must_end)
            credit -= layer.work + layer.after.work - began
        if len(going.nodes):
            met[top - len(met)] = np.unique(going.nodes)
        self._settle()
        for left in met:
            if self.layers[left].points.size > 2 * self._pruned_at[left] and not must_end():
                self.layers[left].prune()
                self._pruned_at[left] = self.layers[left].points.size
        return self._beliefs(met, len(lower.layers) - 1)

    def _settle(self) -> None:
        for _, layer in reversed(self._stepping()):
            layer.points.values[:] = layer.backup_of_all()
