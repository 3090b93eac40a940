"""Check and time jaxpomdp on JAX's default device, and write the results as JSON.

python bench/gpu.py -o gpu.json [--sarsop PATH/TO/pomdpsol]

On a GPU it takes under 8 minutes. On a CPU it runs small, to show that it still works.
"""

import argparse
import json
import math
import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from kernels import COLUMNS as KERNEL_COLUMNS
from kernels import copy_rate, product_rate, time_kernels
from processes import corpus, print_table
from race import FLAT, LARGE, first_time, run_sarsop

import jaxpomdp as jp

RACE_COLUMNS = {
    "model": "",
    "SARSOP gap": ".4g",
    "SARSOP, s": ".1f",
    "warm, s": ".3f",
    "gap speed-up": ".0f",
    "lower": ".6g",
    "upper": ".6g",
    "gap ratio": ".2g",
    "verified": ".6g",
}
WARM_SEEDS = 1, 2, 3


def dense_model(states: int, actions: int = 5, observations: int = 16) -> jp.Model:
    rng = np.random.default_rng(0)
    return jp.pomdp(
        transition=rng.dirichlet(np.full(states, 0.1), (actions, states)),
        observation=rng.dirichlet(np.ones(observations), (actions, states)),
        reward=rng.normal(size=(actions, states)),
        discount=0.95,
    )


def solved_by_sarsop(program: Path, paths: list[Path], seconds: float) -> list[list]:
    """Its traces. It has one core to each model, and the runs end before ours begin."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(lambda path: run_sarsop(program, path, seconds)[0], paths))


def warm_up(model: jp.Model) -> float:
    """With `max_rounds`, a solve waits for the compiler. Returns its seconds of compiling."""
    settings = {"max_rounds": 1, "gap": 0, "progress": False}
    return jp.solve(model, devices=jax.devices()[:1], **settings).compile_seconds


def race(model: jp.Model, theirs: list, longest: float) -> dict[str, Any]:
    """The median of warm solves to SARSOP's final gap."""
    gap = theirs[-1].upper - theirs[-1].lower
    traces = [jp.solve(model, gap=gap, time_limit=longest, seed=seed).trace for seed in WARM_SEEDS]
    times, their_time = (
        [first_time(trace, gap=gap) for trace in traces],
        first_time(theirs, gap=gap),
    )
    return {
        "SARSOP gap": gap,
        "SARSOP, s": their_time,
        "warm runs": traces,
        "warm, s": statistics.median(times),
        "gap speed-up": their_time / statistics.median(times),
        "traces": {"SARSOP": theirs},
    }


def add_solve(row: dict[str, Any], model: jp.Model, seconds: float) -> None:
    solution = jp.solve(model, time_limit=seconds)
    row["lower"], row["upper"] = solution.lower, solution.upper
    row["gap ratio"], row["verified"] = solution.gap / row["SARSOP gap"], jp.verify(model, solution)
    row["traces"] = {"jaxpomdp": solution.trace} | row.get("traces", {})


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return jax.tree.map(
        lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, value
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="default: the race's, in $JAXPOMDP_CORPUS/models")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--sarsop", type=Path, help="pomdpsol; without it there are no speed-ups")
    parser.add_argument("--sarsop-seconds", type=float, default=60)
    parser.add_argument("--seconds", type=float, default=1, help="of each model's last solve")
    arguments = parser.parse_args()
    began, device = time.perf_counter(), jax.devices()[0]
    is_small = device.platform == "cpu"
    paths = [corpus() / name for name in FLAT + LARGE]
    has_corpus = not is_small and all(path.is_file() for path in paths)
    built_in = ["rocksample:4,4"] if is_small else ["tag", "rocksample:7,8", "rocksample:11,11"]
    names = arguments.models or (list(map(str, paths)) if has_corpus else built_in)
    if arguments.sarsop and not all(Path(name).is_file() for name in [arguments.sarsop, *names]):
        parser.error("SARSOP needs its program and model files; set JAXPOMDP_CORPUS or name them")
    report: dict[str, Any] = {
        "device": device.device_kind,
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("jaxpomdp", "jax", "jaxlib", "numpy", "scipy")},
        "runtime": device.client.platform_version,
        "product, multiply-adds/s": product_rate(),
        "copy, bytes/s": copy_rate(),
    }

    def save() -> None:
        report["seconds"] = time.perf_counter() - began
        arguments.output.write_text(json.dumps(strict(report), allow_nan=False))

    states, beliefs, vectors = (20, 64, 16) if is_small else (1000, 65_536, 1024)
    report["kernels"] = time_kernels(dense_model(states), beliefs, vectors)
    print_table(KERNEL_COLUMNS, report["kernels"])
    save()
    models = [jp.load(name) for name in names]
    rows = [dict.fromkeys(RACE_COLUMNS, math.nan) | {"model": Path(name).stem} for name in names]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for row, seconds in zip(rows, threads.map(warm_up, models), strict=True):
            row["compiling, s"] = seconds
    report["race"] = rows
    if arguments.sarsop:
        files, seconds = list(map(Path, names)), arguments.sarsop_seconds
        traces = solved_by_sarsop(arguments.sarsop.resolve(), files, seconds)
        for row, model, theirs in zip(rows, models, traces, strict=True):
            row |= race(model, theirs, seconds / 4)
            save()
    for row, model in zip(rows, models, strict=True):
        add_solve(row, model, arguments.seconds)
        save()
    print_table(RACE_COLUMNS, report["race"])
    if arguments.sarsop:
        ratios = [row["gap speed-up"] for row in report["race"]]
        report["gap speed-up"] = statistics.geometric_mean(ratios) if min(ratios) > 0 else 0
        print(f"warm gap speed-up: geometric mean {report['gap speed-up']:.0f}")
        save()
    if wrong := [row["kernel"] for row in report["kernels"] if not row["error"] < 1e-4]:
        parser.exit(1, f"{', '.join(wrong)} disagreed with the oracle\n")
    if wrong := [row["model"] for row in report["race"] if not is_earned(row)]:
        parser.exit(1, f"the policy for {', '.join(wrong)} does not earn its bound\n")


def is_earned(row: dict[str, Any]) -> bool:
    return row["lower"] <= row["verified"] <= row["upper"]


if __name__ == "__main__":
    main()
