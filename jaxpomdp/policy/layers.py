"""From a finite-horizon solver's layers of nodes to the policy that users get.

Layer k holds the nodes with k steps left, and its links number the nodes of layer k - 1.
"""

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Opening
from jaxpomdp.policy.block_graph import BlockGraph, BlockVectors
from jaxpomdp.policy.certificate import lawful_nodes
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.nodes import Nodes, blank_links
from jaxpomdp.policy.publishing import with_root
from jaxpomdp.policy.steps import Steps


def terminal_nodes(model: Model, blocks: Blocks) -> Nodes:
    """Layer 0: a node for each block, in order."""
    vectors = blocks.layout.cut(np.asarray(model.final_reward, np.float64))
    homes = np.arange(len(vectors))
    return Nodes(vectors, homes, blocks.allowed.argmax(axis=1), blank_links(blocks, len(homes)))


def backed_up(
    blocks: Blocks, below: Nodes, homes: np.ndarray, actions: np.ndarray, links: np.ndarray
) -> Nodes:
    """The nodes that make these choices, with their true vectors."""
    vectors = np.empty((len(homes), blocks.layout.width))
    for at in batches(len(homes), blocks.layout.width):
        vectors[at] = blocks.back_up(below.vectors, homes[at], actions[at], links[at])
    return Nodes(vectors, homes, actions, links)


def layers_of(steps: Steps, policy: HorizonPolicy) -> list[Nodes]:
    """A policy's nodes that lie in blocks, with their vectors worked out again."""
    layers = [terminal_nodes(steps.model, steps.blocks(1))]
    count, places = policy.graph.num_narrow, np.zeros(len(policy.actions), np.intp)
    ends = policy.layers[0][policy.layers[0] < count]
    places[ends] = policy.graph.homes[ends]
    for left in range(1, steps.horizon + 1):
        which = policy.layers[left][policy.layers[left] < count]
        _, homes, actions, links = lawful_nodes(steps.blocks(left), policy.graph, which)
        links = np.where(links < 0, links, places[np.maximum(links, 0)])
        layers.append(backed_up(steps.blocks(left), layers[-1], homes, actions, links))
        places[which] = np.arange(len(which))
    return layers


def guaranteed(steps: Steps, opening: Opening, layers: list[Nodes]) -> float:
    """With room for `verify` to round differently, so that it never reports less."""
    values, _ = layers[steps.left_at(opening)].best(opening.points)
    return opening.value(values) - 3 * steps.total_rounding


def published(steps: Steps, opening: Opening, layers: list[Nodes]) -> HorizonPolicy:
    layout, objective = steps.layout, steps.model.objective
    counts = [len(layer.actions) for layer in layers]
    firsts, left = np.cumsum([0, *counts]), np.arange(len(layers), dtype=np.int32).repeat(counts)
    vectors, homes, actions, links = map(np.concatenate, zip(*layers, strict=True))
    actions = actions.astype(np.int32)
    links = (np.maximum(links, 0) + firsts[np.maximum(left - 1, 0), None]).astype(np.int32)
    if layout.is_whole:
        return HorizonPolicy(PolicyGraph(vectors, actions, links, objective=objective), left)
    elsewhere, no_wide = np.array(steps.least.min()), np.empty((0, layout.num_states))
    stored = BlockVectors(vectors, homes.astype(np.int32), layout.states, elsewhere, no_wide)
    graph = BlockGraph(stored, actions, links, objective)
    if steps.model.observed is not None:
        return HorizonPolicy(graph, left)
    top = steps.left_at(opening)
    values, openers = layers[top].best(opening.points)
    graph = _with_blind_nodes(steps, graph)
    otherwise = np.asarray(graph.links[-1])
    graph = with_root(steps.model.exact, opening, graph, values, firsts[top] + openers, otherwise)
    wide = np.minimum(
        np.arange(len(graph.stored.wide)), steps.horizon
    )  # a root is in the top layer
    return HorizonPolicy(graph, np.concatenate([left, wide], dtype=np.int32))


def _with_blind_nodes(steps: Steps, graph: BlockGraph) -> BlockGraph:
    """One for each layer, from the last step back, for beliefs that lie in no one block."""
    exact, (count, signals) = steps.model.exact, graph.links.shape
    vectors, actions = [np.asarray(steps.model.final_reward)], [0]
    for _ in range(steps.horizon):
        options = exact.q_values(vectors[-1])
        actions.append(int(options.mean(axis=1).argmax()))
        vectors.append(options[actions[-1]].copy())
    links = [np.full(signals, count + max(left - 1, 0)) for left in range(steps.horizon + 1)]
    return graph.with_wide(vectors, actions, links)
