"""The commands. JAX is imported only once one of them runs, through the lazy package."""

import itertools
import math
import os
import time
from pathlib import Path
from typing import Any

import jaxpomdp as jp
from jaxpomdp.cli import STARTED
from jaxpomdp.cli.output import AtLeast, AtMost, Result, live_progress
from jaxpomdp.errors import file_error, require_amount
from jaxpomdp.saving import require_writable

_LONG_SOLVE = 120  # seconds


def info(source: str, discount: float | None) -> Result:
    """Check a model and print its sizes."""
    model = jp.load(source, discount=discount)
    return Result(
        {
            "states": model.num_states,
            "actions": model.num_actions,
            "observations": model.num_observations,
            "discount": model.discount,
            "objective": model.objective,
            "transitions": model.exact.transition.nnz,
            "storage": model.storage,
        }
    )


def solve(
    source: str,
    discount: float | None,
    output: str | None,
    time_limit: float | None,
    memory: float | None,
    checkpoint: str | None,
    **settings: Any,
) -> Result:
    """Find a policy and bounds on the optimal value. Ctrl-C keeps the best so far."""
    if output is None:
        name = Path(Path(source).name.removesuffix(".gz")).stem
        output = _free_name(name.replace(":", "-").replace(",", "-"), "policy")
    if checkpoint is None and time_limit is not None and time_limit > _LONG_SOLVE:
        checkpoint = _free_name(output.removesuffix(".npz").removesuffix(".policy"), "checkpoint")
    for kind, path in ("policy", output), ("checkpoint", checkpoint):
        if path is not None:
            require_writable(path)
            if os.path.exists(source) and os.path.exists(path) and os.path.samefile(source, path):
                raise file_error(path, f"the {kind} would overwrite the model.")
    if checkpoint is not None and os.path.realpath(checkpoint) == os.path.realpath(output):
        raise file_error(output, "the policy would overwrite the checkpoint.")
    settings.update(memory=gigabytes(memory), checkpoint=checkpoint)
    with live_progress() as show:
        model = jp.load(source, discount=discount, discounted=True)
        solver = jp.solve  # imported before the clock is read
        start_up = time.perf_counter() - STARTED
        if time_limit is not None:
            time_limit = max(0.0, require_amount("--time", time_limit) - start_up)
        solution = solver(model, time_limit=time_limit, callback=show, **settings)
    jp.save_policy(output, model, solution.policy)
    summary = {
        "lower": AtLeast(solution.lower),
        "upper": AtMost(solution.upper),
        "objective": model.objective,
        "status": solution.status,
        "seconds": math.ceil(1000 * (time.perf_counter() - STARTED)) / 1000,
        "policy": output,
        "nodes": len(solution.policy.actions),
    } | ({"checkpoint": checkpoint} if checkpoint else {})
    details = {
        "device": solution.device,
        "devices": 1,
        "compile_seconds": solution.compile_seconds,
        "rounds": solution.rounds,
        "backups": solution.backups,
        "beliefs": solution.num_beliefs,
        "vectors": solution.num_vectors,
        "trace": [[start_up + seconds, *bounds] for seconds, *bounds in solution.trace],
    }
    return Result(summary, details)


def gigabytes(memory: float | None) -> float | None:
    return None if memory is None else 1e9 * require_amount("--memory", memory)


def _free_name(stem: str, kind: str) -> str:
    """A file's name such that no earlier one is lost."""
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    paths = (f"{stem}{number}.{kind}.npz" for number in numbers)
    return next(path for path in paths if not os.path.lexists(path))


def simulate(
    source: str,
    discount: float | None,
    policy: str,
    episodes: int,
    steps: int | None,
    stop_at: str,
    true_model: str | None,
    seed: int,
) -> Result:
    """Estimate a policy's discounted return."""
    model = jp.load(source, discount=discount, discounted=True)
    baselines = {"qmdp": jp.baselines.qmdp, "most-likely-state": jp.baselines.most_likely_state}
    if os.path.exists(policy):
        chosen: object = jp.load_policy(policy, model)
    elif policy in baselines:
        chosen = baselines[policy](model)
    else:
        raise file_error(policy, f"no such file; the baselines are {' and '.join(baselines)}.")
    states = [word.strip() for word in stop_at.split(",") if word.strip()]
    simulation = jp.simulate(
        seed,
        model,
        chosen,
        episodes=episodes,
        steps=steps,
        stop_at=[int(word) if word.isdecimal() else word for word in states],
        true_model=jp.load(true_model, discount=discount) if true_model else None,
    )
    return Result(
        {
            "mean": simulation.mean,
            "stderr": simulation.stderr if episodes > 1 else None,
            "objective": model.objective,
            "episodes": episodes,
            "steps": simulation.steps,
            "surprises": simulation.surprises,
        }
    )


def verify(source: str, discount: float | None, policy: str) -> Result:
    """Recompute the least that a policy earns, or the most that it costs."""
    model = jp.load(source, discount=discount, discounted=True)
    graph = jp.load_policy(policy, model)
    side = AtLeast if model.objective == "reward" else AtMost
    guaranteed = side(jp.verify(model, graph))
    return Result(
        {"guaranteed": guaranteed, "objective": model.objective, "nodes": len(graph.actions)}
    )
