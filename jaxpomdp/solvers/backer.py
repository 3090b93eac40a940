"""Point-based backups by block. A shelf scores every successor, and the best ones give links."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model.blocks import Blocks, Points
from jaxpomdp.policy.nodes import blank_links
from jaxpomdp.solvers.scan import aligned_zeros
from jaxpomdp.solvers.shelf import Shelf, products
from jaxpomdp.solvers.sizes import Sizes


class Choices(NamedTuple):
    """The best action at N beliefs, and the best slot after each signal."""

    actions: np.ndarray  # [N]
    links: np.ndarray  # [N, Z] IMPOSSIBLE where the belief rules the signal out
    gains: np.ndarray  # [N] roughly, over the best slot now
    holders: np.ndarray  # [N] that slot


class Backer:
    """Takes float64 in the model's units. On the shelf, values are centred and scaled."""

    def __init__(self, blocks: Blocks, sizes: Sizes) -> None:
        self._blocks, width = blocks, blocks.layout.width
        used, self._factor_of = np.unique(blocks.branches.rows, return_inverse=True)
        self._no_factor = len(used)
        factors = aligned_zeros((len(used) + 1, width), sizes.dtype)
        for batch in batches(len(used), width):
            factors[batch] = blocks.branches.likelihood[used[batch]]
        factors[-1] = 1
        self.shelf = Shelf(products, *sizes.scoring, (sizes.slots, width), sizes.dtype, factors)
        self._scale, self._offset = blocks.exact.reward_scale or 1.0, 0.0
        self._defaults = np.full(len(used), -1, np.int32)

    def clear(self, centre: float) -> None:
        """Empty the slots; the vectors to come have values near `centre`."""
        self.shelf.clear()
        self._offset = centre
        self._defaults[:] = -1

    def append(self, vectors: np.ndarray, blocks: np.ndarray) -> None:
        for batch in batches(len(vectors), vectors.shape[1], 1 << 21):
            scaled = (vectors[batch] - self._offset) / self._scale
            self.shelf.append(np.clip(scaled, -1e30, 1e30, out=scaled), blocks[batch])

    def values(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """Roughly, the best value at each point, and the slot that has it."""
        factors = np.full(len(points), self._no_factor)
        scores, slots = self.shelf.best(points.weights, points.blocks, None, factors)
        return scores * self._scale + self._offset * points.weights.sum(axis=1), slots

    def select(self, points: Points) -> Choices:
        blocks, count, discount = self._blocks, len(points), self._blocks.exact.discount
        which, actions = blocks.allowed[points.blocks].nonzero()
        predicted, pairs, sources, branches = blocks.forecast(points, which, actions)
        scores, slots = self.shelf.best(
            predicted,
            np.concatenate([blocks.branches.targets[branches], points.blocks]),
            np.concatenate([sources, np.arange(count)]),
            np.concatenate([self._factor_of[branches], np.full(count, self._no_factor)]),
        )
        q_values = blocks.rewards(points) - (1 - discount) * self._offset
        q_values[which, actions] += (
            discount * self._scale * np.bincount(pairs, scores[:-count], len(which))
        )
        best = q_values.argmax(axis=1)
        taken = (actions == best[which])[pairs].nonzero()[0]
        links = blank_links(blocks, count)
        links[which[pairs[taken]], blocks.branches.signals[branches[taken]]] = slots[taken]
        gains = q_values.max(axis=1) - self._scale * scores[-count:]
        return Choices(best, links, gains, slots[-count:])

    def complete(self, homes: np.ndarray, actions: np.ndarray, links: np.ndarray) -> None:
        """Link each signal that a belief ruled out to the slot that suits its likelihood alone,
        which makes the new vector useful at other beliefs too."""
        blocks = self._blocks
        owners, branches = blocks.branches_of(homes, actions)
        is_open = links[owners, blocks.branches.signals[branches]] < 0
        owners, branches = owners[is_open], branches[is_open]
        factors = self._factor_of[branches]
        if (unknown := self._defaults[factors] < 0).any():
            asked, firsts = np.unique(factors[unknown], return_index=True)
            ones = np.ones((1, blocks.layout.width))
            targets = blocks.branches.targets[branches[unknown]]
            _, self._defaults[asked] = self.shelf.best(ones, targets[firsts], 0 * asked, asked)
        links[owners, blocks.branches.signals[branches]] = self._defaults[factors]
