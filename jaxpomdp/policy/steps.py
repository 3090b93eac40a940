"""A finite-horizon model, counted by the steps that are left."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxpomdp.model import Exact, Model
from jaxpomdp.model.blocks import Blocks, Layout, Opening


class Steps:
    def __init__(self, model: Model, layout: Layout) -> None:
        assert model.horizon is not None
        self.model, self.layout, self.horizon = model, layout, model.horizon
        self._blocks: dict[Model, Blocks] = {}

    def stage(self, left: int) -> Model:
        """The tables of the decision that has this many steps left; for 0, of the last one."""
        return self.model.at(self.horizon - max(left, 1))

    def exact(self, left: int) -> Exact:
        return self.stage(left).exact

    def blocks(self, left: int) -> Blocks:
        if (stage := self.stage(left)) not in self._blocks:
            self._blocks[stage] = stage.blocks(self.layout)
        return self._blocks[stage]

    def left_at(self, opening: Opening) -> int:
        """The steps left at the opening's points."""
        return self.horizon - (opening.signals is not None)

    @functools.cached_property
    def _ranges(self) -> np.ndarray:
        """[H + 1, 3]: the least and the most that any policy earns, and a backup's rounding."""
        final = np.asarray(self.model.final_reward)
        rows = [np.array([final.min(), final.max(), self.exact(0).rounding(final, lawful=True)])]
        for left in range(1, self.horizon + 1):
            exact = self.exact(left)
            least, most = np.add(exact.lawful_range, exact.discount * rows[-1][:2])
            rounding = exact.rounding(np.array([least, most, *rows[-1][:2]]), lawful=True)
            rows.append(np.array([least - rounding, most + rounding, rounding]))
        return np.stack(rows)

    @property
    def least(self) -> np.ndarray:
        """[H + 1] below what any policy earns from any state."""
        return self._ranges[:, 0]

    @property
    def roundings(self) -> np.ndarray:
        """[H + 1] bounds on the float64 error of one backup, or of a mean at a belief."""
        return self._ranges[:, 2]

    @functools.cached_property
    def total_rounding(self) -> float:
        """What all the backups, and the mean at the start, can be off by together."""
        weights = self.exact(0).discount ** np.arange(self.horizon + 1)
        roundings = self.roundings
        if self.model.observed is None and not self.layout.is_whole:
            # Outside its block, every layer's vectors hold the least value of any layer.
            roundings = roundings + self.exact(0).rounding(self.least)
        return float(roundings[::-1] @ weights + roundings[-1])

    def state_q_values(self) -> Iterator[np.ndarray]:
        """[A, S] of the fully observed problem, from one step left to the horizon. An action that
        is not allowed has -inf."""
        values, allowed = np.asarray(self.model.final_reward), self.model.allowed
        for left in range(1, self.horizon + 1):
            q_values = self.exact(left).q_values(values)
            if allowed is not None:
                q_values = np.where(allowed, q_values, -np.inf)
            yield q_values
            values = q_values.max(axis=0)
