"""A graph whose nodes cover every state, such as an imported one, on a model with observed states.

Each node becomes one for every observed state that it can be used in.
"""

import numpy as np

from jaxpomdp.errors import InputError
from jaxpomdp.explain.course import Course
from jaxpomdp.explain.flows import Entry, explored
from jaxpomdp.explain.graphs import Graph, trimmed
from jaxpomdp.explain.unrolling import best_allowed
from jaxpomdp.model.blocks import Points
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import Nodes, blank_links


def split(course: Course, policy: PolicyGraph) -> Graph:
    """It starts at the best node for the observed state that is seen first."""
    blocks, count, opening = course.blocks(1), course.layout.count, course.opening
    actions, links = np.asarray(policy.actions, np.intp), np.asarray(policy.links, np.intp)
    unlawful = InputError("the policy takes an action where it is not allowed.")
    # A link that is never followed may lead to any node, so each block needs a lawful one.
    _, spares = best_allowed(course, policy, Points(np.arange(count), course.is_real * 1.0))
    if (spares < 0).any():
        raise unlawful

    def successors(pairs: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
        """Of [N] node x X + block: the cells of their links, the pairs there, and their fitness."""
        sources, homes = np.divmod(pairs, count)
        owners, branches = blocks.branches_of(homes, actions[sources])
        signals, targets = blocks.branches.signals[branches], blocks.branches.targets[branches]
        linked = links[sources[owners], signals]
        is_lawful = blocks.allowed[targets, actions[linked]]
        reached = np.where(is_lawful, linked, spares[targets]) * count + targets
        return (owners, signals), reached, is_lawful

    roots = best_allowed(course, policy, opening.points)[1] * count + opening.points.blocks
    pairs = frontier = np.union1d(roots, spares * count + np.arange(count))
    while frontier.size:
        frontier = np.setdiff1d(successors(frontier)[1], pairs)
        pairs = np.union1d(pairs, frontier)
    (sources, homes), (cells, reached, is_lawful) = np.divmod(pairs, count), successors(pairs)
    vectors = np.asarray(policy.vectors[sources[:, None], course.layout.states[homes]], float)
    nodes = Nodes(vectors, homes, actions[sources], blank_links(blocks, len(pairs)))
    nodes.links[cells] = pairs.searchsorted(reached)
    levels, entry = np.ones_like(pairs), Entry(0, pairs.searchsorted(roots))
    if not is_lawful.all() and explored(course, nodes, levels, entry).live[cells][~is_lawful].any():
        raise unlawful
    return trimmed(course, nodes, levels, entry)
