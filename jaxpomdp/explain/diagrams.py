"""A controller by name, with only the nodes and edges that the model's start can reach."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from jaxpomdp.explain.graphs import Graph
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller, is_random


class Edge(NamedTuple):
    observed: int | None  # the observed state that is reached, if the model has any
    observation: int | None  # None at the start
    target: int | None  # None where the episode is over
    chance: float = 1.0


class Choice(NamedTuple):
    chance: float
    edges: list[Edge]


class Diagram(NamedTuple):
    model: Model
    num_nodes: int  # reachable or not
    starts: list[Edge]
    nodes: dict[int, dict[int, Choice]]  # by number, then by action
    is_random: bool = False

    @classmethod
    def of_graph(cls, graph: Graph, count: int) -> "Diagram":
        """Of one that is stored by its observed states, if it has any."""
        course, (_, homes, actions, links), _, entry, reach, _ = graph
        model, opening = course.model, course.opening
        seen: Any = np.full(course.layout.count, None)
        if model.observed is not None:
            seen = model.observed[course.layout.states[:, 0]]
        nodes = {
            node: {int(actions[node]): Choice(1.0, [])}
            for node in np.flatnonzero(reach.nodes).tolist()
        }
        sources, signals = reach.possible.nonzero()
        targets = links[sources, signals]
        columns = (
            seen[homes[targets]],
            signals % model.num_observations,
            np.where(reach.live[sources, signals], targets, np.array(None)),
        )
        edges = map(Edge, *(column.tolist() for column in columns))
        for node, action, edge in zip(
            sources.tolist(), actions[sources].tolist(), edges, strict=True
        ):
            nodes[node][action].edges.append(edge)
        roots = entry.roots.tolist()
        if opening.signals is None:
            starts = map(Edge, seen[homes[roots]].tolist(), [None] * len(roots), roots)
            return cls(model, count, list(starts), nodes)
        firsts = opening.signals[opening.options == entry.option].tolist()
        going = zip(firsts, roots, map(np.any, entry.goes_on(course)), strict=True)
        first = [Edge(None, signal, root if goes_on else None) for signal, root, goes_on in going]
        nodes[count - 1] = {entry.option: Choice(1.0, first)}
        return cls(model, count, [Edge(None, None, count - 1)], nodes)

    @classmethod
    def of_controller(cls, model: Model, controller: Controller, least: float = 0.0) -> "Diagram":
        """Without the choices whose chance is below `least`, unless they are the likeliest."""
        controller = controller.checked(model)
        count, signals = controller.num_nodes, model.num_signals
        actions = _chances(controller.actions, model.num_actions, least)  # [K, A]
        successors = [  # [K x Z, K] for each action
            _chances(table, count, least)
            for table in np.asarray(controller.successors).swapaxes(0, 1)
        ]
        successors *= model.num_actions // len(successors)
        states = np.flatnonzero(model.at(0).exact.start)
        labels = np.zeros(model.num_states, np.intp) if model.observed is None else model.observed
        seen, groups = np.unique(labels[states], return_inverse=True)
        firsts = _chances(controller.start_in(seen), count, least)
        held = firsts[groups].tocoo()
        pairs = np.unique(held.col.astype(np.int64) * model.num_states + states[held.row])

        def named(label: int) -> int | None:
            return None if model.observed is None else label

        starts = [
            Edge(named(label), None, *option)
            for row, label in enumerate(seen.tolist())
            for option in _options(firsts, row)
        ]
        outcomes: dict[tuple[int, ...], bool] = {}
        for *key, goes_on in _outcomes(model, actions, successors, labels, pairs):
            outcomes[*key] = outcomes.get(tuple(key), False) or bool(goes_on)
        edges: dict[tuple[int, int], list[Edge]] = {}
        for (node, action, label, signal), is_live in sorted(outcomes.items()):
            options: Any = _options(successors[action], node * signals + signal)
            edges.setdefault((node, action), []).extend(
                Edge(named(label), signal % model.num_observations, *option)
                for option in (options if is_live else [(None, 1.0)])
            )
        reached = {edge.target for edge in itertools.chain(starts, *edges.values())}
        nodes = {
            node: {
                action: Choice(chance, edges.get((node, action), []))
                for action, chance in _options(actions, node)
            }
            for node in range(count)
            if node in reached
        }
        fields = controller.actions, controller.successors, controller.start
        return cls(model, count, starts, nodes, any(map(is_random, fields)))


def _chances(field: Any, count: int, least: float) -> scipy.sparse.csr_array:
    """A controller's field as a matrix, with a column for each of its `count` options."""
    field = np.asarray(field)
    if not is_random(field):
        rows = np.ones(field.size), field.ravel(), np.arange(field.size + 1)
        return scipy.sparse.csr_array(rows, (field.size, count))
    table = field.reshape(-1, count)
    is_shown = table >= np.minimum(least, table.max(axis=1, keepdims=True))
    return scipy.sparse.csr_array(table * is_shown)


def _options(chances: scipy.sparse.csr_array, row: int) -> Iterator[tuple[int, float]]:
    entries = slice(*chances.indptr[row : row + 2])
    return zip(chances.indices[entries].tolist(), chances.data[entries].tolist(), strict=True)


def _outcomes(
    model: Model,
    actions: scipy.sparse.csr_array,
    successors: list[scipy.sparse.csr_array],
    labels: np.ndarray,  # [S] observed states
    pairs: np.ndarray,  # node x S + state, at the start
) -> Iterator[tuple[int, ...]]:
    """Each node, action, observed state reached and signal that can occur together, and whether
    the episode then goes on."""
    count, states, signals = actions.shape[0], model.num_states, model.num_signals
    is_over = np.zeros(states, bool) if model.terminal is None else model.terminal
    takes, known = actions.toarray() > 0, pairs
    for step in itertools.count():
        if step == model.horizon or not pairs.size:
            return
        exact, arrivals = model.at(step).exact, [pairs[:0]]
        nodes, origins = np.divmod(pairs[~is_over[pairs % states]], states)
        for action in np.flatnonzero(takes[np.unique(nodes)].any(axis=0)).tolist():
            acts = takes[nodes, action]
            if model.allowed is not None:
                acts &= model.allowed[action, origins]
            moved = (
                _marks(nodes[acts], origins[acts], count, states) @ exact.moves[action]
            ).tocoo()
            entries, seen = (exact.likelihood[action].T > 0)[moved.col].nonzero()
            rows, reached = moved.row[entries].astype(np.int64) * signals + seen, moved.col[entries]
            goes_on = ~is_over[reached] & (step + 1 != model.horizon)
            shape = count, signals, int(labels.max()) + 1, 2
            codes = np.unique((rows * shape[2] + labels[reached]) * 2 + goes_on)
            node, signal, label, on = (column.tolist() for column in np.unravel_index(codes, shape))
            yield from zip(node, [action] * len(node), label, signal, on, strict=True)
            joint = _marks(rows[goes_on], reached[goes_on], count * signals, states)
            landed = (successors[action].T @ joint).tocoo()
            arrivals.append(landed.row.astype(np.int64) * states + landed.col)
        pairs = np.unique(np.concatenate(arrivals))
        if not model.is_staged:  # what was followed at an earlier step needs no second look
            pairs = np.setdiff1d(pairs, known, assume_unique=True)
            known = np.concatenate([known, pairs])


def _marks(rows: np.ndarray, columns: np.ndarray, *shape: int) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
