"""From a finite-horizon solver's layers of nodes to the policy that users get.

Layer k holds the nodes with k steps left, and its links number the nodes of layer k - 1.
"""

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Opening
from jaxpomdp.policy.block_graph import BlockGraph, BlockVectors
from jaxpomdp.policy.certificate import lawful_nodes, wide_backup
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.nodes import Nodes, blank_links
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
    policy = HorizonPolicy(BlockGraph(stored, actions, links, objective), left)
    if steps.model.observed is not None:
        return policy
    top = steps.left_at(opening)
    values, openers = layers[top].best(opening.points)
    return _with_wide_nodes(steps, opening, stored, policy, values, firsts[top] + openers)


def _with_wide_nodes(
    steps: Steps,
    opening: Opening,
    stored: BlockVectors,
    narrow: HorizonPolicy,
    values: np.ndarray,  # [N] at the opening's points
    openers: np.ndarray,  # [N] the nodes that have them
) -> HorizonPolicy:
    """Adds a blind node to each layer, and one for a start that lies in no one block."""
    exact, (count, signals) = steps.model.exact, narrow.links.shape
    wide, actions, left = [np.asarray(steps.model.final_reward)], [0], [*range(steps.horizon + 1)]
    for _ in range(steps.horizon):
        options = exact.q_values(wide[-1])
        actions.append(int(options.mean(axis=1).argmax()))
        wide.append(options[actions[-1]].copy())
    links = [np.full(signals, count + max(k - 1, 0)) for k in left]

    def joined() -> BlockGraph:
        return BlockGraph(
            stored._replace(wide=np.stack(wide)),
            np.concatenate([narrow.actions, actions], dtype=np.int32),
            np.concatenate([narrow.links, links], dtype=np.int32),
            narrow.objective,
        )

    if opening.signals is not None:
        action, root = opening.first_choice(values, openers, links[-1])
        wide.append(wide_backup(exact, joined(), action, root))
        actions.append(action)
        links.append(root)
        left.append(steps.horizon)
    return HorizonPolicy(joined(), np.concatenate([narrow.steps_left, left], dtype=np.int32))
