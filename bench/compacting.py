"""Time `compact` on solved models, and show what a cap on nodes loses.

JAXPOMDP_CORPUS=FOLDER python bench/compacting.py [MODEL ...]
"""

import sys
import time

from processes import corpus, print_table

import jaxpomdp as jp

MODELS = ["tiger", "bridge", "hallway2.POMDP", "machine.POMDP", "TagAvoid.pomdp", "rocksample:7,8"]
SOLVE_SECONDS, CAP = 3, 50
COLUMNS = {
    "model": "",
    "solved nodes": ",",
    "value": ".6g",
    "nodes": ",",
    "compact value": ".6g",
    "seconds": ".2f",
    f"value with {CAP} nodes": ".6g",
    "capped, s": ".2f",
}


def measure(name: str) -> dict:
    model = jp.load(name if jp.domains.is_built_in(name) else corpus() / name)
    policy = jp.solve(model, time_limit=SOLVE_SECONDS).policy
    began = time.perf_counter()
    small = jp.compact(model, policy)
    between = time.perf_counter()
    capped = jp.compact(model, policy, max_nodes=CAP)
    row = name, len(policy.actions), small.original, small.num_nodes, small.value, between - began
    return dict(zip(COLUMNS, [*row, capped.value, time.perf_counter() - between], strict=True))


if __name__ == "__main__":
    print_table(COLUMNS, [measure(name) for name in sys.argv[1:] or MODELS])
