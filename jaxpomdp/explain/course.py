"""What a graph runs on: one view of a model by block, whether or not it has a horizon.

A node's level is its number of steps left. Without a horizon every level is 1.
"""

import copy
from collections.abc import Iterator

import numpy as np

from jaxpomdp.arrays import batches, grouped
from jaxpomdp.bounds.pessimistic import blind_values, promising_actions
from jaxpomdp.explain.inputs import reward_unit
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Layout, Opening, Points
from jaxpomdp.policy.certificate import lawful_nodes
from jaxpomdp.policy.evaluation import Evaluation, layers, pass_work
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.layers import layers_of, published
from jaxpomdp.policy.nodes import Nodes, reachable, renumbered
from jaxpomdp.policy.publishing import Publisher
from jaxpomdp.policy.steps import Steps

_PRECISION = 1e-11  # of an evaluation, in units of reward
_ROUGH = 1e-4  # the same while searching, as a share of the value
_CALL = 3e-4  # nominal seconds that a search spends on a layer, whatever its size
_NEGLIGIBLE = 1e-9  # a relative change of value that counts as none


class Course:
    def __init__(self, model: Model, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self._steps = None if model.horizon is None else Steps(model, layout)
        self._blocks = (
            self._steps.blocks(self._steps.horizon) if self._steps else model.blocks(layout)
        )
        exact = self._blocks.exact
        self.discount, self._unit = exact.discount, reward_unit(model)
        self._precision = _PRECISION * self._unit
        self.opening = Opening.of(exact, layout)
        self.top = self._steps.left_at(self.opening) if self._steps else 1  # the opening's level
        self.is_real = layout.states >= 0  # [X, W]
        self.goes_on = self.is_real if model.terminal is None else layout.cut(~model.terminal)

    def blocks(self, level: int) -> Blocks:
        return self._steps.blocks(level) if self._steps else self._blocks

    def below(self, level: int) -> int:
        """The level that links lead to."""
        return level - 1 if self._steps else level

    def places(self, nodes: Nodes, levels: np.ndarray) -> np.ndarray:
        """[K] a number for each level and block. Only nodes of one place can swap roles."""
        return levels * self.layout.count + nodes.blocks

    def tolerance(self, value: float) -> float:
        return max(_NEGLIGIBLE * (abs(value) + self._unit), self._precision)

    def rough(self, value: float) -> "Course":
        """The same, with quicker evaluations for comparing graphs of about this value."""
        rough = copy.copy(self)
        if not self._steps:
            rough._precision = _ROUGH * (abs(value) + self._unit)
        return rough

    def layers(self, nodes: Nodes, levels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The nodes that act, with their level, in groups that follow those they link back to."""
        if self._steps:
            return [(level, group) for level, group in grouped(levels) if level]
        looks_ahead = nodes.links >= np.arange(len(levels))[:, None]
        needs = np.where(looks_ahead, -1, np.maximum(nodes.links, -1))
        return [(1, group) for group in layers(needs)]

    def branches(
        self, level: int, points: Points, which: np.ndarray, actions: np.ndarray, every: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Points]]:
        """`Blocks.forecast` in batches: places in `which`, signals, and P(signal, next state)."""
        blocks = self.blocks(level)
        for batch in batches(len(which), int(blocks.mean_branches * self.layout.width)):
            part = points[which[batch]]
            forecast = blocks.forecast(part, np.arange(len(part)), actions[batch], every)
            signals = blocks.branches.signals[forecast.branches]
            yield batch.start + forecast.owners, signals, blocks.joint(forecast)

    def evaluate(self, nodes: Nodes, levels: np.ndarray) -> float:
        """Replace the vectors, which are a first guess, by the values of following the links.

        Returns the nominal seconds that this took.
        """
        is_done, work = levels == 0, 0.0
        if not self._steps:
            # Only what cycles lead to needs more than one pass.
            ahead = nodes.links[nodes.links >= np.arange(len(levels))[:, None]]
            is_done[reachable(nodes.links, np.unique(ahead))] = True
            core = kept_nodes(nodes, is_done)
            evaluation = Evaluation(self._blocks, core)
            for _ in evaluation.passes(self._precision * (1 - self.discount)):
                work += evaluation.work_per_pass
            nodes.vectors[is_done] = core.vectors
        for level, group in self.layers(nodes, levels):
            group = group[~is_done[group]]
            for batch in batches(len(group), self.layout.width):
                choices = (column[group[batch]] for column in nodes[1:])
                nodes.vectors[group[batch]] = self.blocks(level).back_up(nodes.vectors, *choices)
                work += _CALL + pass_work(self._blocks, len(group[batch]), 0)
        return work

    def read(self, policy: PolicyGraph | HorizonPolicy) -> tuple[Nodes, np.ndarray]:
        """The nodes that lie in blocks, and their levels."""
        if isinstance(policy, PolicyGraph):
            nodes = lawful_nodes(self._blocks, policy, slice(policy.num_narrow))
            return nodes, np.ones(policy.num_narrow, np.intp)
        assert self._steps
        parts = layers_of(self._steps, policy)
        counts = [len(part.actions) for part in parts]
        firsts, levels = np.cumsum([0, *counts]), np.arange(len(parts)).repeat(counts)
        nodes = Nodes(*map(np.concatenate, zip(*parts, strict=True)))
        links = np.where(nodes.links < 0, nodes.links, nodes.links + firsts[levels - 1, None])
        return nodes._replace(links=links.astype(np.int32)), levels

    def publish(self, nodes: Nodes, levels: np.ndarray) -> PolicyGraph | HorizonPolicy:
        """The nodes keep their numbers. Any that cover every state come after them."""
        if self._steps:
            firsts = levels.searchsorted(levels - 1)[:, None]
            nodes = nodes._replace(
                links=np.where(nodes.links < 0, nodes.links, nodes.links - firsts)
            )
            parts = [nodes.only(group) for _, group in grouped(levels)]
            return published(self._steps, self.opening, parts)
        exact, blind = self._blocks.exact, {}
        if exact.observed is None and not self.layout.is_whole:
            action = promising_actions(exact)[0]
            blind[action] = blind_values(exact, action)
        return Publisher(self.model, self._blocks, blind)(nodes)[0]


def kept_nodes(nodes: Nodes, is_kept: np.ndarray) -> Nodes:
    """A copy of some nodes that link to no others, numbered afresh."""
    kept = nodes.only(is_kept)
    return kept._replace(links=renumbered(kept.links, is_kept.cumsum() - 1))
