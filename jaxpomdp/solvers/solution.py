"""What a solve reports."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from jaxpomdp.errors import InputError
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.horizon import HorizonPolicy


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
    policy: PolicyGraph | HorizonPolicy
    trace: list[TraceRow] = dataclasses.field(repr=False)  # every row is a certified pair
    seconds: float
    compile_seconds: float
    device: str  # the kind, as JAX names it
    rounds: int
    backups: int
    num_beliefs: int  # held by the search
    num_vectors: int  # held by the search; the policy keeps their ancestors too
    optimistic: Any = dataclasses.field(repr=False)  # the other bound, with a `value` as a policy's
    devices: int = 1  # how many shared the work

    @property
    def gap(self) -> float:
        return self.upper - self.lower

    def lower_at(self, beliefs: Any, steps_left: int | None = None) -> np.ndarray:
        """A lower bound on the optimal value at [..., S] beliefs: [...]."""
        return self._value(self.policy.objective == "reward", beliefs, steps_left)

    def upper_at(self, beliefs: Any, steps_left: int | None = None) -> np.ndarray:
        """An upper bound on the optimal value at [..., S] beliefs: [...]."""
        return self._value(self.policy.objective == "cost", beliefs, steps_left)

    def _value(self, by_policy: bool, beliefs: Any, steps_left: int | None) -> np.ndarray:
        side: Any = self.policy if by_policy else self.optimistic
        if isinstance(self.policy, HorizonPolicy):
            return np.asarray(side.value(beliefs, steps_left))[()]
        if steps_left is not None:
            raise InputError("steps_left was given, and the model has no horizon.")
        return np.asarray(side.value(beliefs))[()]
