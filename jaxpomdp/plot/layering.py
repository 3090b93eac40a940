"""Laying out a directed graph in layers, after Sugiyama, Tagawa and Toda.

Nodes lie in the even layers, by their distance from node 0. An arrow has a slot of its own in each
layer that it passes, and its label fills the first. So no label covers a node, a label or an arrow.
Sizes and places are (across, along) the direction of the layers' succession.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

_ACROSS, _LANE, _ALONG = 10.0, 5.0, 15.0  # points between slots, beside an arrow, between layers
TURN = 10.0  # points before its label, for an arrow that comes back to its own layer
_SWEEPS = 8


class Layout(NamedTuple):
    """N slots: the nodes, and then those of the arrows."""

    centres: np.ndarray  # [N, 2]
    sizes: np.ndarray  # [N, 2]
    depths: np.ndarray  # [N] the size of each one's layer, along
    routes: list[list[int]]  # each arrow's slots, from its source by its label to its target
    crossings: int


def laid_out(
    node_sizes: Sequence[tuple[float, ...]],
    arrows: Sequence[tuple[int, int]],
    label_sizes: Sequence[tuple[float, ...]],
) -> Layout:
    """Every node must be reachable from node 0."""
    sizes, levels, routes = list(node_sizes), _levels(len(node_sizes), arrows), []
    for (source, target), size in zip(arrows, label_sizes, strict=True):
        start, end = levels[source], levels[target]
        passed = [start + 1] if end >= start else [*range(start - 1, end, -1)]
        routes.append([source, *range(len(sizes), len(sizes) + len(passed)), target])
        room = size[0], size[1] + TURN * (start == end)
        sizes += [room] + [(0.0, 0.0)] * (len(passed) - 1)
        levels += passed
    links = np.array([pair for route in routes for pair in itertools.pairwise(route)], int)
    links, level_of, extents = links.reshape(-1, 2), np.array(levels), np.array(sizes)
    is_downward = level_of[links[:, :1]] < level_of[links[:, 1:]]
    links = np.where(is_downward, links, links[:, ::-1])
    layers, crossings = _ordered(level_of, links)
    if len(arrows) == len(node_sizes) - 1:  # in a tree, each label lines up with its target
        _, labels, targets = np.array(routes, int).reshape(-1, 3).T
        widths = extents[:, 0].copy()
        widths[targets] = np.maximum(widths[targets], widths[labels])
        across = _spread(layers[::2], widths, np.array(arrows, int).reshape(-1, 2))
        across[labels] = across[targets]
    else:
        across = _spread(layers, extents[:, 0], links)
    depths = np.array([extents[layer, 1].max() for layer in layers])
    # Arrows that go far sideways need more room to turn in.
    gaps = np.zeros(len(layers))
    np.maximum.at(gaps, level_of[links[:, 1]], np.abs(np.diff(across[links])[:, 0]))
    along = np.cumsum(depths + _ALONG + np.minimum(0.1 * gaps, _ALONG)) - depths / 2
    return Layout(
        np.column_stack([across, along[level_of]]), extents, depths[level_of], routes, crossings
    )


def _levels(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """Each node's layer."""
    levels, waiting = {0: 0}, [0]
    for node in waiting:
        for source, target in arrows:
            if source == node and target not in levels:
                levels[target] = levels[node] + 2
                waiting.append(target)
    return [levels[node] for node in range(count)]


def _ordered(levels: np.ndarray, links: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Each layer's slots, in the order with the fewest crossings that sorting by neighbours finds.

    The first sweep leaves a tree without any, and its branches as they were given.
    """
    layers = [np.flatnonzero(levels == level) for level in range(levels.max() + 1)]
    ranks, (best, fewest) = np.zeros(len(levels)), (layers, np.inf)
    is_level = levels[links[:, :1]] == levels[links[:, 0]]
    for sweep in range(2 * _SWEEPS):
        way = 1 if sweep % 2 == 0 else -1
        anchors, movers = links.T[::way]
        for level in range(len(layers))[::way]:
            layer = layers[level]
            keys = _means(movers, ranks[anchors], ranks)[layer]
            layers[level] = layer = layer[np.argsort(keys, kind="stable")]
            ranks[layer] = (np.arange(len(layer)) + 0.5) / len(layer)
        above, below = (ranks[ends, None] - ranks[ends] for ends in links.T)
        if (crossings := (is_level & (above * below < 0)).sum()) < fewest:
            best, fewest = list(layers), crossings
    return best, int(fewest)


def _means(slots: np.ndarray, values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    counts, sums = (np.bincount(slots, weights, len(otherwise)) for weights in (None, values))
    return np.where(counts > 0, sums / np.maximum(counts, 1), otherwise)


def _spread(layers: list[np.ndarray], widths: np.ndarray, links: np.ndarray) -> np.ndarray:
    """[N] places across: each as near its neighbours' mean as order and room allow."""
    places, (slots, neighbours) = np.zeros(len(widths)), np.vstack([links, links[:, ::-1]]).T
    weights = np.maximum(np.bincount(slots, minlength=len(widths)), 1)
    rooms = widths + np.where(widths > 0, _ACROSS, 2 * _LANE)
    for layer in (layers + layers[::-1]) * 3 * _SWEEPS:
        wanted = _means(slots, places[neighbours], places)[layer]
        offsets = rooms[layer].cumsum() - rooms[layer] / 2
        places[layer] = isotonic_regression(wanted - offsets, weights=weights[layer]).x + offsets
    return places
