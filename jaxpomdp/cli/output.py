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
    from jaxpomdp import Solution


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


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.summary | (result.details or {}), allow_nan=False))
        return
    width = max(map(len, result.summary))
    for key, value in result.summary.items():
        shown = f"{value:.8g}" if type(value) is float else "none" if value is None else str(value)
        print(f"{key:<{width}}  {printable(shown)}")


def _progress_line(solution: "Solution | None") -> str:
    clock = f"{time.perf_counter() - STARTED:6.1f} s"
    if solution is None:
        return f"{clock}  loading"
    lower, upper = AtLeast(solution.lower), AtMost(solution.upper)
    return f"{clock}  lower {lower!s:<11} upper {upper!s:<11} gap {solution.gap:.3g}"


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[["Solution"], None]]:
    """A solve's callback: one ticking line in a terminal, and a line a second at most in a log."""
    if not sys.stderr.isatty():
        last = -1.0

        def log(solution: "Solution") -> None:
            nonlocal last
            if solution.seconds >= last + 1:
                last = solution.seconds
                with contextlib.suppress(OSError):  # a reader that left must not cost the policy
                    print(_progress_line(solution), file=sys.stderr)

        yield log
        return

    from rich.console import Console
    from rich.live import Live

    latest: list[Solution | None] = [None]
    console = Console(stderr=True, markup=False, highlight=False)
    with Live(console=console, get_renderable=lambda: _progress_line(latest[0]), transient=True):
        yield lambda solution: latest.__setitem__(0, solution)
