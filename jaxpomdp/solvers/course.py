"""What the runs with and without a horizon share."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh

from jaxpomdp.model import Model
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.checkpoints import Checkpointer, SavedPoints
from jaxpomdp.solvers.methods import Method
from jaxpomdp.solvers.reporting import Reporter
from jaxpomdp.solvers.search import Expand
from jaxpomdp.solvers.solution import Solution, Status
from jaxpomdp.solvers.stopping import Stopping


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
    mesh: Mesh | None = None  # for a search of its own, beside the host's
    is_mesh_chosen: bool = False  # by the user, so it is used however short the solve


class Course(abc.ABC):
    """Works in maximised rewards, between a floor that the policy earns and a ceiling."""

    def __init__(self, model: Model, settings: Settings, stopping: Stopping) -> None:
        self._model, self._settings, self._stopping = model, settings, stopping
        self._reporter = Reporter(model, stopping, settings.callback)

    @property
    @abc.abstractmethod
    def _bounds(self) -> tuple[float, float]:
        """The floor and the ceiling."""

    @abc.abstractmethod
    def _solve(self) -> Status: ...

    @abc.abstractmethod
    def _checkpoint(self) -> None: ...

    @abc.abstractmethod
    def _solution(self, status: Status | None) -> Solution: ...

    def to_end(self) -> Solution:
        try:
            status = self._solve()
            self._checkpoint()
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        self._reporter.record(*self._bounds)
        return self._solution(Status.GAP if self._is_tight else status)

    @property
    def _is_tight(self) -> bool:
        return self._stopping.is_tight(*self._bounds)

    def _reason_to_stop(self, rounds: int) -> Status | None:
        if self._is_tight:
            return Status.GAP
        return self._stopping.urgent() or self._stopping.after_rounds(rounds)

    def _checkpoint_if_due(self) -> None:
        if self._settings.checkpointer and self._settings.checkpointer.is_due:
            self._checkpoint()

    def _report(self) -> None:
        self._reporter.report(*self._bounds, lambda: self._solution(None))
