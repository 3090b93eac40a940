"""The host loop of a solve, which shares the work between search, certificates and upper bound."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxpomdp.bounds.pessimistic import blind_nodes, greedy_nodes, promising_actions
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Points
from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.policy.evaluation import pass_work
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.checkpoints import Checkpointer, SavedPoints, demand_for
from jaxpomdp.solvers.closing import Closer
from jaxpomdp.solvers.methods import Method
from jaxpomdp.solvers.pace import Pace
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.search import Expand, Search
from jaxpomdp.solvers.sizes import CEILING_SHARE, Sizes
from jaxpomdp.solvers.solution import Solution, Status, TraceRow
from jaxpomdp.solvers.stopping import Stopping
from jaxpomdp.solvers.tightening import Tightener
from jaxpomdp.solvers.walker import Walker

_BLIND_WORK = 0.05  # nominal seconds
_CEILING_HEAD_START = 0.05
_ALL_BLIND_UP_TO = 100_000  # actions x states, where a block counts as 20 more
# The upper bound's work over the method's: for the first rounds, and the range after those.
_FIRST_SHARE, _FIRST_ROUNDS = 1 / 3, 4
_SHARES = 1, 6
_CLOSING_OVERHEAD = 0.01  # seconds, whatever the size


class Settings(NamedTuple):
    method: Method
    expand: Expand | None
    callback: Callable[[Solution], object] | None
    memory: float
    seed: int
    most_beliefs: int | None
    checkpointer: Checkpointer | None
    resumed: Nodes | None
    resumed_points: SavedPoints | None


class Run:
    """Works in maximised rewards, between a floor that the policy earns and a ceiling."""

    def __init__(
        self, model: Model, blocks: Blocks, settings: Settings, stopping: Stopping
    ) -> None:
        self._model, self._blocks, self._settings, self._stopping = (
            model,
            blocks,
            settings,
            stopping,
        )
        exact = model.exact
        actions, steps = promising_actions(exact), 30
        if exact.reward.size + 20 * blocks.allowed.size <= _ALL_BLIND_UP_TO:
            actions = [*range(model.num_actions)]
            step_work = 1e-4 * len(actions) + 2e-9 * exact.transition.nnz + 3e-8 * exact.reward.size
            steps = 3 + min(100, int(_BLIND_WORK / step_work))
        self._blind, self._publish = blind_nodes(model, blocks, actions, steps)
        self._policy, self._floor = self._publish(self._blind)
        self._blind_value = self._floor
        if settings.resumed is not None:
            lower_to_truth(blocks, settings.resumed)
            self._offer(*self._publish(settings.resumed))
        self._tightener = Tightener(
            model, blocks, CEILING_SHARE * settings.memory, self._must_end, settings.resumed_points
        )
        self._upper_allowance = _CEILING_HEAD_START
        self._method_pace, self._trial_pace = Pace(), Pace()
        self._banked_at = 0.0  # the pool's work at the last `_bank`
        self._trace: list[TraceRow] = []
        self._walker: Walker | None = None
        self._closer: Closer | None = None
        self._seconds_per_node = pass_work(blocks, 8, 0)  # a guess, until a closing is timed

    def to_end(self) -> Solution:
        try:
            status = self._solve()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        else:
            self._checkpoint()
        self._record()
        return self._solution(Status.GAP if self._is_tight(self._floor) else status)

    def _solve(self) -> Status:
        tightener, settings = self._tightener, self._settings
        self._report()
        tightener.settle_mdp()
        first, layout = self._blind, self._blocks.layout
        if (
            self._model.observed is not None
            and layout.count > layout.width
            and not self._must_end(0)
        ):
            first = Nodes.joined(
                [first, greedy_nodes(self._blocks, tightener.ceiling.q_values, 100)]
            )
            self._offer(*self._publish(first))
        reserved = len(first.actions) + len(self._publish.opening.points)
        sizes = Sizes.fitting(self._blocks, settings.memory, settings.most_beliefs or 0, reserved)
        tightener.lower_ceiling(self._upper_allowance if sizes else np.inf)
        self._report()
        if sizes is None:
            return self._stopping.urgent() or Status.MEMORY
        if status := self._reason_to_stop(0):
            return status
        pool = Pool(self._blocks, self._publish.opening, sizes, first)
        most = min(settings.most_beliefs or sizes.vectors, sizes.vectors)
        self._walker = walker = Walker(pool, tightener.ceiling, settings.seed, most)
        if settings.resumed is not None:
            pool.resume(
                settings.resumed, demand_for(settings.resumed, self._blocks, pool.opening), most
            )
            walker.fewest_vectors = pool.count
        self._closer = closer = Closer(self._publish, pool, settings.method.feeds_back)
        while not (status := self._round(walker, pool, closer)):
            pass
        if status != Status.GAP and self._banked_at != pool.work:
            self._bank(pool, closer)
        self._closer = None
        if status in (Status.STALLED, Status.MEMORY):
            tightener.lower_ceiling(np.inf)
        return status

    def _round(self, walker: Walker, pool: Pool, closer: Closer) -> Status | None:
        """Returns the reason to stop, if there is one."""
        for _ in self._steps(walker, pool):
            self._report()
            if self._stopping.urgent(self._reserve()):
                self._bank(pool, closer)
                # That may have been much quicker than expected, leaving time to go on.
                if status := self._stopping.urgent(2 * self._reserve()):
                    return status
            if self._is_worth_closing(pool, closer):
                # The next closing will gain as much again, so precision can wait for the last.
                self._close(closer, slack=0.02 * self._unbanked(pool, closer))
            if self._is_tight(self._floor):
                return Status.GAP
            if self._settings.checkpointer and self._settings.checkpointer.is_due:
                self._checkpoint()
        self._report()
        return self._reason_to_stop(walker.round) or self._stall(walker, pool)

    def _steps(self, walker: Walker, pool: Pool) -> Iterator[None]:
        """A round of the method, then the upper bound's turn: longer, the more it has gained."""
        tightener, method = self._tightener, self._settings.method
        began, claim = pool.work, pool.claim
        yield from method.round(walker, self._collect(walker))
        walker.round += 1
        self._method_pace.add(pool.work - began, pool.claim - claim)
        share = _FIRST_SHARE
        is_settled = (
            pool.claim - claim < 0.003 * (tightener.at_start - claim) and claim > self._blind_value
        )
        if (walker.round > _FIRST_ROUNDS or is_settled) and method.runs_trials:
            rates = self._trial_pace.rate(), self._method_pace.rate()
            share = (
                _SHARES[1]
                if rates[0] >= _SHARES[1] * rates[1]
                else max(rates[0] / rates[1], _SHARES[0])
            )
        self._upper_allowance += share * (pool.work - began)
        began, gap = tightener.work, tightener.at_start - pool.claim
        if method.runs_trials:
            target = self._stopping.target(self._floor, tightener.at_start)
            yield from tightener.advance(self._upper_allowance, walker, target)
        else:
            tightener.lower_ceiling(self._upper_allowance)
        self._trial_pace.add(tightener.work - began, gap - (tightener.at_start - pool.claim))

    def _collect(self, walker: Walker) -> Points:
        if self._settings.expand is None:
            return self._settings.method.collect(walker)
        return Search(self._model, walker, self._tightener.bound).collect(self._settings.expand)

    def _must_end(self, work: float) -> bool:
        return bool(self._stopping.urgent(work + self._reserve())) or self._is_tight(self._floor)

    def _checkpoint(self) -> None:
        if self._settings.checkpointer:
            self._settings.checkpointer.write(self._policy, self._tightener.points())

    def _stall(self, walker: Walker, pool: Pool) -> Status | None:
        is_full = pool.sizes.is_cramped and pool.history.has_forgotten
        # A search that is out of memory can go on claiming more than any graph that fits will earn.
        value = self._floor if is_full else pool.claim
        # Where the bounds are already close, a share of the gap alone would be too fussy.
        scale = np.clip(0.1 * (self._floor - self._blind_value), self._scale(), 10 * self._scale())
        if not self._stopping.has_stalled(
            pool.work + self._tightener.work, value - self._tightener.at_start, scale
        ):
            return None
        is_full |= pool.sizes.is_cramped and len(walker.held) >= walker.most_beliefs
        is_full |= self._tightener.upper is not None and self._tightener.upper.is_full
        return Status.MEMORY if is_full else Status.STALLED

    def _reason_to_stop(self, rounds: int) -> Status | None:
        if self._is_tight(self._floor):
            return Status.GAP
        return self._stopping.urgent() or self._stopping.after_rounds(rounds)

    def _is_tight(self, floor: float) -> bool:
        ceiling = self._tightener.at_start
        return ceiling - floor <= self._stopping.target(floor, ceiling)

    def _scale(self) -> float:
        """What counts as a large change of value: the gain so far, or the gap if that is less."""
        gap = self._tightener.at_start - self._floor
        return min(gap, max(self._floor - self._blind_value, 1e-3 * gap))

    def _unbanked(self, pool: Pool, closer: Closer) -> float:
        """What the search has gained that no closing has yet secured."""
        return pool.claim - min(self._floor, closer.last_claim)

    def _is_worth_closing(self, pool: Pool, closer: Closer) -> bool:
        """Closings take up to half of the work while they gain much, and a tenth later."""
        since = pool.work - closer.last_at
        if since < max(closer.work, (0.02 if self._is_tight(pool.claim) else 0.1) * pool.work):
            return False
        gain = self._unbanked(pool, closer)
        if gain > 0.05 * self._scale() or self._is_tight(pool.claim):
            return True
        return gain > 1e-4 * self._scale() and since >= max(0.15 * pool.work, 8 * closer.work)

    def _reserve(self) -> float:
        """Seconds to keep for the last closing."""
        if self._closer is None:
            return 0.0
        expected = _CLOSING_OVERHEAD + self._seconds_per_node * self._closer.expected_nodes
        return min(1.2 * expected, self._stopping.seconds / 2)

    def _bank(self, pool: Pool, closer: Closer) -> None:
        """Secure all that the search has gained, in as wide a window as there is time for."""
        self._banked_at = pool.work
        if self._unbanked(pool, closer) > 1e-7 * self._scale():
            self._close(closer)
            while closer.fell_short and not self._stopping.urgent(self._reserve()):
                self._close(closer)

    def _close(self, closer: Closer, slack: float = 0.0) -> None:
        began = time.perf_counter()
        policy, reward = closer.close(
            3e-3 * self._scale(), slack, lambda: self._stopping.seconds_left < 0
        )
        self._seconds_per_node = (
            max(0, time.perf_counter() - began - _CLOSING_OVERHEAD) / closer.nodes
        )
        self._offer(policy, reward)
        self._report()

    def _offer(self, policy: PolicyGraph, reward: float) -> None:
        if reward > self._floor:
            self._policy, self._floor = policy, reward

    def _record(self) -> bool:
        """Add a row to the trace, in the model's own sense, if a bound has moved."""
        bounds = self._floor, self._tightener.at_start
        if self._model.objective == "cost":
            bounds = -bounds[1], -bounds[0]
        has_moved = not self._trace or self._trace[-1][1:] != bounds
        if has_moved:
            self._trace.append(TraceRow(self._stopping.seconds, *bounds))
        return has_moved

    def _report(self) -> None:
        callback = self._settings.callback
        if self._record() and callback and callback(self._solution(None)):
            self._stopping.is_interrupted = True

    def _solution(self, status: Status | None) -> Solution:
        walker, pool = self._walker, self._walker.pool if self._walker else None
        upper = self._tightener.upper
        shelves = ([pool.backer.shelf] if pool else []) + ([upper.shelf] if upper else [])
        return Solution(
            lower=self._trace[-1].lower,
            upper=self._trace[-1].upper,
            status=status,
            policy=self._policy,
            trace=list(self._trace),
            seconds=self._stopping.seconds,
            compile_seconds=sum((shelf.scanner.compile_seconds for shelf in shelves), 0.0),
            device=jax.devices()[0].device_kind,
            rounds=walker.round if walker else 0,
            backups=pool.backups if pool else 0,
            num_beliefs=len(walker.held) if walker else 1,
            num_vectors=pool.count if pool else len(self._policy.actions),
            optimistic=self._tightener.bound(),
        )
