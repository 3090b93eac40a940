"""Turning a search into a certified policy.

The newest ancestors of the pool are cut from the history, their dangling links are pointed back
at the pool, and the closed graph is evaluated. A narrow window gives a small policy, whose cycles
can be worth far more than the backups so far. A wide one loses less where the new links are poor.
"""

from collections.abc import Callable

import numpy as np

from jaxpomdp.model import Model
from jaxpomdp.policy.certificate import certified
from jaxpomdp.policy.evaluation import Evaluation
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.solvers.pool import Pool

_MAX_PASSES = 400
_CALL_SECONDS = 3e-5


class Closer:
    def __init__(self, model: Model, pool: Pool, feeds_back: bool) -> None:
        self._model, self._pool, self._feeds_back = model, pool, feeds_back
        self._generations = 1.0  # the window, as a multiple of the pool
        self.work = 0.0  # nominal seconds of the last closing
        self.nodes = 0  # in the last graph
        self.fell_short = False  # the last graph lost value that a wider window may keep

    @property
    def window(self) -> int:
        return int(min(self._generations * self._pool.count, self._pool.sizes.nodes))

    def close(self, tolerance: float, must_end: Callable[[], bool]) -> tuple[PolicyGraph, float]:
        """A policy and the reward that it guarantees. Losses below `tolerance` are accepted."""
        pool, exact, window = self._pool, self._model.exact, self.window
        cut, roots = pool.history.newest_ancestors(pool.nodes, window)
        graph = pool.relink(cut, roots)
        evaluation = Evaluation(exact, graph.vectors, graph.actions, graph.links)
        passes = 0
        for passes, _ in enumerate(evaluation.passes(0.05 * tolerance * (1 - exact.discount)), 1):
            if passes == _MAX_PASSES or must_end():
                break
        policy, reward = certified(self._model, evaluation.vectors, graph.actions, graph.links)

        self.nodes = len(graph.actions)
        per_node = 1e-9 * (exact.likelihood[0].size + min(exact.moves[0].nnz, 20 * len(exact.start)))
        self.work = (passes + 4) * (evaluation.calls_per_pass * _CALL_SECONDS + self.nodes * per_node)
        lost = reward < pool.claim - tolerance
        self.fell_short = lost and self.nodes >= window and window < pool.sizes.nodes
        if self.fell_short:
            self._generations *= 4
        elif not lost:
            self._generations = max(1.0, min(self._generations, self.nodes / pool.count) / 2)
        if self._feeds_back and reward > pool.claim:
            pool.adopt(graph._replace(vectors=np.asarray(policy.vectors)), roots)
        return policy, reward
