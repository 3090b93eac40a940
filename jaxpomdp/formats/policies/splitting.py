"""A graph over all states as one by observed state, which is how it can be verified.

A node of the file may be used in several observed states, and then becomes a node in each.
"""

import numpy as np

from jaxpomdp.errors import InputError
from jaxpomdp.formats.policies.block_vectors import by_observed_state
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.block_graph import BlockGraph
from jaxpomdp.policy.graph import PolicyGraph


def split(model: Model, graph: PolicyGraph) -> BlockGraph:
    """The pairs of node and observed state that can be reached. A link to an action that is not
    allowed there, which solvers leave where it has no chance, goes to the best node that is."""
    blocks, actions, links = model.blocks(), np.asarray(graph.actions), np.asarray(graph.links)
    layout, branches = blocks.layout, blocks.branches
    vectors = np.asarray(graph.vectors)
    pieces, is_lawful = layout.cut(vectors), blocks.allowed.T[actions]  # [K, X]
    for state in layout.states[~is_lawful.any(axis=0), 0][:1]:
        raise InputError(f"no action of the policy is allowed in {model.states.describe(state)}.")
    entries = _entries(blocks, pieces, is_lawful)

    def following(nodes: np.ndarray, homes: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each link of these pairs: whose it is, its signal, and the pair that it leads to."""
        owners, along = blocks.branches_of(homes, actions[nodes])
        signals, reached = branches.signals[along], branches.targets[along]
        linked = links[nodes[owners], signals]
        return (
            owners,
            signals,
            np.where(is_lawful[linked, reached], linked, entries[reached]),
            reached,
        )

    # A vector that was written out from one observed state is level with its least elsewhere.
    rises = layout.cut(vectors > vectors.min(axis=1, keepdims=True)).any(axis=2)
    is_kept = rises & is_lawful & (rises.sum(axis=1, keepdims=True) == 1)
    is_kept[entries, np.arange(layout.count)] = True
    frontier = np.flatnonzero(is_kept)
    while frontier.size:
        pairs = np.ravel_multi_index(
            following(*np.divmod(frontier, layout.count))[2:], is_kept.shape
        )
        frontier = np.unique(pairs[~is_kept.flat[pairs]])
        is_kept.flat[frontier] = True

    nodes, homes = is_kept.nonzero()
    owners, signals, linked, reached = following(nodes, homes)
    own = np.arange(len(nodes), dtype=np.int32)[:, None].repeat(model.num_signals, axis=1)
    own[owners, signals] = (is_kept.cumsum() - 1).reshape(is_kept.shape)[linked, reached]
    stored = by_observed_state(layout, pieces[nodes, homes], homes.astype(np.int32))
    return BlockGraph(stored, actions[nodes], own, model.objective)


def _entries(blocks: Blocks, pieces: np.ndarray, is_lawful: np.ndarray) -> np.ndarray:
    """[X] the best node at the start given each observed state, or else at a uniform belief."""
    starts = blocks.layout.cut(blocks.exact.start)
    beliefs = np.where(starts.any(axis=1, keepdims=True), starts, 1)
    return np.where(is_lawful, np.einsum("kxw,xw->kx", pieces, beliefs), -np.inf).argmax(axis=0)
