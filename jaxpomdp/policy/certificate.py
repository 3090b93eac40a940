"""What a policy graph is guaranteed to earn, in float64 on the host.

If no vector exceeds its own backup by more than e, then by induction none exceeds its node's true
value by more than e / (1 - discount).
"""

import numpy as np

from jaxpomdp.errors import InputError
from jaxpomdp.model import Exact, Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.block_graph import BlockGraph, BlockVectors
from jaxpomdp.policy.graph import PolicyGraph, require_graph
from jaxpomdp.policy.nodes import Nodes, blank_links


def lower_to_truth(blocks: Blocks, nodes: Nodes) -> None:
    """Shift the vectors, in place, so that none exceeds its backup."""
    exact, vectors = blocks.exact, nodes.vectors
    vectors -= (nodes.residuals(blocks).max() + exact.rounding(vectors)) / (1 - exact.discount)


def wide_backup(exact: Exact, policy: BlockGraph, action: int, links: np.ndarray) -> np.ndarray:
    """[S]: the value in every state of an action, followed by its [Z] links."""
    future = np.einsum("zs,zs->s", policy.written_out(links), exact.likelihood[action])
    return exact.reward[action] + exact.discount * exact.pull(future, action)


def verify(model: Model, policy: PolicyGraph) -> float:
    """The least reward that `policy` earns from the model's start, or the most that it costs.

    Recomputed in float64, rounding included. The policy's vectors are only a guess: wrong ones
    weaken the guarantee and cannot make it false.
    """
    require_graph(model, policy)
    model.require_discounted()
    exact = model.exact
    blocks, nodes = by_block(model, policy)
    excess, rounding = nodes.residuals(blocks).max(), exact.rounding(nodes.vectors)
    if not isinstance(policy, BlockGraph):
        value = (nodes.vectors @ exact.start).max()
    else:
        stored = BlockVectors(*map(np.asarray, policy.stored))
        stored = stored._replace(narrow=nodes.vectors, wide=stored.wide.astype(np.float64))
        policy = BlockGraph(stored, np.asarray(policy.actions), np.asarray(policy.links), "reward")
        value = policy.value(exact.start)
        if not policy.sees_block:
            excess = max(excess, _excess_between_blocks(exact, policy))
            rounding = max(rounding, *(exact.rounding(np.asarray(part)) for part in stored[3:]))
    return model.sign * float(value - (excess + rounding) / (1 - exact.discount))


def by_block(model: Model, policy: PolicyGraph) -> tuple[Blocks, Nodes]:
    """The nodes that lie in blocks, provided that they are lawful and keep to their blocks."""
    if isinstance(policy, BlockGraph):
        vectors, homes = policy.stored.narrow, np.asarray(policy.stored.blocks, np.intp)
    else:
        vectors, homes = policy.vectors, np.zeros(len(policy.actions), np.intp)
    blocks, count = model.blocks(policy.layout), len(homes)
    actions, links = np.asarray(policy.actions, np.intp)[:count], blank_links(blocks, count)
    if not blocks.allowed[homes, actions].all():
        raise InputError("the policy takes an action where it is not allowed.")
    owners, branches = blocks.branches_of(homes, actions)
    cells = owners, blocks.branches.signals[branches]
    links[cells] = linked = np.asarray(policy.links)[cells]
    if linked.max() >= count or (homes[linked] != blocks.branches.targets[branches]).any():
        raise InputError("the policy links to a node of the wrong block.")
    return blocks, Nodes(np.asarray(vectors, np.float64), homes, actions, links)


def _excess_between_blocks(exact: Exact, policy: BlockGraph) -> float:
    """Of the wide vectors, and of the narrow ones outside their blocks."""
    narrow, _, _, elsewhere, wide = policy.stored
    least = min(narrow.min(), wide.min(), float(elsewhere))
    excess = float(elsewhere) - exact.reward.min() - exact.discount * least
    for node, vector in enumerate(wide, len(narrow)):
        backup = wide_backup(
            exact, policy, int(policy.actions[node]), np.asarray(policy.links[node])
        )
        excess = max(excess, (vector - backup).max())
    return excess
