"""Time, cold, how soon the gap closes on every model that reference.tsv shows closed to 0.001.

JAXPOMDP_CORPUS=FOLDER python bench/closing.py
"""

import csv
import math
import statistics
import tempfile
import time
from pathlib import Path

from processes import corpus, print_table, run_jaxpomdp

GAP = 1e-3
COLUMNS = {"model": "", "lower": ".7g", "upper": ".7g", "closed, s": ".2f", "seconds": ".2f"}


def closed_models() -> list[str]:
    """The table's six digits can leave a closed gap a little over 0.001."""
    with (corpus() / "reference.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["lower"]]
    return [row["file"] for row in rows if float(row["upper"]) - float(row["lower"]) < 1.02 * GAP]


def measure(name: str, policy: Path) -> dict:
    solved, finished = run_jaxpomdp("solve", corpus() / name, "-o", policy)
    closed = (seconds for seconds, lower, upper in solved["trace"] if upper - lower <= GAP)
    return solved | {
        "model": name,
        "closed, s": next(closed, math.inf),
        "seconds": finished.seconds,
    }


def warm_tiger() -> float:
    import jaxpomdp as jp

    model, times = jp.load("tiger"), []
    for _ in range(6):
        began = time.perf_counter()
        assert jp.solve(model).gap <= GAP
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(name, Path(scratch) / "policy.npz") for name in closed_models()]
    print_table(COLUMNS, sorted(rows, key=lambda row: row["closed, s"]))
    print(f"{len(rows)} models; tiger, warm: {warm_tiger():.3f} s")


if __name__ == "__main__":
    main()
