"""The commands. JAX is imported only once one of them runs, through the lazy package."""

import itertools
import math
import os
import time
import zipfile
from pathlib import Path
from typing import Any

import jaxpomdp as jp
from jaxpomdp.cli import STARTED, hosts, planning
from jaxpomdp.cli.output import Result, print_progress, simulation_result
from jaxpomdp.display.progress import status_line
from jaxpomdp.display.text import AtLeast, AtMost
from jaxpomdp.errors import InputError, file_error, require_amount
from jaxpomdp.formats.extensions import FOREIGN_POLICIES, extension
from jaxpomdp.saving import is_same_file, require_writable

_LONG_SOLVE = 120  # seconds


def info(source: str, discount: float | None, horizon: int | None) -> Result:
    """Check a model and print its sizes."""
    model = jp.load(source, discount=discount, horizon=horizon)
    return Result(
        {
            "states": model.num_states,
            "actions": model.num_actions,
            "observations": model.num_observations,
            "discount": model.discount,
            **_horizon(model),
            "objective": model.objective,
            "transitions": model.exact.transition.nnz,
            "storage": model.storage,
        }
    )


def _horizon(model: "jp.Model") -> dict[str, int]:
    return {} if model.horizon is None else {"horizon": model.horizon}


def solve(
    source: str,
    discount: float | None,
    horizon: int | None,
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
    settings.update(memory=gigabytes(memory), checkpoint=checkpoint)
    with hosts.joined(settings) as (devices, is_leader, together):
        progress = settings.pop("progress")
        with status_line("loading", progress if is_leader else False, STARTED):
            with together():
                if is_leader:
                    _require_places(source, output, checkpoint)
                horizon = horizon_for(settings["resume"], horizon)
                model = jp.load(source, discount=discount, horizon=horizon, discounted=True)
            solver = jp.solve  # imported before the clock is read
            start_up = time.perf_counter() - STARTED
            if time_limit is not None:
                time_limit = max(0.0, require_amount("--time", time_limit) - start_up)
            if devices is not None:
                settings["devices"] = devices
            solution = solver(model, time_limit=time_limit, **settings)
        with together():
            if is_leader:
                jp.save_policy(output, model, solution.policy)
    if is_leader and extension(output) in FOREIGN_POLICIES:
        print_progress(
            f"note: this is jaxpomdp's own format, which verify needs; for a {extension(output)} "
            "file that other tools read, use jaxpomdp convert."
        )
    summary = {
        "lower": AtLeast(solution.lower),
        "upper": AtMost(solution.upper),
        "objective": model.objective,
        **_horizon(model),
        "status": solution.status,
        "seconds": math.ceil(1000 * (time.perf_counter() - STARTED)) / 1000,
        "policy": output,
        "nodes": len(solution.policy.actions),
    } | ({"checkpoint": checkpoint} if checkpoint else {})
    details = {
        "device": solution.device,
        "devices": solution.devices,
        "compile_seconds": solution.compile_seconds,
        "rounds": solution.rounds,
        "backups": solution.backups,
        "beliefs": solution.num_beliefs,
        "vectors": solution.num_vectors,
        "trace": [[start_up + seconds, *bounds] for seconds, *bounds in solution.trace],
    }
    return Result(summary, details)


def _require_places(source: str, output: str, checkpoint: str | None) -> None:
    for kind, path in ("policy", output), ("checkpoint", checkpoint):
        if path is not None:
            require_writable(path)
            if is_same_file(source, path):
                raise file_error(path, f"the {kind} would overwrite the model.")
    if checkpoint is not None and os.path.realpath(checkpoint) == os.path.realpath(output):
        raise file_error(output, "the policy would overwrite the checkpoint.")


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
    horizon: int | None,
    positional_policy: str | None,
    policy: str | None,
    episodes: int | None,
    steps: int | None,
    stop_at: str,
    true_model: str | None,
    seed: int,
    planner: str | None,
    **flags: Any,
) -> Result:
    """Estimate the discounted return of a policy, or of an online planner."""
    if None not in (policy, positional_policy):
        raise InputError("give POLICY or --policy, not both.")
    policy = positional_policy if policy is None else policy
    words = [word.strip() for word in stop_at.split(",") if word.strip()]
    states = [int(word) if word.isdecimal() else word for word in words]
    sources = [source, true_model] if true_model else [source]
    with hosts.joined(flags) as (devices, _, together):
        given = {name: value for name, value in flags.items() if value is not None}
        with together():
            changes: dict[str, Any] = {
                "discount": discount,
                "horizon": horizon_for(policy, horizon),
            }
            if planner is not None:
                load, usual = planning.loader(sources, policy, bool(states)), planning.EPISODES
                model = load(source, **changes)
                chosen = planning.planner(model, policy, given)
            elif policy is not None and not given:
                load, usual = jp.load, 1000
                model = jp.load(source, **changes, discounted=steps is None)
                chosen = _policy(policy, model)
            else:
                raise InputError(
                    "give --policy FILE; or --planner pomcp, which the planner's flags need."
                )
            world = load(true_model, **changes) if true_model else None
        simulation = jp.simulate(
            seed,
            model,
            chosen,
            episodes=usual if episodes is None else episodes,
            steps=steps,
            stop_at=states,
            true_model=world,
            devices=devices,
        )
    return simulation_result(simulation, getattr(model, "objective", "reward"))


def _policy(name: str, model: "jp.Model") -> Any:
    baselines = {"qmdp": jp.baselines.qmdp, "most-likely-state": jp.baselines.most_likely_state}
    if os.path.exists(name):
        return jp.import_policy(name, model)
    if name not in baselines:
        raise file_error(name, f"no such file; the baselines are {' and '.join(baselines)}.")
    return baselines[name](model)


def verify(source: str, discount: float | None, horizon: int | None, policy: str) -> Result:
    """Recompute the least that a policy earns, or the most that it costs."""
    horizon = horizon_for(policy, horizon)
    model = jp.load(source, discount=discount, horizon=horizon, discounted=True)
    graph = jp.import_policy(policy, model)
    if not isinstance(graph, jp.PolicyGraph | jp.HorizonPolicy):
        raise file_error(
            policy, "this is no graph with values; evaluate it first, by converting it to .npz."
        )
    side = AtLeast if model.objective == "reward" else AtMost
    summary = {"guaranteed": side(jp.verify(model, graph)), "objective": model.objective}
    return Result(summary | _horizon(model) | {"nodes": len(graph.actions)})


def horizon_for(policy: str | None, given: int | None) -> int | None:
    """Model files hold no horizon, so a saved policy's own is the default."""
    if given is not None or policy is None or not zipfile.is_zipfile(policy):
        return given
    from jaxpomdp.policy.files import stored_horizon

    return stored_horizon(policy)
