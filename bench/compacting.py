"""Time `compact` on solved models, and show what a cap on nodes loses.

JAXPOMDP_CORPUS=FOLDER python bench/compacting.py
"""

import time

from processes import corpus, print_table

import jaxpomdp as jp

CASES = [  # a model, its horizon, the seconds to solve it for, and a cap
    ("machine.POMDP", None, 1, 4),
    ("TagAvoid.pomdp", None, 2, 80),
    ("rocksample:7,8", None, 2, 50),
    ("hallway.POMDP", None, 3, 50),
    ("hallway2.POMDP", 200, 10, 2000),
]
COLUMNS = {
    "model": "",
    "solved nodes": ",",
    "value": ".6g",
    "compact nodes": ",",
    "compact value": ".6g",
    "seconds": ".2f",
    "cap": ",",
    "capped value": ".6g",
    "capped, s": ".2f",
}


def measure(name: str, horizon: int | None, seconds: float, cap: int) -> dict:
    model = jp.load(name if jp.domains.is_built_in(name) else corpus() / name, horizon=horizon)
    policy = jp.solve(model, time_limit=seconds).policy
    began = time.perf_counter()
    small = jp.compact(model, policy)
    between = time.perf_counter()
    capped = jp.compact(model, policy, max_nodes=cap)
    row = [
        f"{name}, horizon {horizon}" if horizon else name,
        *(len(policy.actions), small.original, small.num_nodes, small.value, between - began),
        *(cap, capped.value, time.perf_counter() - between),
    ]
    return dict(zip(COLUMNS, row, strict=True))


if __name__ == "__main__":
    print_table(COLUMNS, [measure(*case) for case in CASES])
