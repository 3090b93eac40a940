"""Results on stdout, and progress on stderr."""

import contextlib
import decimal
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxpomdp.cli import STARTED
from jaxpomdp.errors import printable

if TYPE_CHECKING:
    from jaxpomdp import Simulation, Solution


class AtLeast(float):
    """A lower bound. It prints with eight digits, rounded so that what is printed is true too."""

    _rounding = decimal.ROUND_FLOOR

    def __str__(self) -> str:
        return f"{decimal.Context(8, self._rounding).create_decimal_from_float(self):g}"


class AtMost(AtLeast):
    _rounding = decimal.ROUND_CEILING


class Result(NamedTuple):
    summary: dict[str, Any]
    details: dict[str, Any] | None = None  # in JSON only
    text: str | None = None  # printed in place of the summary
    exit_code: int = 0


def simulation_result(simulation: "Simulation", objective: str) -> Result:
    episodes = len(simulation.returns)
    return Result(
        {
            "mean": simulation.mean,
            "stderr": simulation.stderr if episodes > 1 else None,
            "objective": objective,
            "episodes": episodes,
            "steps": simulation.steps,
            "surprises": simulation.surprises,
        }
    )


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.summary | (result.details or {}), allow_nan=False))
        return
    if result.text is not None:
        encoding = sys.stdout.encoding or "utf-8"  # names may hold what it cannot
        print(result.text.encode(encoding, "backslashreplace").decode(encoding))
        return
    width = max(map(len, result.summary))
    for key, value in result.summary.items():
        shown = f"{value:.8g}" if type(value) is float else "none" if value is None else str(value)
        print(f"{key:<{width}}  {printable(shown)}")


def print_progress(line: str) -> None:
    with contextlib.suppress(OSError):  # a reader that left must not cost the work
        print(line, file=sys.stderr)


def bounds_text(lower: float, upper: float) -> str:
    return f"lower {AtLeast(lower)!s:<11} upper {AtMost(upper)!s:<11} gap {upper - lower:.3g}"


def _progress_line(solution: "Solution | None") -> str:
    clock = f"{time.perf_counter() - STARTED:6.1f} s"
    if solution is None:
        return f"{clock}  loading"
    return f"{clock}  {bounds_text(solution.lower, solution.upper)}"


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[["Solution"], None]]:
    """A solve's callback: one ticking line in a terminal, and a line a second at most in a log."""
    if not sys.stderr.isatty():
        last = -1.0

        def log(solution: "Solution") -> None:
            nonlocal last
            if solution.seconds >= last + 1:
                last = solution.seconds
                print_progress(_progress_line(solution))

        yield log
        return

    from rich.console import Console
    from rich.live import Live

    latest: list[Solution | None] = [None]
    console = Console(stderr=True, markup=False, highlight=False)
    with Live(console=console, get_renderable=lambda: _progress_line(latest[0]), transient=True):
        yield lambda solution: latest.__setitem__(0, solution)
