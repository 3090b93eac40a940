"""What a benchmark reports: its runs, and their means."""

import dataclasses
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from jaxpomdp.solvers.solution import TraceRow

FAILED = "failed"


class RunKey(NamedTuple):
    model: str
    method: str
    seed: int


@dataclasses.dataclass(frozen=True)
class Run:
    """One solve, in the model's own sense. A run that failed has an `error` and no numbers."""

    model: str
    method: str
    seed: int
    status: str  # the solve's, or "failed"
    lower: float | None = None
    upper: float | None = None
    gap: float | None = None
    seconds: float | None = None
    compile_seconds: float | None = None
    rounds: int | None = None
    simulated: float | None = None  # the policy's mean return
    simulated_stderr: float | None = None
    objective: str = ""
    device: str = ""
    error: str = ""
    model_id: str = ""
    settings: str = ""  # JSON, of those that are not the default
    trace: list[TraceRow] = dataclasses.field(default_factory=list, repr=False)

    @property
    def key(self) -> RunKey:
        return RunKey(self.model, self.method, self.seed)

    @property
    def failed(self) -> bool:
        return self.status == FAILED


@dataclasses.dataclass(frozen=True)
class Estimate:
    mean: float
    stderr: float | None  # None from a single run

    def __str__(self) -> str:
        return f"{self.mean:.6g}" + ("" if self.stderr is None else f" ({self.stderr:.2g})")


@dataclasses.dataclass(frozen=True)
class Summary:
    """One method on one model. The estimates are over the runs that did not fail."""

    model: str
    method: str
    runs: int  # failures included
    failures: int
    lower: Estimate | None
    upper: Estimate | None
    gap: Estimate | None
    seconds: Estimate | None
    simulated: Estimate | None


@dataclasses.dataclass(frozen=True, repr=False)
class Benchmark:
    """The runs that were asked for, new or resumed. It prints as a table of their summary."""

    runs: list[Run]

    @property
    def summary(self) -> list[Summary]:
        """A row for each model and method, with means and standard errors over the seeds."""
        groups = defaultdict(list)
        for run in self.runs:
            groups[run.model, run.method].append(run)
        return [_summarise(runs) for runs in groups.values()]

    def __repr__(self) -> str:
        summary, columns = self.summary, []
        for field in dataclasses.fields(Summary):
            values = [getattr(row, field.name) for row in summary]
            if any(value is not None for value in values):
                cells = [field.name, *("-" if value is None else str(value) for value in values)]
                width = max(map(len, cells))
                columns.append([cell.ljust(width) for cell in cells])
        table = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        errors = (f"{run.model}, {run.method}: {run.error}" for run in self.runs if run.failed)
        return "\n".join([*table, *(f"failed: {error}" for error in dict.fromkeys(errors))])


def _summarise(runs: list[Run]) -> Summary:
    done = [run for run in runs if not run.failed]
    estimates = {
        name: _estimate([value for run in done if (value := getattr(run, name)) is not None])
        for name in ("lower", "upper", "gap", "seconds", "simulated")
    }
    if len(done) == 1 and done[0].simulated is not None:  # its episodes still give an error
        estimates["simulated"] = Estimate(done[0].simulated, done[0].simulated_stderr)
    return Summary(runs[0].model, runs[0].method, len(runs), len(runs) - len(done), **estimates)


def _estimate(values: list[float]) -> Estimate | None:
    if not values:
        return None
    stderr = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(statistics.mean(values), stderr)
