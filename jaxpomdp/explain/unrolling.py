"""A graph for vectors that have no links.

The likeliest beliefs that the vectors' policy reaches each get a node. Any other goes to the
nearest of those that chose the same vector, or is the first to choose its vector and gets a node.
"""

import numpy as np

from jaxpomdp.arrays import best_by_label, best_on_host, grouped
from jaxpomdp.errors import InputError
from jaxpomdp.explain.course import Course
from jaxpomdp.explain.editing import improved
from jaxpomdp.explain.graphs import Graph, entry_among, exactly, rooted, roughly, trimmed
from jaxpomdp.model.blocks import Points
from jaxpomdp.policy.nodes import Nodes, blank_links, renumbered
from jaxpomdp.policy.vectors import AlphaVectors

_MOST_BELIEFS, _MOST_FLOATS = 2048, 1 << 22
_WAVE = 64  # links that are followed at once, while likelier ones may yet turn up
_ROUNDS = 3  # of improvement, where beliefs had to share nodes


def unrolled(course: Course, policy: AlphaVectors) -> tuple[Graph, float]:
    """The graph, and the maximised value that the vectors claim at the start."""
    opening, width = course.opening, course.layout.width
    unroller = _Unroller(course, policy)
    values, _ = best_allowed(course, policy, opening.points)
    if np.isinf(values).any():
        raise InputError("the policy has no vector whose action is allowed at the start.")
    roots = unroller.admit(opening.points, opening.weights)
    while unroller.size < min(_MOST_BELIEFS, _MOST_FLOATS // width) and unroller.chances.any():
        cells, points, chances = unroller.follow(min(_WAVE, int((unroller.chances > 0).sum())))
        targets = unroller.admit(points, chances)
        unroller.links[cells] = targets
    is_faithful = not unroller.chances.any()
    bare = np.setdiff1d(np.arange(course.layout.count), unroller.beliefs.blocks)
    unroller.add(Points(bare, course.is_real[bare] * 1.0).normalised(), np.zeros(len(bare)))
    while unroller.chances.size:
        cells, points, chances = unroller.follow(max(_WAVE, _MOST_FLOATS // 4 // width))
        targets = unroller.nearest(points, chances)
        unroller.links[cells] = targets

    backwards = np.arange(unroller.size)[::-1]  # evaluation is quick where links lead back
    links = renumbered(unroller.links, backwards)
    nodes = Nodes(np.zeros((len(links), width)), unroller.beliefs.blocks, unroller.actions, links)
    entry = entry_among(course, values, backwards[roots])
    graph = rooted(trimmed(course, nodes.only(backwards), np.ones_like(backwards), entry))
    claim = opening.value(values)
    if opening.signals is not None:
        claim = float(policy.best(course.model.exact.start)[0])
    if not is_faithful and graph.value < claim - graph.tolerance:
        graph = exactly(course, improved(roughly(graph), len(graph.levels) + 1, _ROUNDS))
    return graph, claim


def best_allowed(
    course: Course, policy: AlphaVectors, points: Points
) -> tuple[np.ndarray, np.ndarray]:
    """The best value and vector among those whose action is allowed; -inf and -1 if none is."""
    stored, allowed = getattr(policy, "stored", None), course.blocks(1).allowed
    values, winners = np.full(len(points), -np.inf), np.full(len(points), -1)
    for block, rows in grouped(points.blocks):
        is_usable = allowed[block, policy.actions]
        usable = np.flatnonzero(is_usable & (stored.blocks == block) if stored else is_usable)
        if usable.size:
            states = course.layout.states[block]
            vectors = stored.narrow[usable] if stored else policy.vectors[np.ix_(usable, states)]
            values[rows], best = best_on_host(points.weights[rows], np.asarray(vectors))
            winners[rows] = usable[best]
    return values, winners


class _Unroller:
    """Nodes at beliefs, and the links that are still open, each with its discounted chance."""

    def __init__(self, course: Course, policy: AlphaVectors) -> None:
        self._course, self._policy, self._blocks = course, policy, course.blocks(1)
        self._by_signature: dict[float, int] = {}
        self._labels = self.actions = np.zeros(0, np.intp)
        self.beliefs = Points(self.actions, np.zeros((0, course.layout.width)))
        self.links = blank_links(self._blocks, 0)
        self._open, self.chances = np.zeros((0, 2), np.intp), np.zeros(0)

    @property
    def size(self) -> int:
        return len(self.actions)

    def _label(self, points: Points) -> np.ndarray:
        """One number for the vector chosen and the block."""
        _, winners = best_allowed(self._course, self._policy, points)
        return (winners + 1) * self._course.layout.count + points.blocks

    def add(self, points: Points, chances: np.ndarray) -> None:
        labels, first = self._label(points), self.size
        winners = labels // self._course.layout.count - 1
        first_allowed = self._blocks.allowed[points.blocks].argmax(axis=1)
        actions = np.where(winners < 0, first_allowed, self._policy.actions[winners])
        self.beliefs = Points.joined([self.beliefs, points])
        self._labels, self.actions = (
            np.append(self._labels, labels),
            np.append(self.actions, actions),
        )
        self.links = np.concatenate([self.links, blank_links(self._blocks, len(points))])
        chances, which = self._course.discount * chances, np.arange(len(points))
        for owners, signals, joint in self._course.branches(1, points, which, actions, every=True):
            self._open = np.concatenate([self._open, np.column_stack([first + owners, signals])])
            self.chances = np.append(self.chances, chances[owners] * joint.weights.sum(axis=1))

    def follow(self, count: int) -> tuple[tuple[np.ndarray, ...], Points, np.ndarray]:
        """Takes the likeliest open links: their cells, the beliefs they lead to, their chances."""
        taken, rest = np.split(np.argsort(-self.chances, kind="stable"), [count])
        (sources, signals), chances = self._open[taken].T, self.chances[taken]
        self._open, self.chances = self._open[rest], self.chances[rest]
        points = self._blocks.follow(self.beliefs[sources], self.actions[sources], signals)
        return (sources, signals), points, chances

    def admit(self, points: Points, chances: np.ndarray) -> np.ndarray:
        """The node at each belief, which is added if it is new."""
        known, first = self._by_signature, self.size
        nodes = np.array([known.setdefault(key, len(known)) for key in points.signatures()])
        distinct, firsts = np.unique(nodes, return_index=True)
        new = firsts[distinct >= first]
        self.add(points[new], chances[new])
        return nodes

    def nearest(self, points: Points, chances: np.ndarray) -> np.ndarray:
        """By Hellinger distance, among the nodes with the same vector; one is added if none has."""
        labels = self._label(points)
        distinct, firsts = np.unique(labels, return_index=True)
        new = firsts[~np.isin(distinct, self._labels)]
        self.add(points[new], chances[new])
        self._labels[self.size - len(new) :] = labels[new]  # a tie may round the other way now
        roots = np.sqrt(points.weights), np.sqrt(self.beliefs.weights)
        return best_by_label(roots[0], labels, roots[1], self._labels)[1]
