"""The start belief, as beliefs that each lie in one block."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.model.blocks.layout import Layout, Points
from jaxpomdp.model.exact import Exact


class Opening(NamedTuple):
    """The value at the start is that of the best option: its reward, plus its points' values.

    A start inside one block, or whose block is seen, has one option. Any other has one for each
    first action, since adding up its blocks' values would assume that the block is known.
    """

    points: Points  # [N] beliefs
    weights: np.ndarray  # [N] discounted chances
    options: np.ndarray  # [N]
    rewards: np.ndarray  # [options]
    signals: np.ndarray | None  # [N] where the options are first actions

    @classmethod
    def of(cls, exact: Exact, layout: Layout) -> "Opening":
        _, pieces = layout.pieces(exact.start[None])
        is_inside = len(pieces) == 1 and (layout.homes[0][exact.start > 0] >= 0).all()
        if is_inside or exact.observed is not None:
            weights = pieces.weights.sum(axis=1)
            return cls(pieces.normalised(), weights, 0 * pieces.blocks, np.zeros(1), None)
        signals, parts = zip(
            *(
                layout.pieces(likelihood * (exact.start @ move))
                for move, likelihood in zip(exact.moves, exact.likelihood, strict=True)
            ),
            strict=True,
        )
        pieces = Points.joined(parts)
        return cls(
            pieces.normalised(),
            exact.discount * pieces.weights.sum(axis=1),
            np.arange(len(parts)).repeat([len(part) for part in parts]),
            exact.reward @ exact.start,
            np.concatenate(signals),
        )

    def option_values(self, values: np.ndarray) -> np.ndarray:
        """From the [N] values of the points."""
        return self.rewards + np.bincount(self.options, self.weights * values, len(self.rewards))

    def value(self, values: np.ndarray) -> float:
        return float(self.option_values(values).max())

    def first_choice(
        self, values: np.ndarray, nodes: np.ndarray, otherwise: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """The best first action and its [Z] links, given the points' [N] values and nodes."""
        assert self.signals is not None
        action = int(self.option_values(values).argmax())
        links, follows = otherwise.copy(), self.options == action
        links[self.signals[follows]] = nodes[follows]
        return action, links
