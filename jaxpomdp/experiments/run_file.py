"""A benchmark's CSV, one run to a row. The format is in docs/experiments.md."""

import csv
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from jaxpomdp.errors import InputError, file_error
from jaxpomdp.experiments.results import FAILED, Run, RunKey
from jaxpomdp.reading import quoted
from jaxpomdp.saving import replacing
from jaxpomdp.solvers.solution import Status, TraceRow

COLUMNS = [field.name for field in dataclasses.fields(Run)]
_TEXTS = [field.name for field in dataclasses.fields(Run) if field.type is str]
_LONGEST_FIELD = 2**31 - 1
# What a spreadsheet would take for a formula, a number or a date; and the guard itself.
_NEEDS_GUARD = re.compile(r"[=+\-@']|([-+\d .,:/%e]*\d[-+\d .,:/%e]*|true|false)$", re.IGNORECASE)


def write_runs(path: str, runs: Iterable[Run]) -> None:
    """Replace the whole file in one step, so that a kill never leaves half a row."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for run in runs:
        row = vars(run) | {"trace": json.dumps(run.trace, separators=(",", ":"))}
        guarded = {name: f"'{row[name]}" for name in _TEXTS if _NEEDS_GUARD.match(row[name])}
        writer.writerow(row | guarded)
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def read_runs(path: str) -> dict[RunKey, Run]:
    """A missing or empty file has no runs. One that would lose data to `write_runs` is refused."""
    rows = _numbered_rows(path) if os.path.exists(path) else []
    runs: dict[RunKey, Run] = {}
    header: list[str] = []
    for line, cells in rows:
        try:
            if not header:
                header = _header(cells)
                continue
            run = _run(header, cells)
            if runs.setdefault(run.key, run) is not run:
                raise InputError("this model, method and seed have an earlier row; delete one.")
        except InputError as error:
            raise file_error(path, error, line) from None
    return runs


def _numbered_rows(path: str) -> list[tuple[int, list[str]]]:
    usual_limit = csv.field_size_limit(_LONGEST_FIELD)  # it is global, so it is put back
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except UnicodeDecodeError:
        raise file_error(
            path, "it is not UTF-8 text; save it as CSV UTF-8, or choose another output."
        ) from None
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None
    finally:
        csv.field_size_limit(usual_limit)
    return [(line, cells) for line, cells in rows if any(cells)]


def _header(cells: list[str]) -> list[str]:
    header = [cell.lower() for cell in cells]
    if missing := [name for name in COLUMNS if name not in header]:
        raise InputError(
            f"this is not a benchmark's header: {quoted(','.join(cells))} has no column "
            f"{missing[0]!r}. The header comes first, with commas between its names; "
            "restore it, or choose another output."
        )
    for name in filter(None, header):
        if name not in COLUMNS or header.count(name) > 1:
            raise InputError(f"the extra column {quoted(name)} would be lost; move it elsewhere.")
    return header


def _run(header: list[str], cells: list[str]) -> Run:
    row = dict(zip(header, cells, strict=False))
    if not row.keys() >= set(COLUMNS) or sum(map(bool, cells)) > sum(bool(row[c]) for c in COLUMNS):
        raise InputError("this row's cells do not match the header's columns; mend or delete it.")

    def parsed(name: str, parse: Callable[[str], Any], expected: str) -> Any:
        try:
            return parse(row[name])
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise InputError(
                f"{name} is {quoted(row[name])}, not {expected}; "
                "mend it, or delete the row to repeat its run."
            ) from None

    fields: dict[str, Any] = {name: row[name].removeprefix("'") for name in _TEXTS}
    for name in "model", "method":
        parsed(name, _require_name, "a name")
    fields["seed"] = parsed("seed", int, "a whole number")
    if fields["status"].lower() == FAILED:
        fields["status"] = FAILED
        return Run(**fields)
    fields["status"] = parsed("status", lambda text: Status(text.lower()).value, "a status")
    fields["rounds"] = parsed("rounds", int, "a whole number")
    for name in "seconds", "compile_seconds", "simulated", "simulated_stderr":
        if row[name] or not name.startswith("simulated"):
            fields[name] = parsed(name, _finite, "a plain number with a decimal point")
    trace = parsed("trace", _trace, "a whole trace (spreadsheets cut long cells)")
    _, lower, upper = trace[-1]  # a spreadsheet rounds the columns, which could make them false
    return Run(**fields, lower=lower, upper=upper, gap=upper - lower, trace=trace)


def _require_name(text: str) -> None:
    if not text or not text.isprintable():
        raise ValueError


def _finite(text: str | float) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _trace(text: str) -> list[TraceRow]:
    if not (trace := [TraceRow(*map(_finite, row)) for row in json.loads(text)]):
        raise ValueError
    return trace
