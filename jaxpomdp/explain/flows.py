"""Where a graph goes from the start: which nodes and links can be used, and how much."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import summed_by
from jaxpomdp.explain.course import Course
from jaxpomdp.model.blocks import Points
from jaxpomdp.policy.nodes import Nodes

_MOST_STEPS = 150  # that `visits` follows without a horizon
_MOVED = 256  # nodes in each of those
_LEFT_OVER = 1e-2  # the discounted weight that `visits` may leave uncounted


class Entry(NamedTuple):
    """How a graph starts: one of the opening's options, and a node for each of its N points."""

    option: int
    roots: np.ndarray  # [N]

    def points(self, course: Course) -> Points:
        """Weighted by their chances."""
        opening = course.opening
        return opening.points.scaled(opening.weights)[opening.options == self.option]

    def goes_on(self, course: Course) -> np.ndarray:
        """[N, W] bool: the states from which each root has a decision to make."""
        points = course.opening.points[course.opening.options == self.option]
        return (points.weights > 0) & course.goes_on[points.blocks] & (course.top > 0)


class Reach(NamedTuple):
    nodes: np.ndarray  # [K] bool: can be asked to act
    live: np.ndarray  # [K, Z] bool: the link can be followed
    possible: np.ndarray  # [K, Z] bool: the signal can be seen, if only as the episode ends


def explored(course: Course, nodes: Nodes, levels: np.ndarray, entry: Entry) -> Reach:
    """Tracks the states that each node can be in, so a signal that those rule out leads nowhere."""
    support, starts = np.zeros(nodes.vectors.shape, bool), entry.goes_on(course)
    np.logical_or.at(support, entry.roots, starts)
    has_grown = np.asarray(support.any(axis=1))
    live, possible = np.zeros((2, *nodes.links.shape), bool)
    layers = course.layers(nodes, levels)[::-1]
    while has_grown.any():
        for level, group in layers:
            group = group[has_grown[group]]
            if not group.size:
                continue
            has_grown[group] = False
            points = Points(nodes.blocks[group], support[group].astype(float))
            for owners, signals, joint in course.branches(
                level, points, np.arange(len(group)), nodes.actions[group], every=False
            ):
                cells = group[owners], signals
                possible[cells] = True
                if course.below(level):
                    arrivals = joint.weights * course.goes_on[joint.blocks]
                    live[cells] |= arrivals.any(axis=1)
                    targets, sums = _summed(nodes.links[cells], arrivals)
                    has_grown[targets] |= ((sums > 0) & ~support[targets]).any(axis=1)
                    support[targets] |= sums > 0
    is_reached = np.asarray(support.any(axis=1))
    if course.opening.signals is None:  # even an episode that is over at once has a first node
        is_reached[entry.roots] = True
    return Reach(is_reached, live, possible)


def visits(course: Course, nodes: Nodes, levels: np.ndarray, entry: Entry) -> np.ndarray:
    """[K, W]: roughly, the discounted chance of being at each node in each state."""
    counted, waiting = np.zeros((2, *nodes.vectors.shape))
    np.add.at(waiting, entry.roots, entry.points(course).weights)
    masses = waiting.sum(axis=1)

    def heaviest() -> Iterator[tuple[int, np.ndarray]]:
        for _ in range(_MOST_STEPS):
            if masses.sum() > _LEFT_OVER:
                (held,) = masses.nonzero()
                yield 1, held[np.argsort(-masses[held])[:_MOVED]]

    has_horizon = course.model.horizon is not None
    for level, group in course.layers(nodes, levels)[::-1] if has_horizon else heaviest():
        weights = waiting[group] * course.goes_on[nodes.blocks[group]]
        waiting[group] = masses[group] = 0
        counted[group] += weights
        points = Points(nodes.blocks[group], course.discount * weights)
        moving = np.flatnonzero(points.weights.any(axis=1) & (course.below(level) > 0))
        for owners, signals, joint in course.branches(
            level, points, moving, nodes.actions[group[moving]], every=False
        ):
            targets, sums = _summed(nodes.links[group[moving[owners]], signals], joint.weights)
            waiting[targets] += sums
            masses[targets] += sums.sum(axis=1)
    counted += waiting
    return counted


def _summed(targets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct targets, and the sum of the [N, W] rows that each gets."""
    distinct, groups = np.unique(targets, return_inverse=True)
    return distinct, summed_by(groups, rows, len(distinct))
