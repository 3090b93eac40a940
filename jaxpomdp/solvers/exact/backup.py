"""The exact backup, by incremental pruning (Cassandra, Littman and Zhang, 1997)."""

import math
from collections.abc import Sequence

import numpy as np

from jaxpomdp.model.blocks import IMPOSSIBLE, Blocks
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.exact.budget import Budget
from jaxpomdp.solvers.exact.envelopes import Envelope, block_sizes
from jaxpomdp.solvers.exact.plans import Plans
from jaxpomdp.solvers.exact.pruning import MOST_LOSS, prune

_FEW = 400  # sums, which are cheaper to carry along than to prune
_WITNESSES_PER_VECTOR = 8  # in memory


def finest_tolerance(blocks: Blocks, vectors: np.ndarray) -> float:
    """Below this, pruning would keep vectors that differ by rounding alone."""
    return max(2 * blocks.exact.rounding(vectors), 1e-150)


def loss_per_tolerance(blocks: Blocks) -> float:
    """The most that a backup loses: a plan meets two prunings for each signal."""
    return 2 * MOST_LOSS * blocks.num_signals


class Backup:
    """Remembers the witnesses of each pruning, which find most of its vectors the next time."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._witnesses: dict[tuple, np.ndarray] = {}
        self._tolerance = 0.0

    def __call__(self, blocks: Blocks, old: Envelope, allowance: float) -> tuple[Envelope, float]:
        """The next envelope, whose links number the old one's nodes, and the most by which it
        falls short of the true backup: about `allowance` at most, rounding included."""
        layout, budget, held = blocks.layout, self._budget, self._budget.held
        self._tolerance = max(
            allowance / loss_per_tolerance(blocks), finest_tolerance(blocks, old.nodes.vectors)
        )
        firsts, found, loss = old.firsts(layout), [], 0.0
        budget.held += sum(map(len, self._witnesses.values())) // _WITNESSES_PER_VECTOR
        try:
            for block, size in enumerate(block_sizes(layout)):
                before = budget.held
                plans, lost = self._block(blocks, old, firsts, block, size)
                found.append(plans)
                loss, budget.held = max(loss, lost), before + plans.size
        finally:
            budget.held = held
        homes = np.arange(layout.count).repeat([plans.size for plans in found])
        vectors, witnesses = np.zeros((2, len(homes), layout.width))
        is_real = layout.states[homes] >= 0
        vectors[is_real] = np.concatenate([plans.vectors.ravel() for plans in found])
        witnesses[is_real] = np.concatenate([plans.hints.ravel() for plans in found])
        choices = np.concatenate([plans.choices for plans in found])
        nodes = Nodes(vectors, homes, choices[:, 0].astype(np.intp), choices[:, 1:])
        return Envelope(nodes, witnesses), loss + 2 * blocks.exact.rounding(old.nodes.vectors)

    def _block(
        self, blocks: Blocks, old: Envelope, firsts: list[int], block: int, size: int
    ) -> tuple[Plans, float]:
        """Each action's last sum is pruned along with all the others, since few of it survive."""
        terms, loss = [], 0.0
        for action in np.flatnonzero(blocks.allowed[block]).tolist():
            choices = np.full((1, 1 + blocks.num_signals), IMPOSSIBLE, np.int32)
            choices[0, 0] = action
            reward = Plans(blocks.reward[action, block, None, :size], choices, np.zeros((1, size)))
            _, branches = blocks.branches_of(np.array([block]), np.array([action]))
            targets = blocks.branches.targets[branches].tolist()
            spans = [slice(firsts[target], firsts[target + 1]) for target in targets]
            self._budget.require_room(sum(span.stop - span.start for span in spans))
            parts = [
                _projected(blocks, old, span, branch, size)
                for span, branch in zip(spans, branches, strict=True)
            ]
            left, right, lost = self._all_but_last((block, action), reward, parts)
            terms.append((left, right))
            loss = max(loss, lost)
            self._budget.held += left.size + right.size
            self._budget.spend(1e-4 * len(parts))
        plans, lost = self._pruned(
            (block,), terms, old.witnesses[firsts[block] : firsts[block + 1], :size]
        )
        return plans, loss + lost

    def _all_but_last(
        self, key: tuple, total: Plans, parts: list[Plans]
    ) -> tuple[Plans, Plans, float]:
        """Adds the parts to `total`, smallest first. Returns that, the last part, and the loss."""
        loss = 0.0
        if len(parts) > 1 and math.prod(part.size for part in parts) > _FEW:
            for index, part in enumerate(parts):
                if part.size > 1:
                    terms = [(part, part.nothing())]
                    parts[index], lost = self._pruned((*key, "part", index), terms, part.hints)
                    loss += lost
        parts.sort(key=lambda part: part.size)
        for index, part in enumerate(parts[:-1]):
            if total.size == 1 or total.size * part.size * parts[index + 1].size <= _FEW:
                total = total.plus(part)
            else:
                seeds = np.concatenate([total.hints, part.hints])
                total, lost = self._pruned((*key, "sum", index), [(total, part)], seeds)
                loss += lost
        return total, parts[-1], loss

    def _pruned(
        self, key: tuple, terms: Sequence[tuple[Plans, Plans]], seeds: np.ndarray
    ) -> tuple[Plans, float]:
        plans, loss = prune(terms, self._witnesses.get(key, seeds), self._tolerance, self._budget)
        self._witnesses[key] = plans.hints
        return plans, loss


def _projected(blocks: Blocks, old: Envelope, span: slice, branch: int, size: int) -> Plans:
    """What each of a span of nodes adds to a plan that links to it along this branch."""
    branches, count = blocks.branches, span.stop - span.start
    seen = old.nodes.vectors[span] * branches.likelihood[branches.rows[branch]]
    vectors = blocks.edges.pull(seen, np.full(count, branches.edges[branch]))
    choices = np.full((count, 1 + blocks.num_signals), IMPOSSIBLE, np.int32)
    choices[:, 1 + branches.signals[branch]] = np.arange(span.start, span.stop)
    return Plans(blocks.exact.discount * vectors[:, :size], choices, old.witnesses[span, :size])
