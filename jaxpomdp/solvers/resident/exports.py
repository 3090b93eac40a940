"""Graphs and points, between the host's form and the devices'."""

import functools
from typing import Any

import jax
import numpy as np

from jaxpomdp.arrays import take
from jaxpomdp.bounds.sawtooth import Sawtooth
from jaxpomdp.model.blocks import Blocks, Layout
from jaxpomdp.model.blocks import Points as HostPoints
from jaxpomdp.policy.nodes import Nodes, blank_links, reachable, renumbered
from jaxpomdp.solvers.resident.cores import Demand
from jaxpomdp.solvers.resident.lower import EMPTY, Graph
from jaxpomdp.solvers.resident.rounds import Kept
from jaxpomdp.solvers.resident.upper import Points

_FETCHED_AT_ONCE = 1 << 22  # numbers
_take = jax.jit(take)


def _own(array: Any) -> Any:
    """This process's copy of what every device holds."""
    return array.addressable_data(0)


def _cells(blocks: Blocks, homes: np.ndarray, actions: np.ndarray) -> tuple[tuple, tuple]:
    """Where the nodes' links stand by signal, and where by branch."""
    owners, branches = blocks.branches_of(homes, actions)
    ranks = np.arange(len(owners)) - owners.searchsorted(owners)
    return (owners, blocks.branches.signals[branches]), (owners, ranks)


def first_kept(
    blocks: Blocks, nodes: Nodes, resumed: tuple[Nodes, np.ndarray] | None, branches: int
) -> Kept:
    nodes = Nodes.joined([nodes, resumed[0]]) if resumed else nodes
    count, width = nodes.vectors.shape
    by_signal, by_branch = _cells(blocks, nodes.blocks, nodes.actions)
    links = np.zeros((count, branches), np.int32)
    links[by_branch] = nodes.links[by_signal]
    graph = Graph(
        nodes.vectors, *(each.astype(np.int32) for each in (nodes.blocks, nodes.actions, links))
    )
    beliefs = np.float32(1e-6 / width) * (blocks.layout.states >= 0)[nodes.blocks]
    if resumed:
        beliefs[-len(resumed[1]) :] += 1e3 * resumed[1]  # about one round's demand
    none = np.zeros(0, np.int32)
    points = Points(np.zeros((0, width)), none, np.zeros(0), none)
    return Kept(graph, Demand(beliefs, np.zeros(links.shape)), points)


def fetched(blocks: Blocks, graph: Graph, roots: Any, most: int) -> Nodes | None:
    """The nodes that `roots` lead to, or all if that is None; or None, if they exceed `most`."""
    homes, actions, by_branch = jax.device_get([_own(column) for column in graph[1:]])
    (live,) = (homes != EMPTY).nonzero()
    signals, ranks = _cells(blocks, homes[live], actions[live])
    links = blank_links(blocks, len(homes))
    links[live[signals[0]], signals[1]] = by_branch[live][ranks]
    kept = (
        live if roots is None else reachable(links, np.intersect1d(np.asarray(_own(roots)), live))
    )
    if len(kept) > most:
        return None
    numbers = np.zeros(len(homes), np.int32)
    numbers[kept] = np.arange(len(kept))
    vectors = _rows(_own(graph.vectors), kept)
    columns = homes[kept].astype(np.intp), actions[kept].astype(np.intp)
    return Nodes(vectors, *columns, renumbered(links[kept], numbers))


def _rows(array: jax.Array, wanted: np.ndarray) -> np.ndarray:
    """In pages of one shape, which compile once."""
    if array.size <= _FETCHED_AT_ONCE:
        return np.asarray(array)[wanted]
    rows, size = np.empty((len(wanted), array.shape[1])), 1 + _FETCHED_AT_ONCE // array.shape[1]
    for first in range(0, len(wanted), size):
        page = wanted[first : first + size]
        rows[first : first + size] = np.asarray(_take(array, np.resize(page, size)))[: len(page)]
    return rows


class HeldSawtooth:
    """The devices' points, which are fetched only if a bound is asked of them."""

    def __init__(
        self, layout: Layout, ceiling: np.ndarray, points: Points, rounding: float
    ) -> None:
        self._layout, self._ceiling, self._rounding = layout, ceiling, rounding
        self._points = [_own(column) for column in points]

    def __getstate__(self) -> dict[str, Any]:
        """JAX's arrays would be unpickled in float32."""
        return vars(self) | {"_points": jax.device_get(self._points)}

    @functools.cached_property
    def on_host(self) -> Sawtooth:
        weights, blocks, values, _ = jax.device_get(self._points)
        live, corners = blocks != EMPTY, self._ceiling.max(axis=0)
        points = HostPoints(blocks[live], weights[live])
        return Sawtooth(self._layout, corners, points, values[live], self._rounding)

    def at(self, beliefs: np.ndarray) -> np.ndarray:
        return self.on_host.at(beliefs)
