"""Time the exact method against pomdp-solve, each in turn on the same file and horizon.

python bench/exact.py PATH/TO/pomdp-solve [FILE[:HORIZON] ...] [--select]

A file without a horizon gets the first at which pomdp-solve has used 6 s of processor time. It is
left out if pomdp-solve converges sooner, or does not finish that step within 30 s.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from processes import corpus, print_table, run_jaxpomdp

import jaxpomdp as jp

FILES = [
    "4x3.95.POMDP",
    "4x4.95.POMDP",
    "4x5x2.95.POMDP",
    "bridge-repair.POMDP",
    "bulkhead.A.POMDP",
    "cheese.95.POMDP",
    "cheng.D3-1.POMDP",
    "cheng.D4-1.POMDP",
    "cheng.D5-1.POMDP",
    "hallway.POMDP",
    "learning.c2.POMDP",
    "mini-hall2.POMDP",
    "network.POMDP",
    "paint.95.POMDP",
    "query.s2.POMDP",
    "saci-s12-a6-z5.95.POMDP",
    "shuttle.95.POMDP",
    "tiger.95.POMDP",
]
LEAST_SECONDS, MOST_SECONDS = 6, 30  # above 5, so that the timed run takes 5 s despite noise
BELIEFS = 10_000
COLUMNS = {
    "model": "",
    "states": "",
    "horizon": "",
    "pomdp-solve, s": ".1f",
    "cold, s": ".2f",
    "speed-up": ".1f",
    "pomdp-solve's vectors": "",
    "vectors": "",
    "gap": ".0e",
    "most below": ".0e",
    "most above": ".0e",
}


def first_long_horizon(program: Path, file: Path, scratch: Path) -> int | None:
    limited = ["sh", "-c", f'ulimit -c 0; ulimit -t {MOST_SECONDS}; exec "$@"', "sh"]
    command = [*limited, program, "-pomdp", file, "-o", scratch / "probe"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            found = re.match(r"Epoch: (\d+).*\(([\d.]+) total\)", line)
            if found and float(found[2]) >= LEAST_SECONDS:
                child.kill()
                return int(found[1])
    return None


def compare(program: Path, file: Path, horizon: int, scratch: Path) -> dict[str, Any]:
    command = [program, "-pomdp", file, "-horizon", str(horizon), "-o", scratch / "theirs"]
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    their_seconds = time.perf_counter() - began
    policy = scratch / "ours.npz"
    solved, finished = run_jaxpomdp(
        "solve", file, "--method", "exact", "--horizon", horizon, "-o", policy
    )
    if solved["status"] not in ("gap", "stalled"):  # rounding alone can exceed the default gap
        sys.exit(f"{file.name} ended with the status {solved['status']}.")

    # Both write values that are maximised. Few of the beliefs are near the centre.
    model = jp.load(file, horizon=horizon)
    (written,) = scratch.glob("theirs*.alpha")
    theirs = np.array(written.read_text().split(), float).reshape(-1, 1 + model.num_states)[:, 1:]
    drawn = np.random.default_rng(0).dirichlet(np.full(model.num_states, 0.3), BELIEFS)
    beliefs = np.vstack([model.start, drawn])
    leads = jp.load_policy(policy, model).best(beliefs)[0] - (beliefs @ theirs.T).max(axis=1)
    return {
        "model": file.stem,
        "states": model.num_states,
        "horizon": horizon,
        "pomdp-solve, s": their_seconds,
        "cold, s": finished.seconds,
        "speed-up": their_seconds / finished.seconds,
        "pomdp-solve's vectors": len(theirs),
        "vectors": solved["vectors"],
        "gap": solved["upper"] - solved["lower"],
        "most below": max(0, -leads.min()),
        "most above": max(0, leads.max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="pomdp-solve")
    parser.add_argument("problems", nargs="*", help="paths, or names in $JAXPOMDP_CORPUS/models")
    parser.add_argument("--select", action="store_true", help="only print the horizons")
    arguments = parser.parse_args()
    problems = []
    for problem in arguments.problems or FILES:
        name, horizon = re.fullmatch(r"(.*?)(?::(\d+))?", problem).groups()
        problems.append((Path(name) if Path(name).is_file() else corpus() / name, horizon))
    for path in arguments.program, *(file for file, _ in problems):
        if not path.is_file():
            parser.error(f"{path} is not a file; give the models' paths or set JAXPOMDP_CORPUS")
    program, rows = arguments.program.resolve(), []
    for file, given in problems:
        with tempfile.TemporaryDirectory() as scratch:
            horizon = int(given) if given else first_long_horizon(program, file, Path(scratch))
            print(f"{file.name}:{horizon or 'left out'}", file=sys.stderr)
            if horizon and not arguments.select:
                rows.append(compare(program, file, horizon, Path(scratch)))
                print(rows[-1], file=sys.stderr)
    if rows:
        print_table(COLUMNS, rows)
        ratios = [row["speed-up"] for row in rows]
        mean = statistics.geometric_mean(ratios)
        print(f"speed-up: geometric mean {mean:.3g}, {min(ratios):.3g} to {max(ratios):.3g}")


if __name__ == "__main__":
    main()
