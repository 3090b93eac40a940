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
from jaxpomdp.solvers.closing import Closer
from jaxpomdp.solvers.device import Device
from jaxpomdp.solvers.history import Nodes
from jaxpomdp.solvers.methods import Method
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.search import Search
from jaxpomdp.solvers.sizes import Sizes
from jaxpomdp.solvers.solution import Solution, Status, TraceRow
from jaxpomdp.solvers.stopping import Stopping

_BLIND_STEPS = 100
_HEAD_START = 0.1  # nominal seconds of upper-bound work, done while the kernels compile


class Run:
    """Works in maximised rewards, and turns to the model's own sense only to report."""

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
        self._sizes = Sizes.fitting(exact, memory, most_beliefs or 0)
        self._device = Device(model, self._sizes) if self._sizes else None
        self._policy, self._floor = blind_graph(model, _BLIND_STEPS)
        self._blind_value = self._floor
        self._ceiling = Ceiling(exact)
        self._ceiling_steps = self._ceiling.steps("tib", 1e-5 * exact.reward_scale, memory / 4)
        self._next_ceiling_work = next(self._ceiling_steps)
        self._ceiling_work = 0.0
        self._trace: list[TraceRow] = []
        self._search: Search | None = None
        self._pool: Pool | None = None
        self._seconds_per_node = 0.0  # of the last closing

    def to_end(self) -> Solution:
        try:
            status = self._solve()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        self._record()
        return self._solution(Status.GAP if self._is_tight(self._floor) else status)

    def _solve(self) -> Status:
        self._report()
        self._tighten_ceiling(_HEAD_START)
        if self._sizes is None or self._device is None:
            self._tighten_ceiling(np.inf)
            return self._stopping.urgent() or Status.MEMORY
        while True:
            if status := self._reason_to_stop(0):
                return status
            if self._device.is_ready(timeout=0.02):
                break
        blind, start = self._policy, self._model.exact.start
        witnesses = np.tile(start.astype(np.float32), (len(blind.actions), 1))
        first = Nodes(*map(np.asarray, (blind.vectors, blind.actions, blind.links)), witnesses)
        self._pool = pool = Pool(self._model.exact, self._sizes, self._device, first)
        self._search = search = Search(
            self._model, pool, self._ceiling, self._seed, self._most_beliefs
        )
        closer = Closer(self._model, pool, self._method.feeds_back)
        status = self._search_until_stop(search, pool, closer)
        self._close(pool, closer)
        while closer.fell_short and not self._stopping.urgent(self._reserve(closer)):
            self._close(pool, closer)
        if status in (Status.STALLED, Status.MEMORY):
            self._tighten_ceiling(np.inf)
        return status

    def _search_until_stop(self, search: Search, pool: Pool, closer: Closer) -> Status:
        stopping, sizes = self._stopping, pool.sizes
        most = min(self._most_beliefs or sizes.vectors, sizes.vectors // 2)
        while True:
            found = checks.beliefs(
                self._method.expand(search), self._model.states, "expand's result"
            )
            for _ in self._method.round(
                search, pool, np.asarray(found).reshape(-1, found.shape[-1]), most
            ):
                if status := stopping.urgent(self._reserve(closer)):
                    return status
                if self._is_worth_closing(pool, closer):
                    # The next closing will gain as much again, so precision can wait for the last.
                    self._close(pool, closer, 0.02 * (pool.claim - self._floor))
                    if self._is_tight(self._floor):
                        return Status.GAP
            search.round += 1
            self._tighten_ceiling(_HEAD_START + pool.work / 3)
            if status := self._reason_to_stop(search.round):
                return status
            # A cramped search can go on claiming more than any graph that fits will earn.
            value = self._floor if sizes.is_cramped else max(pool.claim, self._floor)
            if stopping.has_stalled(pool.work, value, self._scale()):
                is_full = sizes.is_cramped and max(pool.count, len(search.beliefs)) >= most
                return Status.MEMORY if is_full else Status.STALLED

    def _is_worth_closing(self, pool: Pool, closer: Closer) -> bool:
        """Closings take up to half of the work while they gain much, and a tenth later."""
        since = pool.work - closer.last_at
        if since < closer.work:
            return False
        gain = pool.claim - self._floor
        if gain > 0.05 * self._scale() or self._is_tight(pool.claim):
            return since >= 0.15 * pool.work
        return gain > self._tolerance() and since >= max(0.3 * pool.work, 8 * closer.work)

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

    def _tolerance(self) -> float:
        """A loss of value too small to work for."""
        return 1e-4 * self._scale()

    def _reserve(self, closer: Closer) -> float:
        """Seconds to keep for the last closing."""
        return min(
            1.2 * self._seconds_per_node * max(closer.window, 256), self._stopping.seconds / 4
        )

    def _close(self, pool: Pool, closer: Closer, slack: float = 0.0) -> None:
        if pool.claim <= self._floor + 1e-3 * self._tolerance():
            closer.fell_short = False
            return
        began = time.perf_counter()
        policy, reward = closer.close(
            self._tolerance(), slack, lambda: self._stopping.seconds_left < 0
        )
        self._seconds_per_node = (time.perf_counter() - began) / max(closer.nodes, 256)
        if reward > self._floor:
            self._policy, self._floor = policy, reward
            self._report()

    def _tighten_ceiling(self, allowance: float) -> None:
        """Work on the upper bound until it has had `allowance` nominal seconds in all."""
        while self._next_ceiling_work < allowance - self._ceiling_work:
            if self._stopping.urgent(self._next_ceiling_work) or self._is_tight(self._floor):
                break
            self._ceiling_work += self._next_ceiling_work
            self._next_ceiling_work = next(self._ceiling_steps, np.inf)
        self._report()

    def _record(self) -> bool:
        """Add a row to the trace if a bound has moved."""
        bounds = sorted(
            self._model.sign * value + 0.0 for value in (self._floor, self._ceiling.at_start)
        )
        has_moved = not self._trace or list(self._trace[-1][1:]) != bounds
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
