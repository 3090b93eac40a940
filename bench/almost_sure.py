"""The time and memory of `decide`, each case in a new process.

python bench/almost_sure.py [CASE...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from processes import print_table, run

import jaxpomdp as jp


def two_maps(rows: int = 10, columns: int = 15) -> jp.Model:
    """A robot crosses one of two grids, whose traps differ, and senses traps next to it."""
    cells = rows * columns
    row, column = np.divmod(np.arange(2 * cells) % cells, columns)
    base, is_goal = np.arange(2 * cells) // cells * cells, np.arange(2 * cells) % cells == cells - 1
    is_trap = (np.random.default_rng(0).random(2 * cells) < 0.08) & ~is_goal & (row + column > 1)
    moves = [
        base + np.clip(row + down, 0, rows - 1) * columns + np.clip(column + right, 0, columns - 1)
        for down, right in ((-1, 0), (0, 1), (1, 0), (0, -1))
    ]
    stay = np.eye(2 * cells)
    slipping = [0.9 * stay[move] + 0.1 * stay for move in moves]
    sensed = 2 * (row * columns + column) + is_trap[moves].any(axis=0)
    return jp.pomdp(
        transition=np.where((is_trap | is_goal)[:, None], stay, slipping),
        observation=[stay[sensed]] * 4,
        reward=np.zeros((4, 2 * cells)),
        start=(stay[0] + stay[cells]) / 2,
        priorities=np.select([is_trap, is_goal], [3, 2], 1),
    )


def belt(length: int = 20) -> jp.Model:
    """A part may be on a belt or at home. Pressing may start it, so every subset is a support."""
    waiting = np.roll(np.eye(length + 1), 1, axis=1)
    waiting[0] = np.eye(length + 1)[0]
    pressing = waiting.copy()
    pressing[0, :2] = 0.5
    seen = np.tile([1.0, 0], (length + 1, 1))
    seen[-1] = 0.5  # at the end it may ring
    return jp.pomdp(
        transition=[waiting, pressing],
        observation=[seen] * 2,
        reward=np.zeros((2, length + 1)),
        start=waiting[0],
        priorities={1: [0], 2: [length], 3: [length // 2]},
    )


def leaving_rocks() -> tuple[jp.Model, dict]:
    model = jp.load("rocksample:8,9")
    return model, {"reach": model.terminal}


CASES = {
    "two-maps": lambda: (two_maps(), {}),
    "belt-reach": lambda: (belt(21), {"reach": [21]}),
    "belt-buchi": lambda: (belt(), {"buchi": [20]}),
    "belt-parity": lambda: (belt(), {}),
    "revealing-belt-parity": lambda: (jp.almost_sure.revealing_extension(belt()), {}),
    "rocksample-reach": leaving_rocks,
}


def measure(name: str) -> dict:
    """A model with priorities is read from a file, and reading counts."""
    (model, objective), decide, load = CASES[name](), jp.decide, jp.load
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.pomdp"
        if not objective:
            jp.save_model(path, model)
        began = time.perf_counter()
        verdict = decide(model if objective else load(path), **objective)
        seconds = time.perf_counter() - began
    found = {"Answer": verdict.answer, "Step": verdict.step, "Supports": verdict.supports or 0}
    return {"Case": name, "States": model.num_states, **found, "Seconds": seconds}


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(sys.argv[2])))
        return
    rows = []
    for name in sys.argv[1:] or CASES:
        finished = run(sys.executable, __file__, "--child", name)
        whole = {"Whole process": finished.seconds, "GB": finished.gigabytes}
        rows.append(json.loads(finished.output) | whole)
    columns = {"Case": "", "States": ",", "Supports": ",", "Answer": "", "Step": ""}
    print_table(columns | {"Seconds": ".2f", "Whole process": ".1f", "GB": ".2f"}, rows)


if __name__ == "__main__":
    main()
