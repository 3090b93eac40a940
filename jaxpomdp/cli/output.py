"""Results on stdout, and progress on stderr."""

import contextlib
import decimal
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from jaxpomdp.cli import STARTED
from jaxpomdp.errors import printable

if TYPE_CHECKING:
    from jaxpomdp import Solution


def bound(value: float, direction: Literal["down", "up"]) -> str:
    """Eight digits, rounded outwards so that the printed bound is true as well."""
    rounding = decimal.ROUND_FLOOR if direction == "down" else decimal.ROUND_CEILING
    return f"{decimal.Context(prec=8, rounding=rounding).create_decimal_from_float(value):g}"


def print_result(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, allow_nan=False))
        return
    width = max(map(len, result))
    for key, value in result.items():
        shown = f"{value:.6g}" if isinstance(value, float) else "none" if value is None else value
        print(f"{key:<{width}}  {printable(str(shown))}")


def _progress_line(solution: "Solution | None") -> str:
    clock = f"{time.perf_counter() - STARTED:6.1f} s"
    if solution is None:
        return clock
    lower, upper = bound(solution.lower, "down"), bound(solution.upper, "up")
    return f"{clock}  lower {lower:<11} upper {upper:<11} gap {solution.gap:.3g}"


@contextlib.contextmanager
def live_progress() -> Iterator[Callable[["Solution"], None]]:
    """A solve's callback: one ticking line in a terminal, and a line a second at most in a log."""
    if not sys.stderr.isatty():
        last = -1.0

        def log(solution: "Solution") -> None:
            nonlocal last
            if solution.seconds >= last + 1:
                last = solution.seconds
                print(_progress_line(solution), file=sys.stderr)

        yield log
        return

    from rich.console import Console
    from rich.live import Live

    latest: list[Solution | None] = [None]
    console = Console(stderr=True, markup=False, highlight=False)
    with Live(console=console, get_renderable=lambda: _progress_line(latest[0]), transient=True):
        yield lambda solution: latest.__setitem__(0, solution)
