"""Turning a search into a certified policy.

The newest ancestors of the pool are cut from the history, their dangling links are pointed back
at the pool, and the closed graph is evaluated. A narrow window gives a small policy, whose cycles
can be worth far more than the backups so far. A wide one loses less where the new links are poor,
and takes fewer passes to evaluate.
"""

from collections.abc import Callable

import numpy as np

from jaxpomdp.model import Model
from jaxpomdp.policy.certificate import certified
from jaxpomdp.policy.evaluation import Evaluation, pass_work
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.solvers.pool import Pool

_LEAST_PASSES = 16
_LEAST_WORK = 0.1  # nominal seconds that any evaluation may take
_LARGE_GRAPH = 2000  # nodes


class Closer:
    def __init__(self, model: Model, pool: Pool, feeds_back: bool) -> None:
        self._model, self._pool, self._feeds_back = model, pool, feeds_back
        self._generations = 1.0  # the window, as a multiple of the pool
        self.work = 0.0  # nominal seconds of the last closing
        self.last_at = 0.0  # the pool's work by then
        self.last_claim = np.inf  # the pool's claim after it
        self.nodes = 0  # in the last graph
        self.fell_short = False  # the last graph lost value that a wider window may keep

    @property
    def _allowance(self) -> float:
        return max(_LEAST_WORK, 0.3 * self._pool.work)

    @property
    def window(self) -> int:
        """The most nodes in the next graph."""
        pool = self._pool
        window = min(self._generations * pool.count, pool.sizes.nodes)
        # The whole history has no new cycle, so a single pass evaluates it. On a large model that
        # can be far cheaper than settling a narrow window.
        whole = pass_work(pool.exact, 4 * pool.history.size, 0)
        narrow = _LEAST_PASSES * pass_work(pool.exact, int(window), pool.count)
        if narrow > max(whole, 2 * self._allowance) and pool.history.size <= pool.sizes.nodes:
            return pool.sizes.nodes
        return int(window)

    @property
    def expected_nodes(self) -> int:
        return min(self.window, self._pool.history.size)

    def close(
        self, tolerance: float, slack: float, must_end: Callable[[], bool]
    ) -> tuple[PolicyGraph, float]:
        """A policy and the reward that it guarantees.

        It may lose `slack`, or `tolerance` if it is large: a small graph is cheap to get right.
        """
        pool, exact, window = self._pool, self._model.exact, self.window
        tolerance *= min(1, window / _LARGE_GRAPH) ** 1.5
        cut, roots = pool.history.newest_ancestors(pool.nodes, window)
        graph = pool.relink(cut, roots)
        evaluation = Evaluation(exact, graph.vectors, graph.actions, graph.links)
        allowance = max(self._allowance, _LEAST_PASSES * evaluation.work_per_pass)
        is_whole = (cut.links >= 0).all()
        self.work, self.last_at, self.nodes = 0.0, pool.work, len(graph.actions)
        for _ in evaluation.passes(max(slack / 2, tolerance / 10) * (1 - exact.discount)):
            self.work += evaluation.work_per_pass
            if is_whole or self.work > allowance or must_end():
                break
        self.work += 3 * evaluation.work_per_pass  # for cutting, relinking and certifying
        policy, reward = certified(self._model, evaluation.vectors, graph.actions, graph.links)

        is_lossy = reward < pool.claim - max(slack, tolerance)
        self.fell_short = is_lossy and window <= self.nodes < pool.sizes.nodes
        if self.fell_short:
            self._generations *= 4
        elif not is_lossy:
            self._generations = max(1.0, min(self._generations, self.nodes / pool.count) / 2)
        if self._feeds_back and reward > pool.claim:
            pool.adopt(graph._replace(vectors=np.asarray(policy.vectors)), roots)
        self.last_claim = pool.claim
        return policy, reward
