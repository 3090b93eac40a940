"""What a gradient costs in time and memory, and what a sweep by vmap saves.

python bench/gradients.py [time] [memory] [sweep]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from kernels import seconds
from processes import print_table

import jaxpomdp as jp
from jaxpomdp import learning

MODELS = {"dense": "random:64,5,16", "blocks": "rocksample:4,4"}
TEMPERATURE = 0.1


def objectives(model: jp.Model) -> dict[str, Callable[[jp.Model], jax.Array]]:
    """Losses that depend on all of each function's result."""
    beliefs = jp.sample_beliefs(0, model, 64)
    evenly = jnp.full(model.num_actions, 1 / model.num_actions)
    run = jp.simulate(0, model, lambda _: evenly, episodes=128, steps=32, trajectories=True)
    log = run.trajectories.actions, run.trajectories.observations
    planners = {"qmdp": learning.qmdp, "pbvi": functools.partial(learning.pbvi, beliefs=beliefs)}

    def planned(planner: Callable, model: jp.Model, **settings: Any) -> jax.Array:
        return planner(model, temperature=TEMPERATURE, **settings).value(beliefs).sum()

    return {
        "filter": lambda model: jp.filter(model, *log, lengths=run.lengths)[1].sum(),
        "smooth": lambda model: (jp.smooth(model, *log, lengths=run.lengths)[0] ** 2).sum(),
        **{
            f"{name}, {mode}": functools.partial(planned, planner, **settings)
            for name, planner in planners.items()
            for mode, settings in (("implicit", {}), ("unrolled", {"unroll": 100}))
        },
    }


def programs(model: jp.Model, objective: Callable) -> tuple[Any, Callable, Callable]:
    """Parameters for the whole model, the value as a function of them, and with its gradient."""
    parts = ["transition", "observation", "reward", "start", "discount"]
    parameters, build = learning.unconstrain(model, parts)

    def value(parameters: Any) -> jax.Array:
        return objective(build(parameters))

    return parameters, jax.jit(value), jax.jit(jax.value_and_grad(value))


def time_gradients(only: str) -> None:
    rows = []
    for spec in MODELS.values():
        model = jp.load(spec)
        for name, objective in objectives(model).items():
            if only not in f"{spec} {name}":
                continue
            parameters, *functions = programs(model, objective)
            alone, both = (seconds(functools.partial(f, parameters)) for f in functions)
            assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(functions[1](parameters)))
            times = {"value, ms": 1e3 * alone, "with gradient, ms": 1e3 * both}
            rows.append({"model": spec, "function": name, **times, "ratio": both / alone})
    formats = {"value, ms": ".2f", "with gradient, ms": ".2f", "ratio": ".1f"}
    print_table({"model": "", "function": "", **formats}, rows)


def measure_memory(only: str) -> None:
    """The compiled gradient's buffers, which XLA lays out before it runs."""
    model, rows = jp.load(MODELS["dense"]), []
    for name, objective in objectives(model).items():
        if "," not in name or only not in name:
            continue
        row: dict[str, Any] = {"function": name}
        for count in 50, 5000:
            limit = {"max_iterations" if "implicit" in name else "unroll": count}
            parameters, _, both = programs(model, functools.partial(objective, **limit))
            memory = both.lower(parameters).compile().memory_analysis()
            row[f"{count:,} iterations, kB"] = memory.temp_size_in_bytes / 1e3
        rows.append(row)
    print_table({"function": "", "50 iterations, kB": ",.0f", "5,000 iterations, kB": ",.0f"}, rows)


def time_sweeps(only: str, count: int = 1000) -> None:
    tiger, rng = jp.load("tiger"), np.random.default_rng(0)

    def variant(accuracy: float, penalty: float) -> jp.Model:
        heard = [[accuracy, 1 - accuracy], [1 - accuracy, accuracy]]
        reward = [[-1, -1], [-penalty, 10], [10, -penalty]]
        return tiger.replace(observation=[heard, *tiger.observation[1:]], reward=reward)

    models = list(map(variant, rng.uniform(0.7, 0.95, count), rng.uniform(20, 200, count)))
    stacked, left = learning.stack(models), 1 / (1 + np.exp(np.linspace(-4, 4, 9)))
    beliefs = np.column_stack([left, 1 - left])
    planners = {
        "qmdp, implicit": learning.qmdp,
        "qmdp, unrolled": functools.partial(learning.qmdp, unroll=100),
        "pbvi, implicit": functools.partial(learning.pbvi, beliefs=beliefs),
        "pbvi, unrolled": functools.partial(learning.pbvi, beliefs=beliefs, unroll=100),
    }
    rows = [
        {"function": name, **time_sweep(planner, models, stacked)}
        for name, planner in planners.items()
        if only in name
    ]
    formats = {"vmap, ms": ".1f", "loop, ms": ".0f", "speed-up": ".1f"}
    print_table({"function": "", **formats, "jitted loop, ms": ".0f", "over it": ".1f"}, rows)


def time_sweep(planner: Callable, models: list[jp.Model], stacked: jp.Model) -> dict[str, float]:
    def value(model: jp.Model) -> jax.Array:
        return planner(model).value(model.start)

    single, whole = jax.jit(value), jax.jit(jax.vmap(value))
    # Where point-based backups cycle, rounding decides at which turn they are stopped.
    assert np.isclose(whole(stacked), list(map(single, models)), atol=1e-2).mean() > 0.95
    swept = seconds(lambda: whole(stacked))
    plain, jitted = (seconds(lambda f=f: list(map(f, models))) for f in (value, single))
    return {
        "vmap, ms": 1e3 * swept,
        "loop, ms": 1e3 * plain,
        "speed-up": plain / swept,
        "jitted loop, ms": 1e3 * jitted,
        "over it": jitted / swept,
    }


def main() -> None:
    tables = {"time": time_gradients, "memory": measure_memory, "sweep": time_sweeps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), metavar="TABLE")
    parser.add_argument("--only", default="", help="rows whose names hold this text")
    arguments = parser.parse_args()
    for name in arguments.tables:
        tables[name](arguments.only)


if __name__ == "__main__":
    main()
