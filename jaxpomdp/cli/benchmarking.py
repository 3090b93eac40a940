"""The benchmark command, and the import of the functions that its `--expand` names."""

import contextlib
import dataclasses
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jaxpomdp as jp
from jaxpomdp.cli.commands import gigabytes
from jaxpomdp.cli.output import Result, print_progress
from jaxpomdp.display.text import bounds_text
from jaxpomdp.errors import InputError, printable

if TYPE_CHECKING:
    from jaxpomdp.experiments import Run


def benchmark(
    source: list[str],
    output: str,
    methods: list[str],
    expands: list[str],
    memory: float | None,
    progress: bool | None,
    **settings: Any,
) -> Result:
    """Solve models x methods x seeds into a CSV, and print the means. Run it again to resume."""
    settings["memory"] = gigabytes(memory)
    show = functools.partial(_show, sys.stderr.isatty() if progress is None else progress)
    with contextlib.redirect_stdout(sys.stderr):  # what a user's function prints is no result
        chosen = {name: name.strip() for name in methods} | {
            name: _imported(name) for name in expands
        }
        result = jp.benchmark(source, chosen or "auto", output=output, callback=show, **settings)
    return Result(
        {
            "output": output,
            "summary": [dataclasses.asdict(row) for row in result.summary],
            "runs": [vars(run) for run in result.runs],
        },
        text=str(result),
        exit_code=int(all(run.failed for run in result.runs)),
    )


def _imported(name: str) -> Callable:
    if ":" not in name:
        raise InputError(f"--expand takes MODULE:FUNCTION, not {name!r}.")
    sys.path.append(os.getcwd())  # last, so that no file here takes the place of a library
    try:
        function = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise InputError(f"--expand {name!r} cannot be imported: {cause}") from None
    if not callable(function):
        raise InputError(f"--expand {name!r} is not a function.")
    return function


def _show(is_wanted: bool, run: "Run") -> None:
    """Failures are shown even where progress is not wanted."""
    if not (run.failed or is_wanted):
        return
    outcome = run.error
    if run.trace:
        outcome = f"{run.seconds:.1f} s  {bounds_text(*run.trace[-1][1:])}"
    print_progress(f"{run.model}, {run.method}, seed {run.seed}: {run.status}  {outcome}")
