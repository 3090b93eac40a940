"""Turning a search into a certified policy.

The newest ancestors of the pool are cut from the history, their dangling links are pointed back
at the pool, and the closed graph is evaluated. A narrow window gives a small policy, whose cycles
can be worth far more than the backups so far. A wide one loses less where the new links are poor,
and takes fewer passes to evaluate.
"""

from collections.abc import Callable

import numpy as np

from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.policy.evaluation import Evaluation, pass_work
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import FORGOTTEN, Nodes
from jaxpomdp.policy.publishing import Publisher
from jaxpomdp.solvers.pool import Pool

_LEAST_PASSES = 16
_LEAST_WORK = 0.1  # nominal seconds that any evaluation may take
_LARGE_GRAPH = 2000  # nodes


class Closer:
    def __init__(self, publish: Publisher, pool: Pool, feeds_back: bool) -> None:
        self._publish, self.pool, self._feeds_back = publish, pool, feeds_back
        self._generations = 1.0  # the window, as a multiple of the pool
        self.work = 0.0  # nominal seconds of the last closing
        self.last_at = 0.0  # the pool's work by then
        self.last_claim = np.inf  # the pool's claim after it
        self.nodes = 0  # in the last graph
        self._narrow_work = 0.0  # of the last closing that made new cycles
        self._cycles_idle_until = 0.0  # the pool's work, where those gained nothing
        self.fell_short = False  # the last graph lost value that a wider window may keep

    @property
    def _allowance(self) -> float:
        return max(_LEAST_WORK, 0.3 * self.pool.work)

    @property
    def window(self) -> int:
        """The most nodes in the next graph."""
        pool = self.pool
        window = min(self._generations * pool.count, pool.sizes.nodes)
        # The whole history has no new cycle, so it needs no evaluation. On a large model that
        # can be far cheaper than settling a narrow window.
        whole = pass_work(pool.blocks, 4 * pool.history.size, 0)
        narrow = _LEAST_PASSES * pass_work(pool.blocks, int(window), pool.count)
        is_dear = narrow > max(whole, 2 * self._allowance)
        is_idle = pool.work < self._cycles_idle_until and self._narrow_work > whole / 2
        if (is_dear or is_idle) and pool.history.size <= pool.sizes.nodes:
            return pool.sizes.nodes
        return int(window)

    @property
    def expected_nodes(self) -> int:
        return min(self.window, self.pool.history.size)

    def close(
        self, tolerance: float, slack: float, must_end: Callable[[], bool]
    ) -> tuple[PolicyGraph, float]:
        """A policy and the reward that it guarantees.

        It may lose `slack`, or `tolerance` if it is large: a small graph is cheap to get right.
        """
        pool, window = self.pool, self.window
        tolerance *= min(1, window / _LARGE_GRAPH) ** 1.5
        places = pool.history.newest_ancestors(pool.nodes, window)
        graph, roots = pool.history.cut(places), places.searchsorted(pool.nodes)
        is_whole = not (graph.links == FORGOTTEN).any()
        pool.relink(graph, places, roots)
        self.work, self.last_at, self.nodes = 0.0, pool.work, len(graph.actions)
        if not is_whole:
            self._evaluate(graph, max(slack / 2, tolerance / 10), must_end)
        self.work += pass_work(pool.blocks, 2 * self.nodes, 0)  # for cutting and certifying
        lower_to_truth(pool.blocks, graph)
        policy, reward = self._publish(graph)

        if not is_whole:
            self._narrow_work = self.work
            self._cycles_idle_until = 3 * pool.work * (reward < pool.claim + slack)
        is_lossy = reward < pool.claim - max(slack, tolerance)
        self.fell_short = is_lossy and window <= self.nodes < pool.sizes.nodes
        if self.fell_short:
            self._generations *= 4
        elif not (is_lossy or is_whole):
            self._generations = max(1.0, min(self._generations, self.nodes / pool.count) / 2)
        if self._feeds_back and reward > pool.claim and not is_whole:
            pool.adopt(graph, pool.history.witnesses(places).weights, roots)
        self.last_claim = pool.claim
        return policy, reward

    def _evaluate(self, graph: Nodes, tolerance: float, must_end: Callable[[], bool]) -> None:
        blocks = self.pool.blocks
        evaluation = Evaluation(blocks, graph)
        allowance = max(self._allowance, _LEAST_PASSES * evaluation.work_per_pass)
        for _ in evaluation.passes(tolerance * (1 - blocks.exact.discount)):
            self.work += evaluation.work_per_pass
            if self.work > allowance or must_end():
                break
