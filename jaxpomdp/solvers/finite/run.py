"""The host loop of a finite-horizon solve."""

import functools
from collections.abc import Callable

import numpy as np

from jaxpomdp.bounds import Bound
from jaxpomdp.bounds.by_step import BoundByStep, step_ceilings
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Opening, Points
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.layers import guaranteed, layers_of, published
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.policy.steps import Steps
from jaxpomdp.solvers import walker
from jaxpomdp.solvers.collecting import mixed_guides
from jaxpomdp.solvers.course import Course, Settings
from jaxpomdp.solvers.finite.lower import Lower
from jaxpomdp.solvers.finite.upper import UpperLayers
from jaxpomdp.solvers.sizes import Sizes
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping

MAX_HORIZON = 100_000
_FLOAT64_UP_TO_WIDTH = 24  # narrow blocks gain little from float32
_FIRST_BELIEFS = 8  # in a step
_STEP_BYTES = 25_000  # whatever the model


class FiniteRun(Course):
    def __init__(
        self,
        model: Model,
        settings: Settings,
        stopping: Stopping,
        resumed: HorizonPolicy | None = None,
    ) -> None:
        require_count("to solve a model, its horizon", model.horizon, most=MAX_HORIZON)
        super().__init__(model, settings, stopping)
        self._steps = steps = Steps(model, resumed.graph.layout if resumed else model.layout)
        self._opening = Opening.of(model.at(0).exact, steps.layout)
        self._rng, self._round = np.random.default_rng(settings.seed), 0
        sizes = _sizes(steps, self._opening, settings)
        self._ceilings = step_ceilings(steps)
        self._ceiling = float(self._ceilings[-1].at(model.at(0).exact.start[None])[0])
        self._lower = Lower(steps, self._opening, self._ceilings, sizes)
        self._upper: UpperLayers | None = None
        self._floor = -np.inf
        self._offer(self._lower.layers)
        if resumed is not None:
            self._lower.layers = layers_of(steps, resumed)
            self._offer(self._lower.layers)
        self._fewest = max(len(layer.actions) for layer in self._lower.layers) if resumed else 0

    @property
    def _bounds(self) -> tuple[float, float]:
        return self._floor, self._ceiling

    def _solve(self) -> Status:
        lower, stopping = self._lower, self._stopping
        self._report()
        if not (stopping.urgent() or stopping.after_rounds(0)):
            self._try_listing()
        trial_work, found = 0.0, None
        while not (
            status := self._reason_to_stop(self._round) or self._stall(lower.work + trial_work)
        ):
            lower.spread_demand(self._is_urgent)
            self._improve(self._episodes(), found)
            found, self._round = None, self._round + 1
            while trial_work < lower.work and not self._must_end():
                # A policy that has stopped gaining leaves more of the work to the trials.
                work, met = self._tighten(lower.work - trial_work)
                trial_work += work * (1 if self._is_gaining else 0.4)
                found = (
                    met if found is None else list(map(Points.joined, zip(found, met, strict=True)))
                )
            self._checkpoint_if_due()
        return status

    def _try_listing(self) -> None:
        """Where few beliefs can be reached, backing each one up once solves the problem."""
        sizes = self._lower.sizes
        precise = sizes._replace(dtype=np.dtype(np.float64))
        upper = self._new_upper(precise)
        beliefs = upper and upper.list_all(self._steps.horizon, self._is_urgent)
        if upper and beliefs:
            self._upper, self._ceiling = upper, min(self._ceiling, upper.roots.at_start)
            self._lower.use(precise)
            if self._lower.rebuild(beliefs, 0, self._is_urgent):
                self._offer(self._lower.layers)
            self._report()

    def _new_upper(self, sizes: Sizes) -> UpperLayers | None:
        return UpperLayers.of(self._steps, self._opening, self._ceilings, sizes, self._is_urgent)

    @property
    def _limit(self) -> int:
        """The centres of demand in a layer. A round costs their square, so they grow slowly."""
        lower, blocks = self._lower, self._steps.layout.count
        grown = (32 + 600 * np.sqrt(lower.work / self._steps.horizon)) * blocks**0.4
        return min(max(int(grown), self._fewest), lower.sizes.vectors)

    def _episodes(self) -> list[Points]:
        """The beliefs of guided episodes, for each count of steps left."""
        lower, rng = self._lower, self._rng
        count = min(_FIRST_BELIEFS << min(self._round, 16), max(self._limit // 4, 1))
        guides = mixed_guides(rng, self._round, lower.top, count)
        points = walker.starts(self._opening, count, rng)
        states = walker.draw_states(self._steps.layout, points, rng)
        found = [points[:0]] * (self._steps.horizon + 1)
        for left, guide in zip(range(lower.top, 0, -1), guides, strict=True):
            if self._is_urgent():
                break
            found[left] = points
            parts = self._steps.blocks(left), self._ceilings[left], lower.layers[left], rng
            points, states = walker.guided_step(*parts, points, states, guide)
        return found

    def _improve(self, episodes: list[Points], met: list[Points] | None) -> None:
        limit, before = self._limit, self._floor
        for left, points in enumerate(met or ()):
            chosen = points[self._rng.permutation(len(points))[: max(limit // 2, 1)]]
            episodes[left] = Points.joined([episodes[left], chosen])
        if self._lower.rebuild([points.distinct() for points in episodes], limit, self._is_urgent):
            self._offer(self._lower.layers)
        self._is_gaining = self._floor - before > 1e-3 * (self._ceiling - self._floor)
        self._report()

    def _tighten(self, credit: float) -> tuple[float, list[Points]]:
        """One batch of trials: its work, and the beliefs that it met."""
        lower, upper = self._lower, self._upper
        if upper and upper.sizes.dtype == np.float32:
            spread = upper.roots.saving + self._steps.exact(1).reward_scale
            if self._ceiling - self._floor < 1.2e-7 * spread * self._steps.horizon:
                lower.use(lower.sizes._replace(dtype=np.dtype(np.float64)))
                upper = None
        if not (upper := upper or self._new_upper(lower.sizes)):
            return 0.0, [self._opening.points[:0]] * (self._steps.horizon + 1)
        self._upper, began = upper, upper.work
        target = self._stopping.target(self._floor, self._ceiling)
        met = upper.run_trials(lower, self._rng, target, 2 * credit + lower.work, self._must_end)
        self._ceiling = min(self._ceiling, upper.roots.at_start)
        self._report()
        return upper.work - began + 5e-4, met

    def _offer(self, layers: list[Nodes]) -> None:
        reward = guaranteed(self._steps, self._opening, layers)
        if reward >= self._floor:
            publish = functools.partial(published, self._steps, self._opening, layers)
            self._policy: Callable[[], HorizonPolicy] = functools.cache(publish)
            self._floor = reward

    def _checkpoint(self) -> None:
        if self._settings.checkpointer:
            self._settings.checkpointer.write(self._policy(), None)

    def _is_urgent(self) -> bool:
        return self._stopping.urgent() is not None

    def _must_end(self) -> bool:
        return self._is_tight or self._is_urgent()

    def _stall(self, work: float) -> Status | None:
        stopping, gap = self._stopping, self._ceiling - self._floor
        if gap < 8 * self._steps.total_rounding:
            return Status.STALLED
        if not stopping.has_stalled(work, -gap, gap):
            return None
        is_full = self._upper and any(layer.is_full for layer in self._upper.layers)
        return Status.MEMORY if is_full else Status.STALLED

    def _solution(self, status: Status | None) -> Solution:
        lower, trace = self._lower, self._reporter.trace
        anchors = self._upper.layers if self._upper else []
        bounds = [
            Bound(self._model, ceiling, anchors[left].snapshot() if left < len(anchors) else None)
            for left, ceiling in enumerate(self._ceilings)
        ]
        return Solution(
            lower=trace[-1].lower,
            upper=trace[-1].upper,
            status=status,
            policy=self._policy(),
            trace=list(trace),
            seconds=self._stopping.seconds,
            compile_seconds=lower.compile_seconds
            + sum(layer.shelf.scanner.compile_seconds for layer in anchors),
            device="cpu",
            rounds=self._round,
            backups=lower.backups,
            num_beliefs=sum(map(len, lower.demand)),
            num_vectors=sum(len(layer.actions) for layer in lower.layers),
            optimistic=BoundByStep(bounds),
        )


def _sizes(steps: Steps, opening: Opening, settings: Settings) -> Sizes:
    """For each layer. A budget that cannot hold the ceilings and a small search is refused."""
    model, layout, horizon = steps.model, steps.layout, steps.horizon
    copies = 1 if layout.is_in_order else 2
    fixed = (horizon + 1) * (
        8 * (copies * model.reward.size + 6 * layout.states.size) + _STEP_BYTES
    )
    # A point's bytes in every working copy: as a vector, as demand, and for the upper bound.
    arcs = model.num_actions * steps.blocks(1).mean_branches
    each = (
        horizon * (72 * layout.width + 48 * model.num_signals),
        horizon * (8 * layout.width + 80 * arcs),
    )
    spare = min(settings.memory, 1e18) - fixed
    reserved = layout.count * model.num_actions + len(opening.points)
    sizes = Sizes.fitting(steps.blocks(1), max(settings.memory, 4e9), 0, reserved)
    vectors, points = (int(spare / 2 / size) for size in each)
    if sizes is None or min(vectors, points) < 2:
        raise InputError(
            f"horizon {horizon} needs about {(fixed + 8 * max(each)) / 1e9:.3g} GB for this "
            f"model, and the budget is {settings.memory / 1e9:.3g} GB; raise --memory."
        )
    vectors = min(vectors, settings.most_beliefs or sizes.vectors)
    return sizes._replace(
        vectors=vectors,
        slots=2 * (vectors + reserved) + 8192,
        points=min(points, sizes.points),
        trials=int(np.clip(2048 // horizon, min(16, sizes.trials), sizes.trials)),
        dtype=np.dtype(np.float64) if layout.width <= _FLOAT64_UP_TO_WIDTH else sizes.dtype,
    )
