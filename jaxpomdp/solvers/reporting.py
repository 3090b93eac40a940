"""The trace of a solve, its line of progress, and its callback."""

from collections.abc import Callable

from jaxpomdp.display.progress import note
from jaxpomdp.display.text import bounds_text
from jaxpomdp.model import Model
from jaxpomdp.solvers.solution import Solution, TraceRow
from jaxpomdp.solvers.stopping import Stopping


class Reporter:
    """Takes bounds on the maximised reward, and keeps them in the model's own sense."""

    def __init__(
        self, model: Model, stopping: Stopping, callback: Callable[[Solution], object] | None
    ) -> None:
        self._is_cost, self._stopping, self._callback = model.sign < 0, stopping, callback
        self.trace: list[TraceRow] = []

    def record(self, floor: float, ceiling: float) -> bool:
        """Add a row to the trace, if a bound has moved."""
        bounds = (-ceiling, -floor) if self._is_cost else (floor, ceiling)
        has_moved = not self.trace or self.trace[-1][1:] != bounds
        if has_moved:
            self.trace.append(TraceRow(self._stopping.seconds, *map(float, bounds)))
            note(bounds_text(*self.trace[-1][1:]))
        return has_moved

    def report(self, floor: float, ceiling: float, solution: Callable[[], Solution]) -> None:
        """Record the bounds, and if they have moved call back; a true answer stops the solve."""
        if self.record(floor, ceiling) and self._callback and self._callback(solution()):
            self._stopping.is_interrupted = True
