"""The upper bound of a discounted search: points whose arcs lead back among themselves."""

import itertools

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact
from jaxpomdp.model.blocks import Blocks, Opening
from jaxpomdp.solvers.anchors import Roots
from jaxpomdp.solvers.lookahead import Lookahead
from jaxpomdp.solvers.sizes import Sizes


def backup_rounding(exact: Exact, ceiling: np.ndarray) -> float:
    """A bound on the error of backing up one point, under this [A, S] ceiling."""
    least, most = np.divide(exact.reward_range, 1 - exact.discount)
    return exact.rounding(np.array([least, most, ceiling.max()]))


class Upper(Lookahead):
    def __init__(self, blocks: Blocks, opening: Opening, sizes: Sizes, ceiling: Ceiling) -> None:
        exact = blocks.exact
        self.least = exact.reward_range[0] / (1 - exact.discount)
        rounding = backup_rounding(exact, ceiling.q_values)
        super().__init__(blocks, sizes, ceiling, rounding, sizes.trials + len(opening.points))
        self.roots = Roots(self, opening)

    @property
    def at_start(self) -> float:
        return self.roots.at_start

    @property
    def resolution(self) -> float:
        """The gap that rounding the points can leave."""
        exact = self.blocks.exact
        spread = self.roots.saving + exact.reward_scale
        return np.finfo(self._sizes.dtype).eps * spread / (1 - exact.discount)

    def settle(self, work: float, tolerance: float, guess: np.ndarray | None = None) -> None:
        """Iterate all the backups at once, for about `work` nominal seconds."""
        discount, best = self.blocks.exact.discount, self.points.values.copy()
        # A point's entries are rounded, so shares can add up to a little over 1.
        contraction = discount * (
            1 + 2 * float(np.finfo(self._sizes.dtype).eps) + self.weights.shape[1] * 1e-15
        )
        steps = iterates(
            self.backup_of_all, best.copy() if guess is None else guess, tolerance * (1 - discount)
        )
        for step in itertools.islice(steps, int(work / self.sweep_work) if contraction < 1 else 0):
            excess = contraction * max(step.most, 0) / (1 - contraction)
            np.minimum(best, step.image + excess, out=best)
        self.points.values[:] = best
