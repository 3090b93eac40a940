"""The host loop of a solve, which shares the work between search, certificates and upper bound."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxpomdp.bounds.pessimistic import greedy_nodes
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks, Points
from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.checkpoints import demand_for
from jaxpomdp.solvers.closing import Closer
from jaxpomdp.solvers.course import Course, Settings
from jaxpomdp.solvers.floor import Banker, Floor
from jaxpomdp.solvers.pace import Pace, trials_share
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.search import Search
from jaxpomdp.solvers.sizes import CEILING_SHARE, Sizes
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping
from jaxpomdp.solvers.tightening import Tightener
from jaxpomdp.solvers.walker import Walker

if TYPE_CHECKING:
    from jaxpomdp.solvers.resident.partner import Partner

_CEILING_HEAD_START = 0.05  # nominal seconds
_HOST_ALONE = 0.5  # nominal seconds. A solve that ends sooner compiles nothing for an accelerator.
# A good policy is the first need, so the upper bound gets this share of the first rounds' work.
_FIRST_SHARE, _FIRST_ROUNDS = 1 / 3, 4
_GREEDY_STEPS = 100


class Run(Course):
    def __init__(
        self, model: Model, blocks: Blocks, settings: Settings, stopping: Stopping
    ) -> None:
        super().__init__(model, settings, stopping)
        self._blocks = blocks
        self._floor = Floor(model, blocks, settings.memory)
        if settings.resumed is not None:
            lower_to_truth(blocks, settings.resumed)
            self._floor.offer(*self._floor.publish(settings.resumed))
        self._tightener = Tightener(
            model, blocks, CEILING_SHARE * settings.memory, self._must_end, settings.resumed_points
        )
        self._upper_allowance = _CEILING_HEAD_START
        self._method_pace, self._trial_pace = Pace(), Pace()
        self._walker: Walker | None = None
        self._banker: Banker | None = None
        self._partner: Partner | None = None
        if settings.mesh is not None:
            from jaxpomdp.solvers.resident import partner

            self._partner = partner.Partner(
                settings.mesh, self._floor, stopping, settings.is_mesh_chosen
            )

    @property
    def _bounds(self) -> tuple[float, float]:
        return self._floor.reward, self._tightener.at_start

    def _solve(self) -> Status:
        if (partner := self._partner) is None:
            return self._search()
        try:
            status = self._search()
        finally:
            partner.finish()
        self._hear()
        if not self._is_tight:
            partner.collect_last()
        self._report()
        return status

    def _search(self) -> Status:
        tightener, settings, floor = self._tightener, self._settings, self._floor
        self._report()
        tightener.settle_mdp()
        first = self._first_nodes()
        reserved = len(first.actions) + len(floor.publish.opening.points)
        sizes = Sizes.fitting(self._blocks, settings.memory, settings.most_beliefs or 0, reserved)
        if self._partner and sizes:
            self._start_partner(self._partner, first, sizes)
        tightener.lower_ceiling(self._upper_allowance if sizes else np.inf)
        self._report()
        if sizes is None:
            return self._stopping.urgent() or Status.MEMORY
        if status := self._reason_to_stop(0):
            return status
        self._walker = walker = self._start_search(sizes, first)
        closer = Closer(floor.publish, walker.pool, settings.method.feeds_back)
        self._banker = banker = Banker(floor, closer, self._stopping, lambda: tightener.at_start)
        while not (status := self._round(walker, banker)):
            pass
        if status != Status.GAP:
            banker.bank_all()
        self._banker = None
        if status in (Status.STALLED, Status.MEMORY):
            tightener.lower_ceiling(np.inf)
        self._report()
        return status

    def _first_nodes(self) -> Nodes:
        """The blind ones; and where most of the state is observed, those that follow the MDP."""
        floor, layout = self._floor, self._blocks.layout
        if self._model.observed is None or layout.count <= layout.width or self._must_end(0):
            return floor.blind
        greedy = greedy_nodes(self._blocks, self._tightener.ceiling.q_values, _GREEDY_STEPS)
        first = Nodes.joined([floor.blind, greedy])
        floor.offer(*floor.publish(first))
        return first

    @functools.cached_property
    def _resumed(self) -> tuple[Nodes, np.ndarray] | None:
        """With its demand."""
        nodes, opening = self._settings.resumed, self._floor.publish.opening
        return nodes and (nodes, demand_for(nodes, self._blocks, opening))

    def _start_partner(self, partner: "Partner", first: Nodes, sizes: Sizes) -> None:
        from jaxpomdp.solvers.resident.engine import Task

        given = self._blocks, self._floor.publish.opening, first, self._resumed
        partner.start(
            Task(*given, sizes.nodes, self._settings.memory, self._settings.seed), self._news
        )

    def _start_search(self, sizes: Sizes, first: Nodes) -> Walker:
        settings, opening = self._settings, self._floor.publish.opening
        pool = Pool(self._blocks, opening, sizes, first)
        most = min(settings.most_beliefs or sizes.vectors, sizes.vectors)
        walker = Walker(pool, self._tightener.ceiling, settings.seed, most)
        if self._resumed:
            pool.resume(*self._resumed, most)
            walker.fewest_vectors = pool.count
        return walker

    def _round(self, walker: Walker, banker: Banker) -> Status | None:
        """Returns the reason to stop, if there is one."""
        for _ in self._steps(walker, walker.pool):
            self._hear()
            if self._stopping.urgent(self._reserve):
                banker.bank_all()
                # That may have been much quicker than expected, leaving time to go on.
                if status := self._stopping.urgent(self._reserve + banker.reserve):
                    return status
            banker.bank_if_due()
            self._report()
            if self._is_tight:
                return Status.GAP
            self._checkpoint_if_due()
        if self._partner and not self._must_end(0):
            self._partner.take_turn()
            self._hear()
        self._report()
        return self._reason_to_stop(walker.round) or self._stall(walker, walker.pool)

    def _steps(self, walker: Walker, pool: Pool) -> Iterator[None]:
        """A round of the method, then the upper bound's turn: longer, the more it has gained."""
        tightener, method = self._tightener, self._settings.method
        began, claim = pool.work, pool.claim
        yield from method.round(walker, self._collect(walker))
        walker.round += 1
        work, gain = pool.work - began, pool.claim - claim
        self._method_pace.add(work, gain)
        gap = tightener.at_start - pool.claim
        has_settled = claim > self._floor.blind_reward and gain < 0.003 * gap
        if method.runs_trials and (has_settled or walker.round > _FIRST_ROUNDS):
            self._upper_allowance += work * trials_share(self._trial_pace, self._method_pace)
        else:
            self._upper_allowance += work * _FIRST_SHARE
        began = tightener.work
        if method.runs_trials:
            target = self._stopping.target(self._floor.reward, tightener.at_start)
            yield from tightener.advance(self._upper_allowance, walker, target)
        else:
            tightener.lower_ceiling(self._upper_allowance)
        self._trial_pace.add(tightener.work - began, gap - (tightener.at_start - pool.claim))

    def _collect(self, walker: Walker) -> Points:
        if self._settings.expand is None:
            return self._settings.method.collect(walker)
        return Search(self._model, walker, self._tightener.bound).collect(self._settings.expand)

    def _checkpoint(self) -> None:
        if self._settings.checkpointer:
            self._settings.checkpointer.write(self._floor.policy, self._tightener.points())

    @property
    def _reserve(self) -> float:
        """Seconds to keep for the last certificates."""
        return sum(each.reserve for each in (self._banker, self._partner) if each)

    def _must_end(self, work: float) -> bool:
        self._hear()
        return self._is_tight or bool(self._stopping.urgent(work + self._reserve))

    @property
    def _news(self) -> tuple[np.ndarray, float, float, float]:
        bounds = self._bounds
        return self._tightener.ceiling.q_values, *bounds, self._stopping.target(*bounds)

    def _hear(self) -> None:
        """Take in what the devices have found, and tell them where the solve stands."""
        if (partner := self._partner) is None or not partner.has_started:
            return
        work = self._tightener.work + (self._walker.pool.work if self._walker else 0)
        partner.may_compile |= work > _HOST_ALONE
        self._tightener.offer(*partner.upper)
        partner.collect()
        partner.tell(*self._news)
        self._report()

    def _stall(self, walker: Walker, pool: Pool) -> Status | None:
        floor, tightener = self._floor, self._tightener
        is_full = pool.sizes.is_cramped and pool.history.has_forgotten
        # A search that is out of memory can go on claiming more than any graph that fits will earn.
        gap = tightener.at_start - (floor.reward if is_full else max(floor.reward, pool.claim))
        # Where the bounds are already close, a share of the gap alone would be too fussy.
        scale = floor.scale(tightener.at_start)
        scale = np.clip(0.1 * (floor.reward - floor.blind_reward), scale, 10 * scale)
        if not self._stopping.has_stalled(pool.work + tightener.work, -gap, scale):
            return None
        is_full |= pool.sizes.is_cramped and len(walker.held) >= walker.most_beliefs
        is_full |= tightener.upper is not None and tightener.upper.is_full
        return Status.MEMORY if is_full else Status.STALLED

    def _solution(self, status: Status | None) -> Solution:
        walker, pool = self._walker, self._walker.pool if self._walker else None
        upper, trace = self._tightener.upper, self._reporter.trace
        shelves = ([pool.backer.shelf] if pool else []) + ([upper.shelf] if upper else [])
        partner = self._partner
        engine = partner.engine if partner else None
        is_used = self._settings.is_mesh_chosen or (engine and engine.rounds)
        devices = partner.mesh.devices if partner and is_used else None
        compiling = sum(shelf.scanner.compile_seconds for shelf in shelves)
        return Solution(
            lower=trace[-1].lower,
            upper=trace[-1].upper,
            status=status,
            policy=self._floor.policy,
            trace=list(trace),
            seconds=self._stopping.seconds,
            compile_seconds=compiling + (partner.compile_seconds if partner else 0.0),
            device="cpu" if devices is None else devices[0].device_kind,
            devices=1 if devices is None else len(devices),
            rounds=walker.round if walker else 0,
            backups=(pool.backups if pool else 0) + (engine.backups if engine else 0),
            num_beliefs=len(walker.held) if walker else 1,
            num_vectors=pool.count if pool else len(self._floor.policy.actions),
            optimistic=self._tightener.bound(),
        )
