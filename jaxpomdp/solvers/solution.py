"""What a solve reports."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from jaxpomdp.bounds import Bound
from jaxpomdp.policy.graph import PolicyGraph


class Status(enum.StrEnum):
    """Why a solve stopped. The bounds and the policy hold in every case."""

    GAP = "gap"
    STALLED = "stalled"
    TIME_LIMIT = "time_limit"
    MAX_ROUNDS = "max_rounds"
    MEMORY = "memory"
    INTERRUPTED = "interrupted"


class TraceRow(NamedTuple):
    seconds: float
    lower: float
    upper: float


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """`lower <= optimal value <= upper` at the start, in the model's own sense.

    The policy earns at least `lower`, or in a cost model costs at most `upper`.
    """

    lower: float
    upper: float
    status: Status | None  # None while the solve runs
    policy: PolicyGraph
    trace: list[TraceRow] = dataclasses.field(repr=False)  # every row is a certified pair
    seconds: float
    compile_seconds: float
    device: str
    rounds: int
    backups: int
    num_beliefs: int  # held by the search
    num_vectors: int  # held by the search; the policy keeps their ancestors too
    optimistic: Bound = dataclasses.field(repr=False)

    @property
    def gap(self) -> float:
        return self.upper - self.lower

    def lower_at(self, beliefs: Any) -> np.ndarray:
        """A lower bound on the optimal value at [..., S] beliefs: [...]."""
        side = self.policy if self.policy.objective == "reward" else self.optimistic
        return np.asarray(side.value(beliefs))[()]

    def upper_at(self, beliefs: Any) -> np.ndarray:
        """An upper bound on the optimal value at [..., S] beliefs: [...]."""
        side = self.optimistic if self.policy.objective == "reward" else self.policy
        return np.asarray(side.value(beliefs))[()]
