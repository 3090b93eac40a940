"""Cold finite-horizon solves through the command line, each verified.

JAXPOMDP_CORPUS=FOLDER python bench/horizons.py
"""

import tempfile
from pathlib import Path

from processes import corpus, print_table, run_jaxpomdp

SECONDS = 15
COLUMNS = {
    "model": "",
    "horizon": "d",
    "lower": ".6g",
    "upper": ".6g",
    "status": "",
    "verified": ".6g",
    "solve and verify, s": ".1f",
    "GB": ".2f",
}


def main() -> None:
    rows, files = [], corpus()
    problems = [
        (files / "hallway2.POMDP", 50),
        ("rocksample:7,8", 30),
        (files / "TagAvoid.pomdp", 30),
        (files / "bridge-repair.POMDP", 20),
        ("tiger", 1000),
    ]
    for source, horizon in problems:
        with tempfile.TemporaryDirectory() as scratch:
            policy = Path(scratch) / "policy.npz"
            flags = "--horizon", horizon, "--time", SECONDS, "-o", policy
            solved, solving = run_jaxpomdp("solve", source, *flags)
            verified, verifying = run_jaxpomdp("verify", source, policy)
        measured = {
            "model": Path(source).stem,
            "verified": verified["guaranteed"],
            "solve and verify, s": solving.seconds + verifying.seconds,
            "GB": solving.gigabytes,
        }
        rows.append(solved | measured)
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
