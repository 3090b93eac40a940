"""A graph cut down to what its start can reach, with exact vectors."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import row_products
from jaxpomdp.explain.course import Course, kept_nodes
from jaxpomdp.explain.equivalence import equivalents
from jaxpomdp.explain.flows import Entry, Reach, explored
from jaxpomdp.policy.nodes import Nodes, renumbered


class Graph(NamedTuple):
    """Closed and evaluated. A place that is never reached keeps one spare node, for links that
    are never followed to point at."""

    course: Course
    nodes: Nodes
    levels: np.ndarray  # [K], rising
    entry: Entry
    reach: Reach
    work: float  # nominal seconds of its evaluation

    @property
    def value(self) -> float:
        return entry_value(self.course, self.nodes, self.entry)

    @property
    def size(self) -> int:
        """The nodes that can act. A start that lies in no one block takes one of its own."""
        return int(self.reach.nodes.sum()) + (self.course.opening.signals is not None)

    @property
    def tolerance(self) -> float:
        return self.course.tolerance(self.value)


def entry_value(course: Course, nodes: Nodes, entry: Entry) -> float:
    future = row_products(entry.points(course).weights, nodes.vectors[entry.roots]).sum()
    return float(course.opening.rewards[entry.option] + future)


def best_entry(course: Course, nodes: Nodes, levels: np.ndarray) -> Entry:
    """By the nodes' vectors."""
    top = slice(*levels.searchsorted([course.top, course.top + 1]))
    values, roots = nodes.only(top).best(course.opening.points)
    return entry_among(course, values, top.start + roots)


def entry_among(course: Course, values: np.ndarray, roots: np.ndarray) -> Entry:
    """From a value and a node for each of the opening's points."""
    option = int(course.opening.option_values(values).argmax())
    return Entry(option, roots[course.opening.options == option])


def trimmed(course: Course, nodes: Nodes, levels: np.ndarray, entry: Entry) -> Graph:
    """The same behaviour from this entry, with no node that is unreachable or has an equal."""
    reach, places = explored(course, nodes, levels, entry), course.places(nodes, levels)
    kinds = np.where(reach.nodes, places * course.model.num_actions + nodes.actions, -1)
    leaders, followed = equivalents(kinds, np.where(reach.live, nodes.links, -1))
    is_kept = reach.nodes & (leaders == np.arange(len(leaders)))
    stand_ins = first_in_place(places, np.argsort(~is_kept, kind="stable"))
    is_kept[stand_ins] = True
    heirs = np.where(is_kept[leaders], leaders, stand_ins)
    links = np.where(followed < 0, renumbered(nodes.links, heirs), followed)
    np.logical_or.at(reach.possible, leaders, reach.possible.copy())
    reach = Reach(reach.nodes[is_kept], followed[is_kept] >= 0, reach.possible[is_kept])
    entry = entry._replace(roots=(is_kept.cumsum() - 1)[heirs[entry.roots]])
    nodes, levels = kept_nodes(nodes._replace(links=links), is_kept), levels[is_kept]
    return Graph(course, nodes, levels, entry, reach, course.evaluate(nodes, levels))


def rooted(graph: Graph) -> Graph:
    """Started at its best nodes, as every way of running a policy starts it."""
    while True:
        course, nodes, levels = graph[:3]
        entry = best_entry(course, nodes, levels)
        if entry_value(course, nodes, entry) <= graph.value + graph.tolerance:
            return graph
        graph = trimmed(course, nodes, levels, entry)


def roughly(graph: Graph) -> Graph:
    """Graphs that are made from the result are evaluated quickly, to a few digits."""
    return graph._replace(course=graph.course.rough(graph.value))


def settled(course: Course, nodes: Nodes, levels: np.ndarray) -> Graph:
    """From a closed graph whose vectors are only a guess."""
    return rooted(trimmed(course, nodes, levels, best_entry(course, nodes, levels)))


def exactly(course: Course, graph: Graph) -> Graph:
    """Undoes `roughly`, given the first graph's course."""
    return rooted(trimmed(course, graph.nodes, graph.levels, graph.entry))


def first_in_place(places: np.ndarray, order: np.ndarray) -> np.ndarray:
    """[K]: of the nodes that share each node's place, the one that comes first in `order`."""
    distinct, firsts = np.unique(places[order], return_index=True)
    return order[firsts][distinct.searchsorted(places)]
