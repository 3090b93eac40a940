"""The bounds and the policy that an exact solve without a horizon reports."""

from typing import cast

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.bounds.sawtooth import Sawtooth
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.exact.envelopes import Roof, RoofBound
from jaxpomdp.solvers.floor import Floor
from jaxpomdp.solvers.reporting import Reporter
from jaxpomdp.solvers.run import Run, Settings
from jaxpomdp.solvers.sizes import CEILING_SHARE
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping
from jaxpomdp.solvers.tightening import Tightener


class Ledger:
    """Works in maximised rewards, between a floor that the policy earns and a ceiling."""

    def __init__(
        self, model: Model, blocks: Blocks, settings: Settings, stopping: Stopping
    ) -> None:
        self._model, self._blocks, self._stopping = model, blocks, stopping
        self._settings, self._checkpointer = settings, settings.checkpointer
        self._reporter = Reporter(model, stopping, settings.callback)
        self.floor = Floor(model, blocks, settings.memory)
        memory = CEILING_SHARE * settings.memory
        self.tightener = Tightener(model, blocks, memory, lambda w: bool(stopping.urgent(w)), None)
        self._roofs: tuple[Roof, ...] = ()  # the best at the start, then the latest if another
        self._borrowed: tuple[Ceiling | Sawtooth, ...] = ()
        self._roof_at_start, self._reported = np.inf, -np.inf
        self.rounds = self.backups = 0
        self.vectors = len(self.floor.blind.actions)

    @property
    def ceiling(self) -> float:
        return min(self._roof_at_start, self.tightener.at_start)

    @property
    def target(self) -> float:
        """The gap that is good enough; finite, whatever was asked."""
        exact = self._blocks.exact
        widest = 1 + 4 * max(map(abs, exact.reward_range)) / (1 - exact.discount)
        return min(self._stopping.target(self.floor.reward, self.ceiling), widest)

    def add_roof(self, roof: Roof) -> None:
        at_start = roof.at_start(self.floor.publish.opening)
        self._roofs = (roof,) if at_start <= self._roof_at_start else (self._roofs[0], roof)
        self._roof_at_start = min(self._roof_at_start, at_start)

    def offer(self, nodes: Nodes) -> None:
        """A closed graph, which becomes the policy if it is the best so far."""
        self.floor.offer(*self._certified(nodes))

    def settle_on(self, nodes: Nodes) -> bool:
        """Make a closed graph the policy if it meets the target, even if it is not the best."""
        policy, reward = self._certified(nodes)
        if is_taken := self.ceiling - reward <= self.target and reward >= self._reported:
            self.floor.policy, self.floor.reward = policy, reward
        return is_taken

    def hand_over(self) -> None:
        """Let the default method use the time that is left, and take whatever it does better."""
        model, quiet = self._model, self._settings._replace(callback=None, checkpointer=None)
        found = Run(model, self._blocks, quiet, self._stopping).to_end()
        floor, ceiling = sorted([model.sign * found.lower, model.sign * found.upper])
        self.floor.offer(cast(PolicyGraph, found.policy), floor)
        self._borrowed = tuple(filter(None, (found.optimistic.ceiling, found.optimistic.sawtooth)))
        self._roof_at_start = min(self._roof_at_start, ceiling)

    def _certified(self, nodes: Nodes) -> tuple[PolicyGraph, float]:
        nodes = nodes._replace(vectors=nodes.vectors.copy())
        lower_to_truth(self._blocks, nodes)
        return self.floor.publish(nodes)

    def report(self) -> None:
        """The floor is reported one target too low, so that the trace need not fall when a
        smaller policy is settled on."""
        self._reported = max(self._reported, self.floor.reward - self.target)
        self._reporter.report(self._reported, self.ceiling, lambda: self._solution(None))
        if self._checkpointer and self._checkpointer.is_due:
            self._checkpointer.write(self.floor.policy, None)

    def close(self, status: Status) -> Solution:
        self._reporter.record(self.floor.reward, self.ceiling)
        if self._checkpointer:
            self._checkpointer.write(self.floor.policy, None)
        return self._solution(status)

    def _solution(self, status: Status | None) -> Solution:
        trace = self._reporter.trace
        return Solution(
            lower=float(trace[-1].lower),
            upper=float(trace[-1].upper),
            status=status,
            policy=self.floor.policy,
            trace=list(trace),
            seconds=self._stopping.seconds,
            compile_seconds=0.0,
            device="cpu",
            rounds=self.rounds,
            backups=self.backups,
            num_beliefs=self.vectors,
            num_vectors=self.vectors,
            optimistic=RoofBound(
                self._model, (self.tightener.bound().ceiling, *self._roofs, *self._borrowed)
            ),
        )
