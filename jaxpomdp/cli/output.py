"""Results on stdout, and progress on stderr."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxpomdp.cli import STARTED
from jaxpomdp.display.progress import status_line
from jaxpomdp.display.text import AtLeast, AtMost, aligned, bounds_text  # noqa: F401

if TYPE_CHECKING:
    from jaxpomdp import Simulation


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
    print(*aligned({key: _shown(value) for key, value in result.summary.items()}), sep="\n")


def _shown(value: object) -> str:
    return f"{value:.8g}" if type(value) is float else "none" if value is None else str(value)


def print_progress(line: str) -> None:
    with contextlib.suppress(OSError):  # a reader that left must not cost the work
        print(line, file=sys.stderr)


@contextlib.contextmanager
def live_progress() -> Iterator[None]:
    with status_line("loading", None, STARTED):
        yield
