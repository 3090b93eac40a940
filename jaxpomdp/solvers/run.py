"""The host loop of a solve, which shares the work between search, certificates and upper bound."""

import copy
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxpomdp.bounds import Bound
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.bounds.pessimistic import blind_graph
from jaxpomdp.model import Model, checks
from jaxpomdp.policy.evaluation import pass_work
from jaxpomdp.solvers.closing import Closer
from jaxpomdp.solvers.device import Device
from jaxpomdp.solvers.methods import Method
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.search import Search
from jaxpomdp.solvers.sizes import BOUND_SHARE, Sizes
from jaxpomdp.solvers.solution import Solution, Status, TraceRow
from jaxpomdp.solvers.stopping import Stopping

# In nominal seconds. The first two are spent while the kernel compiles.
_BLIND_WORK = 0.1
_CEILING_HEAD_START = 0.15
_CEILING_SHARE = 1 / 3  # of the search's own work
_QMDP_WORK = 1.5  # on top of these, since QMDP also guides the episodes
_CLOSING_OVERHEAD = 0.01  # seconds, whatever the size


class Run:
    """Works in maximised rewards, between a floor that the policy earns and a ceiling."""

    def __init__(
        self,
        model: Model,
        method: Method,
        stopping: Stopping,
        callback: Callable[[Solution], object] | None,
        memory: float,
        seed: int,
        most_beliefs: int | None,
    ) -> None:
        self._model, self._method, self._stopping = model, method, stopping
        self._callback, self._seed, self._most_beliefs = callback, seed, most_beliefs
        exact = model.exact
        sizes = Sizes.fitting(exact, memory, most_beliefs or 0)
        self._device = Device(model, sizes) if sizes else None
        step_work = (
            1e-4 * model.num_actions + 2e-9 * exact.transition.nnz + 3e-8 * exact.reward.size
        )
        self._policy, self._floor = blind_graph(model, 3 + min(100, int(_BLIND_WORK / step_work)))
        self._blind_value = self._floor
        self._ceiling = Ceiling(exact)
        self._ceiling_steps = self._ceiling.steps(
            "tib", 1e-5 * exact.reward_scale, BOUND_SHARE * memory
        )
        self._next_ceiling_work = next(self._ceiling_steps)
        self._ceiling_work = 0.0
        self._banked_at = 0.0  # the pool's work at the last `_bank`
        self._trace: list[TraceRow] = []
        self._search: Search | None = None
        self._pool: Pool | None = None
        self._seconds_per_node = pass_work(exact, 8, 0)  # a guess, until a closing is timed

    def to_end(self) -> Solution:
        try:
            status = self._solve()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        self._record()
        return self._solution(Status.GAP if self._is_tight(self._floor) else status)

    def _solve(self) -> Status:
        self._report()
        self._tighten_ceiling(_CEILING_HEAD_START)
        if self._device is None:
            self._tighten_ceiling(np.inf)
            return self._stopping.urgent() or Status.MEMORY
        while not (status := self._reason_to_stop(0)) and not self._device.is_ready(timeout=0.02):
            pass
        if status:
            return status
        self._pool = pool = Pool(self._model.exact, self._device, self._policy)
        most = min(self._most_beliefs or pool.sizes.slots, pool.sizes.slots // 2)
        self._search = search = Search(self._model, pool, self._ceiling, self._seed, most)
        closer = Closer(self._model, pool, self._method.feeds_back)
        while not (status := self._round(search, pool, closer)):
            pass
        if status != Status.GAP and self._banked_at != pool.work:
            self._bank(pool, closer)
        if status in (Status.STALLED, Status.MEMORY):
            self._tighten_ceiling(np.inf)
        return status

    def _round(self, search: Search, pool: Pool, closer: Closer) -> Status | None:
        """Collect beliefs and back them up. Returns the reason to stop, if there is one."""
        found = checks.beliefs(self._method.expand(search), self._model.states, "expand's result")
        for _ in self._method.round(search, pool, np.asarray(found).reshape(-1, found.shape[-1])):
            if self._stopping.urgent(self._reserve(closer)):
                self._bank(pool, closer)
                # That may have been much quicker than expected, leaving time to go on.
                if status := self._stopping.urgent(2 * self._reserve(closer)):
                    return status
            if self._is_worth_closing(pool, closer):
                # The next closing will gain as much again, so precision can wait for the last.
                self._close(closer, slack=0.02 * self._unbanked(pool, closer))
                if self._is_tight(self._floor):
                    return Status.GAP
        search.round += 1
        self._tighten_ceiling(_CEILING_HEAD_START + _CEILING_SHARE * pool.work)
        if status := self._reason_to_stop(search.round):
            return status
        return self._stall(search, pool)

    def _stall(self, search: Search, pool: Pool) -> Status | None:
        is_full = pool.sizes.is_cramped and pool.history.has_forgotten
        # A search that is out of memory can go on claiming more than any graph that fits will earn.
        value = self._floor if is_full else pool.claim
        # Where the bounds are already close, a share of the gap alone would be too fussy.
        scale = np.clip(0.1 * (self._floor - self._blind_value), self._scale(), 10 * self._scale())
        if not self._stopping.has_stalled(pool.work, value, scale):
            return None
        is_full |= pool.sizes.is_cramped and len(search.beliefs) >= pool.sizes.slots // 2
        return Status.MEMORY if is_full else Status.STALLED

    def _reason_to_stop(self, rounds: int) -> Status | None:
        if self._is_tight(self._floor):
            return Status.GAP
        return self._stopping.urgent() or self._stopping.after_rounds(rounds)

    def _is_tight(self, floor: float) -> bool:
        ceiling = self._ceiling.at_start
        return ceiling - floor <= self._stopping.target(floor, ceiling)

    def _scale(self) -> float:
        """What counts as a large change of value: the gain so far, or the gap if that is less."""
        gap = self._ceiling.at_start - self._floor
        return min(gap, max(self._floor - self._blind_value, 1e-3 * gap))

    def _unbanked(self, pool: Pool, closer: Closer) -> float:
        """What the search has gained that no closing has yet secured."""
        return pool.claim - min(self._floor, closer.last_claim)

    def _is_worth_closing(self, pool: Pool, closer: Closer) -> bool:
        """Closings take up to half of the work while they gain much, and a tenth later."""
        since = pool.work - closer.last_at
        if since < max(closer.work, 0.15 * pool.work):
            return False
        gain = self._unbanked(pool, closer)
        if gain > 0.05 * self._scale() or self._is_tight(pool.claim):
            return True
        return gain > 1e-4 * self._scale() and since >= max(0.3 * pool.work, 8 * closer.work)

    def _reserve(self, closer: Closer) -> float:
        """Seconds to keep for the last closing."""
        expected = _CLOSING_OVERHEAD + self._seconds_per_node * closer.expected_nodes
        return min(1.2 * expected, self._stopping.seconds / 2)

    def _bank(self, pool: Pool, closer: Closer) -> None:
        """Secure all that the search has gained, in as wide a window as there is time for."""
        self._banked_at = pool.work
        if self._unbanked(pool, closer) > 1e-7 * self._scale():
            self._close(closer)
            while closer.fell_short and not self._stopping.urgent(self._reserve(closer)):
                self._close(closer)

    def _close(self, closer: Closer, slack: float = 0.0) -> None:
        began = time.perf_counter()
        policy, reward = closer.close(
            3e-3 * self._scale(), slack, lambda: self._stopping.seconds_left < 0
        )
        self._seconds_per_node = (
            max(0, time.perf_counter() - began - _CLOSING_OVERHEAD) / closer.nodes
        )
        if reward > self._floor:
            self._policy, self._floor = policy, reward
            self._report()

    def _tighten_ceiling(self, allowance: float) -> None:
        """Work on the upper bound until it has had `allowance` nominal seconds in all."""
        while self._next_ceiling_work + self._ceiling_work < allowance + _QMDP_WORK * (
            self._ceiling.stage == "qmdp"
        ):
            if self._stopping.urgent(self._next_ceiling_work) or self._is_tight(self._floor):
                break
            self._ceiling_work += self._next_ceiling_work
            self._next_ceiling_work = next(self._ceiling_steps, np.inf)
        self._report()

    def _record(self) -> bool:
        """Add a row to the trace, in the model's own sense, if a bound has moved."""
        bounds = self._floor, self._ceiling.at_start
        if self._model.objective == "cost":
            bounds = -bounds[1], -bounds[0]
        has_moved = not self._trace or self._trace[-1][1:] != bounds
        if has_moved:
            self._trace.append(TraceRow(self._stopping.seconds, *bounds))
        return has_moved

    def _report(self) -> None:
        if self._record() and self._callback and self._callback(self._solution(None)):
            self._stopping.is_interrupted = True

    def _solution(self, status: Status | None) -> Solution:
        search, pool = self._search, self._pool
        return Solution(
            lower=self._trace[-1].lower,
            upper=self._trace[-1].upper,
            status=status,
            policy=self._policy,
            trace=list(self._trace),
            seconds=self._stopping.seconds,
            compile_seconds=self._device.compile_seconds if self._device else 0.0,
            device=jax.devices()[0].device_kind,
            rounds=search.round if search else 0,
            backups=pool.backups if pool else 0,
            num_beliefs=len(search.beliefs) if search else 1,
            num_vectors=pool.count if pool else len(self._policy.actions),
            optimistic=Bound(self._model, copy.copy(self._ceiling)),
        )
