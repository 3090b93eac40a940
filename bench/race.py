"""Race jaxpomdp against SARSOP, each in turn on the same file. docs/benchmarks.md has the rules.

python bench/race.py PATH/TO/pomdpsol [MODEL ...]
"""

import argparse
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

FLAT_MODELS = [
    "hallway",
    "hallway2",
    "tiger-grid",
    "aloha.30",
    "mit",
    "pentagon",
    "query.s4",
    "machine",
]
COLUMNS = {
    "model": "",
    "SARSOP lower": ".6g",
    "SARSOP upper": ".6g",
    "lower": ".6g",
    "upper": ".6g",
    "SARSOP, s": ".1f",
    "cold, s": ".2f",
    "warm, s": ".2f",
    "policy speed-up": ".1f",
    "gap speed-up": ".1f",
    "gap ratio": ".2f",
    "verified": ".6g",
    "simulated": "",
}
# The second solve in one process, stopped at the target. Prints its seconds, or inf.
WARM_RUN = """
import sys, jaxpomdp as jp
model, target, limit = jp.load(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
jp.solve(model, max_rounds=1)
trace = jp.solve(model, time_limit=limit, callback=lambda now: now.lower >= target).trace
print(next((row.seconds for row in trace if row.lower >= target), "inf"))
"""


class Row(NamedTuple):
    seconds: float
    lower: float
    upper: float


def first_time(trace: list[Row], lower: float = -math.inf, gap: float = math.inf) -> float:
    reached = (row.seconds for row in trace if row.lower >= lower and row.upper - row.lower <= gap)
    return next(reached, math.inf)


def run_sarsop(program: Path, model: Path, seconds: float, scratch: Path) -> list[Row]:
    """Its trace, with its loading time added."""
    command = [program, model, "--precision", "0.001", "--timeout", str(seconds)]
    output = subprocess.check_output(command, cwd=scratch, text=True)
    loading = float(re.findall(r"loading time\s*:\s*([\d.]+)s", output)[0])
    rows = [
        line.split() for line in output.splitlines() if re.match(r"\s*[\d.]+\s+\d+\s+\d+", line)
    ]
    return [Row(loading + float(row[0]), float(row[3]), float(row[4])) for row in rows]


def run_jaxpomdp(*arguments: object) -> tuple[dict[str, Any], float]:
    """A command's result, and the seconds from starting its process to reading that."""
    command = [sys.executable, "-m", "jaxpomdp", *map(str, arguments), "--json"]
    cold = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cold, text=True) as process:
        line = next(iter(process.stdout or ()), "")
        elapsed = time.perf_counter() - began
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return json.loads(line), elapsed


def race(program: Path, model: Path, seconds: float, scratch: Path) -> dict[str, Any]:
    if run_jaxpomdp("info", model)[0]["objective"] == "cost":
        sys.exit(f"{model} has costs, which SARSOP would maximise.")
    theirs = run_sarsop(program, model, seconds, scratch)
    final, policy = theirs[-1], scratch / "policy.npz"
    solved, elapsed = run_jaxpomdp("solve", model, "--time", final.seconds, "-o", policy)
    launch = elapsed - solved["seconds"]  # the interpreter's start, which the command cannot see
    ours = [Row(launch + row[0], *row[1:]) for row in solved["trace"]]
    in_time = [row for row in ours if row.seconds <= final.seconds] or ours[:1]
    warm = [sys.executable, "-c", WARM_RUN, model, str(final.lower), str(final.seconds)]
    simulated, _ = run_jaxpomdp("simulate", model, "--policy", policy, "--episodes", 10_000)
    gap = final.upper - final.lower
    their_time, our_time = first_time(theirs, final.lower), first_time(ours, final.lower)
    return {
        "model": model.stem,
        "device": solved["device"],
        "SARSOP lower": final.lower,
        "SARSOP upper": final.upper,
        "lower": solved["lower"],
        "upper": solved["upper"],
        "SARSOP, s": their_time,
        "cold, s": our_time,
        "warm, s": float(subprocess.check_output(warm)),
        "policy speed-up": their_time / our_time,
        "gap speed-up": first_time(theirs, gap=gap) / first_time(ours, gap=gap),
        "gap ratio": (in_time[-1].upper - in_time[-1].lower) / gap if gap else math.inf,
        "verified": run_jaxpomdp("verify", model, policy)[0]["guaranteed"],
        "simulated": f"{simulated['mean']:.5g} ± {simulated['stderr']:.2g}",
    }


def print_table(results: list[dict[str, Any]]) -> None:
    """In Markdown. A speed-up of 0 means that the target was never reached."""
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for result in results:
        print(f"| {' | '.join(format(result[name], spec) for name, spec in COLUMNS.items())} |")
    print()
    for name in "policy speed-up", "gap speed-up", "gap ratio":
        values = [result[name] for result in results]
        mean = statistics.geometric_mean(values) if min(values) > 0 else 0
        print(f"{name}: geometric mean {mean:.3g}, from {min(values):.3g} to {max(values):.3g}")
    print(
        f"{results[0]['device']}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, jaxlib {version('jaxlib')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pomdpsol", type=Path)
    parser.add_argument(
        "models",
        type=Path,
        nargs="*",
        help="default: the eight flat models, from $JAXPOMDP_CORPUS/models",
    )
    parser.add_argument("--seconds", type=float, default=60, help="SARSOP's solving time")
    arguments = parser.parse_args()
    corpus = Path(os.environ.get("JAXPOMDP_CORPUS", "")) / "models"
    models = arguments.models or [corpus / f"{name}.POMDP" for name in FLAT_MODELS]
    for path in arguments.pomdpsol, *models:
        if not path.is_file():
            parser.error(f"{path} is not a file; give the models' paths or set JAXPOMDP_CORPUS")
    results = []
    for model in models:
        print(f"racing {model.name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            results.append(
                race(
                    arguments.pomdpsol.resolve(), model.resolve(), arguments.seconds, Path(scratch)
                )
            )
    print_table(results)


if __name__ == "__main__":
    main()
