"""From nodes whose vectors are true, to the policy that users get and the reward it guarantees."""

import numpy as np

from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Opening
from jaxpomdp.policy.block_graph import BlockGraph, BlockVectors
from jaxpomdp.policy.certificate import wide_backup
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import Nodes


class Publisher:
    def __init__(self, model: Model, blocks: Blocks, blind: dict[int, np.ndarray]) -> None:
        """`blind` has true [S] values of repeating some actions, for beliefs in no one block."""
        self._model, self._blocks, self._blind = model, blocks, blind
        self.opening = Opening.of(model.exact, blocks.layout)

    def __call__(self, nodes: Nodes) -> tuple[PolicyGraph, float]:
        """The nodes' vectors are taken over."""
        exact, layout, objective = self._model.exact, self._blocks.layout, self._model.objective
        count, actions = len(nodes.actions), nodes.actions.astype(np.int32)
        links = np.where(nodes.links < 0, np.arange(count)[:, None], nodes.links).astype(np.int32)
        floor = exact.reward.min() / (1 - exact.discount)
        vectors = np.maximum(nodes.vectors, floor, out=nodes.vectors)
        values, firsts = nodes.best(self.opening.points)
        reward, rounding = self.opening.value(values), exact.rounding(vectors)
        if layout.is_whole:
            policy = PolicyGraph(vectors, actions, links, objective=objective)
        else:
            no_wide = np.empty((0, layout.num_states))
            blocks = nodes.blocks.astype(np.int32)
            stored = BlockVectors(vectors, blocks, layout.states, np.array(floor), no_wide)
            policy = BlockGraph(stored, actions, links, objective)
            if exact.observed is None:
                policy = self._with_wide_nodes(policy, values, firsts)
                reward = self._model.sign * float(policy.value(exact.start))
                rounding = max(rounding, exact.rounding(np.array(floor)))
        # Leaves room for `verify` to round differently, so that it never reports less than this.
        return policy, reward - 3 * rounding / (1 - exact.discount)

    def _with_wide_nodes(
        self, policy: BlockGraph, values: np.ndarray, firsts: np.ndarray
    ) -> BlockGraph:
        """Adds the blind nodes, and one for a start that lies in no one block."""
        opening, count = self.opening, len(policy.actions)
        actions = list(self._blind)
        wide = [np.maximum(vector, policy.stored.elsewhere) for vector in self._blind.values()]
        links = [np.full(policy.links.shape[1], count + node) for node in range(len(wide))]

        def joined() -> BlockGraph:
            return BlockGraph(
                policy.stored._replace(wide=np.stack(wide)),
                np.concatenate([policy.actions, actions], dtype=np.int32),
                np.concatenate([policy.links, links], dtype=np.int32),
                policy.objective,
            )

        if opening.signals is not None:
            action, root = opening.first_choice(values, firsts, links[0])
            wide.append(wide_backup(self._model.exact, joined(), action, root))
            actions.append(action)
            links.append(root)
        return joined()
