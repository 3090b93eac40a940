"""Solve the largest models cold, with default settings, and verify the saved policies.

python bench/scale.py [--seconds 300] [MODEL ...]
"""

import argparse
import tempfile
from pathlib import Path

from processes import print_table, run_jaxpomdp

COLUMNS = {
    "model": "",
    "states": ",",
    "load, s": ".1f",
    "lower": ".5g",
    "upper": ".5g",
    "last bound, s": ".0f",
    "seconds": ".0f",
    "GB": ".1f",
    "nodes": ",",
    "verified": ".5g",
}


def measure(model: str, seconds: float, policy: Path) -> dict:
    sizes, loading = run_jaxpomdp("info", model)
    solved, finished = run_jaxpomdp("solve", model, "--time", seconds, "-o", policy)
    return solved | {
        "model": Path(model).name,
        "states": sizes["states"],
        "load, s": loading.seconds,
        "last bound, s": solved["trace"][-1][0],
        "seconds": finished.seconds,
        "GB": finished.gigabytes,
        "verified": run_jaxpomdp("verify", model, policy)[0]["guaranteed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["rocksample:13,13", "rocksample:15,15"])
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    rows = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(model, arguments.seconds, Path(scratch) / "policy.npz"))
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
