"""The time and memory of every feature at three sizes, and whether they grow faster than its job.

python bench/features.py [FEATURE...] [--sizes small usual large] [--python-only] [--json FILE]
python bench/features.py --agent MODEL [--policy FILE]

Each feature and size has a new process. In Python, cold is the first call and warm the median of
later ones; memory is the most that a warm call adds to the process, as Linux reports it. A command
is timed whole: cold with no compiled code on disk, and warm with what the cold run left there.
"""

import argparse
import contextlib
import ctypes
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from features_jobs import FEATURES, stepper
from processes import print_table, run

import jaxpomdp as jp

SIZES = "small", "usual", "large"
NOISE = 1.5  # the factor by which two timings of one thing can differ
LEAST_MEGABYTES = 1.0  # less than this is the allocator's doing
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
SCRIPT = Path(__file__).resolve()


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    from jax import block_until_ready

    began = time.perf_counter()
    result = call()
    if not isinstance(result, np.generic | None):  # where looking would cost more than the call
        block_until_ready(result)
    return time.perf_counter() - began, result


def warm_times(call: Callable[[], Any], seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timed(call)[0])
    return times


def added_megabytes(call: Callable[[], Any]) -> float:
    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3

    # Or the call would reuse, unseen, what earlier ones freed. A call makes the settings count.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 16)
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)
    timed(call)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    timed(call)
    return peak() - before


def in_python(name: str, size: str) -> dict[str, Any]:
    feature = FEATURES[name]
    job = feature.prepare(feature.sizes[SIZES.index(size)])
    cold, result = timed(job.call)
    work = job.work(result) if callable(job.work) else job.work
    del result
    times = {"cold": cold, "warm": statistics.median(warm_times(job.call, 0.3))}
    return {"work": work, **times, "megabytes": added_megabytes(job.call), "command": job.command}


def on_command_line(command: str) -> dict[str, float]:
    cache = (
        "JAX_ENABLE_COMPILATION_CACHE=true",
        "JAX_COMPILATION_CACHE_DIR=compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0",
    )
    words = "env", *cache, sys.executable, "-P", "-m", "jaxpomdp", *command.split(), "--json"
    cold, warm = run(*words), run(*words)
    return {
        "command_cold": cold.seconds,
        "command_warm": warm.seconds,
        "command_megabytes": 1e3 * cold.gigabytes,
    }


def measure(name: str, size: str, python_only: bool) -> dict[str, Any]:
    print(name, size, file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = json.loads(run(sys.executable, SCRIPT, "--child", name, size).output)
        if found["command"] and not python_only:
            found |= on_command_line(found["command"])
    return found


def growth(usual: dict[str, Any], large: dict[str, Any]) -> dict[str, Any]:
    """Each figure's factor from the usual size to the large one, and those that outgrow the job."""
    factors = {
        key: large[key] / max(usual[key], LEAST_MEGABYTES if "megabytes" in key else 0)
        for key in usual
        if key != "command"
    }
    faster = [key for key, factor in factors.items() if factor > NOISE * factors["work"]]
    return {"factors": factors, "faster_than_job": faster}


def row(name: str, found: dict[str, Any]) -> dict[str, str]:
    def across(key: str, scale: float = 1) -> str:
        figures = (found[size][key] * scale for size in SIZES if key in found.get(size, ()))
        return " / ".join(f"{x:,.0f}" if x >= 100 else f"{x:.2g}" for x in figures)

    factors = found.get("factors")
    return {
        "feature": name,
        "job": f"{across('work')} {FEATURES[name].unit}",
        "cold, ms": across("cold", 1e3),
        "warm, ms": across("warm", 1e3),
        "MB": across("megabytes"),
        "command cold, s": across("command_cold"),
        "command warm, s": across("command_warm"),
        "command MB": across("command_megabytes"),
        "growth of job, time, memory": ", ".join(
            f"{factors[key]:.1f}" for key in ("work", "warm", "megabytes") if factors
        ),
        "outgrows the job": ", ".join(found.get("faster_than_job", ())),
    }


def help_seconds() -> float:
    return statistics.median(
        run(sys.executable, "-P", "-m", "jaxpomdp", "--help").seconds for _ in range(5)
    )


def time_agent(source: str, saved: str | None) -> None:
    model = jp.load(source)
    policy = jp.load_policy(saved, model) if saved else jp.solve(model).policy
    times = [1e6 * seconds for seconds in warm_times(stepper(model, policy, 2000), 1.0)]
    found = {"nodes": len(policy.actions), "median, us": statistics.median(times)}
    found |= {"model": Path(source).name, "mean, us": statistics.mean(times)}
    print_table({"model": "", "nodes": ",", "median, us": ".0f", "mean, us": ".0f"}, [found])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--python-only", action="store_true", help="leave out the commands")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--agent", metavar="MODEL", help="time only an agent's step on this model")
    parser.add_argument("--policy", metavar="FILE", help="for --agent, in place of a default solve")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(in_python(*arguments.child)))
    if arguments.agent:
        return time_agent(arguments.agent, arguments.policy)
    for name in set(arguments.features) - FEATURES.keys():
        parser.error(f"unknown feature {name!r}; choose from {', '.join(FEATURES)}")
    results: dict[str, dict[str, Any]] = {}
    report = {"help_seconds": help_seconds(), "features": results}
    for name in arguments.features or FEATURES:
        found = {size: measure(name, size, arguments.python_only) for size in arguments.sizes}
        if {"usual", "large"} <= found.keys():
            found |= growth(found["usual"], found["large"])
        results[name] = {"unit": FEATURES[name].unit, **found}
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))
    rows = [row(name, found) for name, found in results.items()]
    print_table(dict.fromkeys(rows[0], ""), rows)
    print(f"jaxpomdp --help: {report['help_seconds']:.3f} s")


if __name__ == "__main__":
    main()
