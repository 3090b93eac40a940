"""The optimistic side of a solve: the ceiling's stages first, and then trials."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxpomdp.bounds import Bound
from jaxpomdp.bounds.ceiling import Ceiling, Stage
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.solvers.checkpoints import SavedPoints
from jaxpomdp.solvers.methods import sweep
from jaxpomdp.solvers.trials import run_trials
from jaxpomdp.solvers.upper import Upper
from jaxpomdp.solvers.walker import Walker

_CEILING_ALONE = 1.0  # nominal seconds for which trials wait on a better ceiling
_MDP_WORK = 1.5  # nominal seconds, or these many steps if they take longer
_MDP_STEPS = 100
_SETTLING_SHARE = 0.25  # of the trials' work
_TRIALS_DEMAND = 0.1  # of the whole demand for vectors


class Tightener:
    """Work is in nominal seconds. `at_start` never rises."""

    def __init__(
        self,
        model: Model,
        blocks: Blocks,
        memory: float,
        must_end: Callable[[float], bool],  # given the work of the step to come
        saved: SavedPoints | None,
    ) -> None:
        self._model, self._must_end, self._saved = model, must_end, saved
        self.ceiling = Ceiling(model.exact)
        # TIB is dense over all states, and adds little to trials that work by block.
        last: Stage = "tib" if blocks.layout.is_whole else "fib"
        self._steps = self.ceiling.steps(last, 1e-5 * model.exact.reward_scale, memory)
        self._next_step = next(self._steps)
        self._ceiling_work = self._trial_work = 0.0
        self._searched = np.inf  # the trials' bound at the start
        self.upper: Upper | None = None
        self._pruned_at = 256  # points
        self._offered: tuple[float, Any] = np.inf, None

    @property
    def at_start(self) -> float:
        return min(self.ceiling.at_start, self._searched, self._offered[0])

    @property
    def work(self) -> float:
        return self._ceiling_work + self._trial_work

    def bound(self) -> Bound:
        """As it stands; later work does not change it."""
        sawtooth = self.upper.snapshot() if self.upper else None
        return Bound(self._model, copy.copy(self.ceiling), sawtooth, self._offered[1])

    def offer(self, at_start: float, bound: Any) -> None:
        """Another search's best so far, with its `at` for other beliefs."""
        self._offered = at_start, bound

    def points(self) -> SavedPoints | None:
        return self._saved or (SavedPoints.of(self.upper) if self.upper else None)

    def settle_mdp(self) -> None:
        """QMDP also guides the episodes, so this work is not counted."""
        for _ in range(max(_MDP_STEPS, int(_MDP_WORK / self._next_step))):
            if self.ceiling.stage != "qmdp" or self._must_end(self._next_step):
                return
            self._next_step = next(self._steps, np.inf)

    def lower_ceiling(self, total: float) -> None:
        """Until `work` reaches `total`."""
        while self.work + self._next_step < total and not self._must_end(self._next_step):
            self._ceiling_work += self._next_step
            self._next_step = next(self._steps, np.inf)

    def advance(self, total: float, walker: Walker, target: float) -> Iterator[None]:
        """As `lower_ceiling`, with trials that aim at a gap of `target`. Pauses between steps."""
        if self._ceiling_work < max(_CEILING_ALONE, self._trial_work / 2):
            self.lower_ceiling(total)
        if self._ceiling_work + self._next_step < _CEILING_ALONE:
            return
        while self.work < total and not self._must_end(0):
            pool = walker.pool
            gap = self.at_start - pool.claim
            if (
                self.upper
                and pool.sizes.dtype == np.float32
                and target < gap < self.upper.resolution
            ):
                pool.use_float64()
                self.upper, self._pruned_at = None, 256
            upper = self.upper = self.upper or Upper(
                pool.blocks, pool.opening, pool.sizes, self.ceiling
            )
            before = upper.work + pool.work
            layers = self._tighten(upper, walker, target, total - self.work)
            yield
            weight = _TRIALS_DEMAND / sum(map(len, layers))
            for nodes in layers:
                yield from sweep(walker, upper.beliefs(nodes), weight, pool.sizes.widest)
            self._trial_work += upper.work + pool.work - before

    def _tighten(
        self, upper: Upper, walker: Walker, target: float, credit: float
    ) -> list[np.ndarray]:
        pool, began = walker.pool, upper.work
        if self._saved and self._saved.restore(upper, self._must_end):
            self._saved, self._pruned_at = None, 0
        last = upper.work + max(2 * credit, 0.2 * (self.work + pool.work))
        layers = run_trials(
            upper, pool, walker.rng, target, lambda: upper.work > last or self._must_end(0)
        )
        if not self._must_end(0):
            gap = max(upper.at_start - pool.claim, target)
            upper.settle(_SETTLING_SHARE * (upper.work - began), 1e-3 * gap)
        if upper.points.size > 2 * self._pruned_at and not self._must_end(0.05 * self._trial_work):
            upper.prune()
            self._pruned_at = max(upper.points.size, 256)
        self._searched = min(self._searched, upper.at_start)
        return layers
