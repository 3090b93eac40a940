"""An upper bound on the optimal reward that tightens step by step: QMDP, then FIB, then TIB."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxpomdp.bounds.optimistic import fib_sequence, qmdp_sequence
from jaxpomdp.bounds.two_step import Posteriors, TwoStepBound, tib_sequence
from jaxpomdp.model import Exact

Stage = Literal["qmdp", "fib", "tib"]


class Ceiling:
    """True at every moment. `steps` does the work, and can be left off at any point."""

    def __init__(self, exact: Exact) -> None:
        self._exact = exact
        self.stage: Stage = "qmdp"
        self.q_values = np.full(exact.reward.shape, np.inf)  # [A, S]
        self.at_start = np.inf
        self._two_step: TwoStepBound | None = None

    def at(self, beliefs: np.ndarray) -> np.ndarray:
        """The bound at [N, S] beliefs: [N]."""
        bound = (beliefs @ self.q_values.T).max(axis=1)
        return bound if self._two_step is None else np.minimum(bound, self._two_step.at(beliefs))

    def steps(self, last: Stage, tolerance: float, memory: float = np.inf) -> Iterator[float]:
        """Tighten until stage `last` is within `tolerance`, leaving TIB out if it needs more bytes
        than `memory`. Each yield is the work of the step to come, in nominal seconds."""
        exact = self._exact
        actions, observations, _ = exact.likelihood.shape
        work = 1e-4 + 1e-9 * (2 * exact.transition.nnz + 10 * exact.reward.size)
        for q_values in qmdp_sequence(exact, tolerance):
            self._lower_to(q_values)
            yield work
        if last == "qmdp":
            return
        self.stage = "fib"
        per_column = exact.transition.nnz / 4 + 4 * exact.reward.size
        work = 1e-4 + 1e-9 * actions * observations * per_column
        yield work
        for q_values in fib_sequence(exact, self.q_values, tolerance):
            self._lower_to(q_values)
            yield work
        if last == "fib" or (needed := Posteriors.bytes_needed(exact)) > memory:
            return
        self.stage = "tib"
        yield 5e-10 * needed
        posteriors = Posteriors.of(exact)
        per_column = posteriors.beliefs.size / 16 + 4 * posteriors.beliefs.shape[0]
        work = 2e-4 + 1e-9 * actions**2 * observations * (per_column + 10 * len(exact.start))
        yield work
        best = np.inf
        for bound in tib_sequence(posteriors, self.q_values, tolerance):
            if (value := float(bound.at(exact.start[None])[0])) < best:
                best, self._two_step, self.at_start = value, bound, min(self.at_start, value)
            yield work

    def _lower_to(self, q_values: np.ndarray) -> None:
        # Both lie above the same fixed point entry by entry, so their minimum does too.
        self.q_values = np.minimum(self.q_values, q_values)
        self.at_start = float((self.q_values @ self._exact.start).max())
