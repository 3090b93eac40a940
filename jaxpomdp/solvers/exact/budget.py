"""The time and memory of an exact solve, which can run out deep inside a backup."""

import numpy as np

from jaxpomdp.arrays import batches, best_on_host
from jaxpomdp.solvers.solution import Status
from jaxpomdp.solvers.stopping import Stopping

_SCRATCH_SHARE = 1 / 4  # of the memory, for the linear programs in progress
# For each place and link of a vector, with every working copy.
_PLACE_BYTES, _LINK_BYTES = 64, 24
_HANDOVER_SHARE = (
    0.1  # of the time, in which the default method can make up for an unfinished solve
)
_TERMS_BETWEEN_CHECKS = 1 << 28


class Halt(Exception):
    """Ends a backup. `status` is None if it only ran past the work that it was allowed."""

    def __init__(self, status: Status | None) -> None:
        super().__init__(status)
        self.status = status


class Budget:
    """Work is counted in nominal seconds, so that schedules repeat."""

    def __init__(self, stopping: Stopping, memory: float, width: int, signals: int) -> None:
        self._stopping = stopping
        self.scratch = _SCRATCH_SHARE * memory  # bytes
        self._most_vectors = (memory - self.scratch) / (
            _PLACE_BYTES * width + _LINK_BYTES * (signals + 1)
        )
        self.held = 0  # vectors
        self.work, self.most_work = 0.0, np.inf
        self.reserve = 0.0  # seconds, for what must follow a halt
        left = max(stopping.seconds_left, 0)
        self.handover = _HANDOVER_SHARE * left if left < np.inf else 0.0  # seconds

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._stopping.seconds_left - self.reserve)

    def spend(self, work: float) -> None:
        self.work += work
        if (status := self._stopping.urgent(self.reserve)) or self.work > self.most_work:
            raise Halt(status)

    def require_room(self, vectors: int) -> None:
        """For so many beside those that are held."""
        if self.held + vectors > self._most_vectors:
            raise Halt(Status.MEMORY)

    def best(self, points: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`best_on_host`, which a halt need not wait for."""
        if len(points) > 1 and len(points) * vectors.size > _TERMS_BETWEEN_CHECKS:
            parts = batches(len(points), vectors.size, _TERMS_BETWEEN_CHECKS)
            values, winners = zip(*(self.best(points[at], vectors) for at in parts), strict=True)
            return np.concatenate(values), np.concatenate(winners)
        self.spend(2e-5 + len(points) * (5e-10 * len(vectors) + 6e-11 * vectors.size))
        return best_on_host(points, vectors)
