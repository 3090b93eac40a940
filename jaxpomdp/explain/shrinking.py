"""Dropping the nodes that other nodes can best stand in for."""

import math

import numpy as np

from jaxpomdp.arrays import grouped
from jaxpomdp.bounds.pessimistic import promising_actions
from jaxpomdp.explain.editing import BUSIEST, Editor, improved, repeating
from jaxpomdp.explain.graphs import Graph, exactly, roughly

_LAST_ROUNDS = 10  # of improvement, once a graph is within its cap
_SPARE = 256  # nodes beyond the cap that the first cut leaves
_CHEAP = 0.05  # nominal seconds to evaluate a graph that is worth cutting in small steps
_STEEP = 0.05  # the share of its value that a small graph may lose in a step without question
_OTHER_TRIES = 3
_FEW_ACTIONS = 8
_MEDIUM = 1000  # nodes; a larger graph gets one try at dropping the redundant ones
_SMALL = 200  # nodes; a larger graph is only worth another round while it shrinks by a tenth


def without_redundant(graph: Graph) -> Graph:
    """Drops nodes for as long as the exact value does not fall."""
    course, floor = graph.course, graph.value - graph.tolerance
    while True:
        editor = Editor(roughly(graph))
        order, losses = _dropping_order(editor)
        free = order[losses <= graph.tolerance / len(graph.levels)]
        shares = [1, 2, 8] if graph.size <= _MEDIUM else [1]
        counts = dict.fromkeys(math.ceil(len(free) / share) for share in shares if len(free))
        tries = (editor.without(free[:count]) for count in counts)
        checked = (exactly(course, new) for new in tries if new.value + new.tolerance >= floor)
        smaller = next(
            (new for new in checked if new.value >= floor and new.size < graph.size), None
        )
        if smaller is None:
            return graph
        if smaller.size > max(_SMALL, 0.9 * graph.size):
            return smaller
        graph = smaller


def capped(graph: Graph, most: int) -> Graph:
    """The best graph found of at most so many nodes; failing that, the smallest."""
    course, model = graph.course, graph.course.model
    actions = [*range(model.num_actions)]
    if len(actions) > _FEW_ACTIONS:
        actions = promising_actions(model.at(0).exact)
    graph = _cut(roughly(graph), most)
    # What is left of a good graph can be worse than one that never looks.
    rivals = [graph, *(repeating(graph, action) for action in actions)]
    best = min(rivals, key=lambda rival: (max(rival.size, most), -rival.value))
    if best is not graph:
        best = improved(best, most, _LAST_ROUNDS)
    return _cut(exactly(course, best), most)  # exact values may choose a start that reaches more


def _cut(graph: Graph, most: int) -> Graph:
    """Drops a part of the excess at a time, and mends the rest."""
    while graph.size > most:
        editor, excess = Editor(graph), graph.size - most
        order, _ = _dropping_order(editor)
        if not order.size:
            break
        share = 6 if graph.work < _CHEAP else 2
        surplus = graph.size - max(most, min(most + _SPARE, BUSIEST))
        graph = _step(editor, order, max(math.ceil(excess / share), surplus), most)
        if graph.size <= most:
            return improved(graph, most, _LAST_ROUNDS)
        if graph.work < _CHEAP or graph.size <= 1.5 * most:
            graph = improved(graph, graph.size, 1)
    return graph


def _step(editor: Editor, order: np.ndarray, count: int, most: int) -> Graph:
    """Without the first `count` of these nodes, or else without a few others.

    The order cannot foresee that a new link closes a loop, which may lose nearly everything.
    """
    graph, few = editor.graph, math.ceil(count / 4)
    tries = [editor.without(order[:count])]
    if graph.size <= _SMALL and graph.value - tries[0].value > _STEEP * abs(graph.value):
        firsts = range(0, len(order), few)[count == 1 : _OTHER_TRIES + 1]
        tries += [editor.without(order[first : first + few]) for first in firsts]
    return min(
        tries,
        key=lambda new: (graph.value - new.value) / max(graph.size - max(new.size, most), 0.1),
    )


def _dropping_order(editor: Editor) -> tuple[np.ndarray, np.ndarray]:
    """All reached nodes but one in each place, and the most that dropping any so far should lose.

    The nodes that are too idle to be compared come first, with a loss of -inf.
    """
    graph = editor.graph
    ranked = editor.ranked[graph.reach.nodes[editor.ranked]]
    busy, idle = ranked[editor.is_busy[ranked]], ranked[~editor.is_busy[ranked]]
    orders, losses = [idle[::-1]], [np.full(len(idle), -np.inf)]
    for _, places in grouped(editor.places[busy]):
        group = busy[places]
        order, lost = _elimination(editor.visits[group] @ graph.nodes.vectors[group].T)
        orders.append(group[order])
        losses.append(np.maximum.accumulate(lost))
    order, lost = np.concatenate(orders), np.concatenate(losses)
    cheapest = lost.argsort(kind="stable")
    return order[cheapest], lost[cheapest]


def _elimination(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Strikes out all but one of [N, N] columns, each time the one that the rows' maxima miss
    least, and of equals the last. Gives the columns in turn, and what each took off the sum."""
    count = len(scores)
    order, losses = np.empty(count - 1, np.intp), np.empty(count - 1)
    (best, second), leads = np.empty((2, count), np.intp), np.empty(count)
    stale = np.arange(count)
    for turn in range(count - 1):
        part, rows = scores[stale], np.arange(len(stale))
        best[stale] = winners = part.argmax(axis=1)
        tops, part[rows, winners] = part[rows, winners], -np.inf
        second[stale] = part.argmax(axis=1)
        leads[stale] = tops - part[rows, second[stale]]
        missed = np.bincount(best, leads, count)
        missed[order[:turn]] = np.inf
        column = count - 1 - missed[::-1].argmin()
        order[turn], losses[turn], scores[:, column] = column, missed[column], -np.inf
        stale = np.flatnonzero((best == column) | (second == column))
    return order, losses
