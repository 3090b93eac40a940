"""Exact value iteration for a finite horizon."""

import dataclasses
from typing import Any

import numpy as np

from jaxpomdp.errors import require_count
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Layout, Opening
from jaxpomdp.policy.layers import guaranteed, published, terminal_nodes
from jaxpomdp.policy.steps import Steps
from jaxpomdp.solvers.exact.backup import Backup
from jaxpomdp.solvers.exact.budget import Budget, Halt
from jaxpomdp.solvers.exact.envelopes import Envelope, Roof, RoofBound
from jaxpomdp.solvers.finite import FiniteRun
from jaxpomdp.solvers.reporting import Reporter
from jaxpomdp.solvers.run import Settings
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping

_SPARE_TIME = 0.1  # of the limit, in which the default method finds a policy if this one has not


@dataclasses.dataclass(frozen=True, eq=False)
class RoofsByStep:
    model: Model
    roofs: list[Roof] = dataclasses.field(repr=False)  # by steps left

    def value(self, belief: Any, steps_left: int | None = None) -> np.ndarray:
        """The bound at concrete [..., S] beliefs: [...]. By default, at the first decision."""
        horizon = len(self.roofs) - 1
        left = (
            horizon if steps_left is None else require_count("steps_left", steps_left, 0, horizon)
        )
        return RoofBound(self.model, (self.roofs[left],)).value(belief)


def solve_horizon(model: Model, layout: Layout, settings: Settings, stopping: Stopping) -> Solution:
    """The last steps alone say little about the start, so until all are solved the bounds and the
    policy are those of the default method."""
    quiet = settings._replace(callback=None, checkpointer=None)
    first = FiniteRun(model, quiet, Stopping(None, 0, 0, max_rounds=0)).to_end()
    reporter, steps = Reporter(model, stopping, None), Steps(model, layout)
    reporter.record(*sorted([model.sign * first.lower, model.sign * first.upper]))
    first = dataclasses.replace(first, trace=list(reporter.trace))
    try:
        roofs = _roofs(steps, settings, stopping, first)
    except Halt as halt:
        return _cut_short(model, settings, stopping, halt.status)
    except KeyboardInterrupt:
        return dataclasses.replace(first, status=Status.INTERRUPTED, seconds=stopping.seconds)

    opening, layers = Opening.of(model.at(0).exact, layout), [roof.nodes for roof in roofs]
    policy, floor = published(steps, opening, layers), guaranteed(steps, opening, layers)
    ceiling = min(
        roofs[-1].at_start(opening), max(model.sign * first.lower, model.sign * first.upper)
    )
    if floor < min(model.sign * first.lower, model.sign * first.upper):
        reporter.trace.clear()  # the first policy was as good at the start, to within the gap
    reporter.record(floor, ceiling)
    if settings.checkpointer:
        settings.checkpointer.write(policy, None)
    return dataclasses.replace(
        first,
        lower=reporter.trace[-1].lower,
        upper=reporter.trace[-1].upper,
        status=Status.GAP if stopping.is_tight(floor, ceiling) else Status.STALLED,
        policy=policy,
        trace=reporter.trace,
        seconds=stopping.seconds,
        device="cpu",
        rounds=steps.horizon,
        backups=sum(len(layer.actions) for layer in layers[1:]),
        num_beliefs=len(layers[-1].actions),
        num_vectors=len(layers[-1].actions),
        optimistic=RoofsByStep(model, roofs),
    )


def _roofs(steps: Steps, settings: Settings, stopping: Stopping, first: Solution) -> list[Roof]:
    """One for each count of steps left. Half of the gap is shared out among the backups."""
    layout, discount = steps.layout, steps.exact(1).discount
    budget = Budget(stopping, settings.memory, layout.width, steps.model.num_signals)
    if np.isfinite(stopping.seconds_left):
        budget.reserve = _SPARE_TIME * max(stopping.seconds_left, 0)
    weight = (discount ** np.arange(steps.horizon)).sum()
    backup, allowance = Backup(budget), stopping.target(first.lower, first.upper) / (2 * weight)
    top, lost = Envelope.unwitnessed(terminal_nodes(steps.model, steps.blocks(1)), layout), 0.0
    roofs = [Roof(layout, top.nodes, steps.roundings[0])]
    for done in range(steps.horizon):
        so_far = dataclasses.replace(first, status=None, seconds=stopping.seconds, rounds=done)
        if settings.callback and settings.callback(so_far):
            stopping.is_interrupted = True
        if status := stopping.urgent() or stopping.after_rounds(done):
            raise Halt(status)
        budget.held += len(top.witnesses)
        top, loss = backup(steps.blocks(done + 1), top, allowance)
        lost = loss + discount * lost
        roofs.append(Roof(layout, top.nodes, lost + steps.roundings[done + 1]))
    return roofs


def _cut_short(
    model: Model, settings: Settings, stopping: Stopping, status: Status | None
) -> Solution:
    """The status stays, even if the bounds meet at the start: they need not meet elsewhere."""
    found = FiniteRun(model, settings, stopping).to_end()
    return dataclasses.replace(
        found, status=Status.INTERRUPTED if stopping.is_interrupted else status
    )
