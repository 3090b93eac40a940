"""The pessimistic side of a solve: the best certified policy, and when to certify another."""

import time
from collections.abc import Callable

from jaxpomdp.bounds.pessimistic import blind_nodes, promising_actions
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.evaluation import pass_work
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.solvers.closing import Closer
from jaxpomdp.solvers.stopping import Stopping

_BLIND_WORK = 0.05  # nominal seconds
_ALL_BLIND_UP_TO = 100_000  # actions x states, where a block counts as 20 more
_BYTES_FOR_BLIND = 1000  # of the budget for each of those, so that the search keeps most of it
_CLOSING_OVERHEAD = 0.01  # seconds, whatever the size


class Floor:
    """`policy` earns `reward`. It begins as the best blind one."""

    def __init__(self, model: Model, blocks: Blocks, memory: float) -> None:
        exact = model.exact
        actions, steps = promising_actions(exact), 30
        size = exact.reward.size + 20 * blocks.allowed.size
        if size <= min(_ALL_BLIND_UP_TO, memory / _BYTES_FOR_BLIND):
            actions = [*range(model.num_actions)]
            step_work = 1e-4 * len(actions) + 2e-9 * exact.transition.nnz + 3e-8 * exact.reward.size
            steps = 3 + min(100, int(_BLIND_WORK / step_work))
        self.blind, self.publish = blind_nodes(model, blocks, actions, steps)
        self.policy, self.reward = self.publish(self.blind)
        self.blind_reward = self.reward

    def offer(self, policy: PolicyGraph, reward: float) -> None:
        if reward > self.reward:
            self.policy, self.reward = policy, reward

    def scale(self, ceiling: float) -> float:
        """What counts as a large change of value: the gain so far, or the gap if that is less."""
        gap = ceiling - self.reward
        return min(gap, max(self.reward - self.blind_reward, 1e-3 * gap))


class Banker:
    """Raises the floor by closing the search's graph, often enough and in time."""

    def __init__(
        self, floor: Floor, closer: Closer, stopping: Stopping, ceiling: Callable[[], float]
    ) -> None:
        self._floor, self._closer, self._stopping, self._ceiling = floor, closer, stopping, ceiling
        self._pool = closer.pool
        self._banked_at = 0.0  # the pool's work at the last `bank_all`
        self._seconds_per_node = pass_work(self._pool.blocks, 8, 0)  # until a closing is timed

    @property
    def reserve(self) -> float:
        """Seconds to keep for the last closing."""
        expected = _CLOSING_OVERHEAD + self._seconds_per_node * self._closer.expected_nodes
        return min(1.2 * expected, self._stopping.seconds / 2)

    @property
    def _scale(self) -> float:
        return self._floor.scale(self._ceiling())

    @property
    def _unbanked(self) -> float:
        """What the search has gained that no closing has yet secured."""
        return self._pool.claim - min(self._floor.reward, self._closer.last_claim)

    def bank_if_due(self) -> None:
        """Closings take up to half of the work while they gain much, and a tenth later."""
        pool, closer, gain = self._pool, self._closer, self._unbanked
        since = pool.work - closer.last_at
        would_finish = self._stopping.is_tight(pool.claim, self._ceiling())
        if since < max(closer.work, (0.02 if would_finish else 0.1) * pool.work):
            return
        is_overdue = since >= max(0.15 * pool.work, 8 * closer.work)
        if would_finish or gain > (1e-4 if is_overdue else 0.05) * self._scale:
            # The next closing will gain as much again, so precision can wait for the last.
            self._close(slack=0.02 * gain)

    def bank_all(self) -> None:
        """Secure all that the search has gained, in as wide a window as there is time for."""
        if self._banked_at != self._pool.work and self._unbanked > 1e-7 * self._scale:
            self._close()
            while self._closer.fell_short and not self._stopping.urgent(self.reserve):
                self._close()
        self._banked_at = self._pool.work

    def _close(self, slack: float = 0.0) -> None:
        began, stopping = time.perf_counter(), self._stopping
        closed = self._closer.close(3e-3 * self._scale, slack, lambda: stopping.seconds_left < 0)
        seconds = max(0, time.perf_counter() - began - _CLOSING_OVERHEAD)
        self._seconds_per_node = seconds / self._closer.nodes
        self._floor.offer(*closed)
