"""Exact value iteration for a finite horizon."""

import dataclasses

import numpy as np

from jaxpomdp.bounds.by_step import BoundByStep
from jaxpomdp.errors import require_count
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Layout, Opening
from jaxpomdp.policy.layers import guaranteed, published, terminal_nodes
from jaxpomdp.policy.steps import Steps
from jaxpomdp.solvers.exact.backup import Backup, finest_tolerance, loss_per_tolerance
from jaxpomdp.solvers.exact.budget import Budget, Halt
from jaxpomdp.solvers.exact.envelopes import Envelope, Roof, RoofBound
from jaxpomdp.solvers.exact.repeating import Repeater
from jaxpomdp.solvers.finite.run import MAX_HORIZON, FiniteRun
from jaxpomdp.solvers.reporting import Reporter
from jaxpomdp.solvers.run import Settings
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping

_FIRST_BOUNDS_WORK = 4e-3  # nominal seconds for each step, after which they are worth their cost
_SETTLED_GROWTH = 1.1  # of the vectors in one step


class HorizonRun:
    """The last steps alone say little about the start. So until all are solved, the bounds and the
    policy are the default method's first ones."""

    def __init__(
        self, model: Model, layout: Layout, settings: Settings, stopping: Stopping
    ) -> None:
        require_count("to solve a model, its horizon", model.horizon, most=MAX_HORIZON)
        self._model, self._settings, self._stopping = model, settings, stopping
        self._steps, self._reporter = Steps(model, layout), Reporter(model, stopping, None)
        self._budget = Budget(stopping, settings.memory, layout.width, model.num_signals)
        self._budget.reserve = self._budget.handover
        self._first: Solution | None = None
        self._floor, self._ceiling = -np.inf, np.inf  # its bounds, as rewards

    def to_end(self) -> Solution:
        try:
            return self._solved(self._roofs())
        except Halt as halt:
            status = halt.status
        except KeyboardInterrupt:
            self._stopping.is_interrupted = True
        found = FiniteRun(self._model, self._settings, self._stopping).to_end()
        # Bounds that have met at the start need not meet elsewhere, so the status is the limit.
        status = Status.INTERRUPTED if self._stopping.is_interrupted else status
        return dataclasses.replace(found, status=status)

    def _roofs(self) -> list[Roof]:
        """One for each count of steps left. Half of the gap is shared out among the backups."""
        steps, budget, stopping = self._steps, self._budget, self._stopping
        layout, discount = steps.layout, steps.exact(1).discount
        shares = 2 * (discount ** np.arange(steps.horizon)).sum()
        top = Envelope.unwitnessed(terminal_nodes(steps.model, steps.blocks(1)), layout)
        roofs, lost = [Roof(layout, top.nodes, steps.roundings[0])], 0.0
        backup, repeater = Backup(budget), None
        for left in range(1, steps.horizon + 1):
            if status := stopping.urgent(budget.reserve) or stopping.after_rounds(left - 1):
                raise Halt(status)
            budget.held += len(top.witnesses)
            budget.require_room(0)
            blocks, allowance = (
                steps.blocks(left),
                stopping.target(self._floor, self._ceiling) / shares,
            )
            finest = loss_per_tolerance(blocks) * finest_tolerance(blocks, top.nodes.vectors)
            result = None
            if repeater and repeater.blocks is blocks:
                result = repeater(top, max(allowance, finest))
            if result is None:
                result = backup(blocks, top, allowance)
                has_settled = len(result[0].witnesses) <= _SETTLED_GROWTH * len(top.witnesses)
                repeater = Repeater(blocks, top, *result) if has_settled else None
            top, lost = result[0], result[1] + discount * lost
            roofs.append(Roof(layout, top.nodes, lost + steps.roundings[left]))
            self._report(left)
        return roofs

    def _report(self, rounds: int) -> None:
        """The first bounds take a pass over all the steps, which a quick solve is spared."""
        model, settings, stopping = self._model, self._settings, self._stopping
        if self._first is None:
            if self._budget.work < _FIRST_BOUNDS_WORK * self._steps.horizon:
                return
            quiet = settings._replace(callback=None, checkpointer=None)
            self._first = first = FiniteRun(model, quiet, Stopping(None, 0, 0, 0)).to_end()
            self._floor, self._ceiling = sorted(
                [model.sign * first.lower, model.sign * first.upper]
            )
            self._reporter.record(self._floor, self._ceiling)
        trace, seconds = list(self._reporter.trace), stopping.seconds
        now = dataclasses.replace(
            self._first, status=None, trace=trace, seconds=seconds, rounds=rounds
        )
        if settings.callback and settings.callback(now):
            stopping.is_interrupted = True

    def _solved(self, roofs: list[Roof]) -> Solution:
        steps, stopping, trace = self._steps, self._stopping, self._reporter.trace
        opening = Opening.of(self._model.at(0).exact, steps.layout)
        layers = [roof.nodes for roof in roofs]
        policy, floor = published(steps, opening, layers), guaranteed(steps, opening, layers)
        ceiling = min(roofs[-1].at_start(opening), self._ceiling)
        if floor < self._floor:  # the first policy was as good at the start, to within the gap
            trace.clear()
        self._reporter.record(float(floor), float(ceiling))
        widest = max(ceiling - floor, *(roof.slack for roof in roofs))
        is_tight = widest <= self._stopping.target(floor, ceiling)
        if self._settings.checkpointer:
            self._settings.checkpointer.write(policy, None)
        solution = Solution(
            lower=trace[-1].lower,
            upper=trace[-1].upper,
            status=Status.GAP if is_tight else Status.STALLED,
            policy=policy,
            trace=trace,
            seconds=stopping.seconds,
            compile_seconds=0.0,
            device="cpu",
            rounds=steps.horizon,
            backups=sum(len(layer.actions) for layer in layers[1:]),
            num_beliefs=len(layers[-1].actions),
            num_vectors=len(layers[-1].actions),
            optimistic=BoundByStep([RoofBound(self._model, (roof,)) for roof in roofs]),
        )
        if self._settings.callback:
            self._settings.callback(dataclasses.replace(solution, status=None))
        return solution
