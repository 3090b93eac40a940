"""The commands. JAX is imported only once one of them runs, through the lazy package."""

import itertools
import os
import time
from pathlib import Path
from typing import Annotated

import typer

import jaxpomdp as jp
from jaxpomdp.cli import STARTED
from jaxpomdp.cli.output import bound, live_progress, print_result
from jaxpomdp.errors import file_error, require_amount
from jaxpomdp.saving import require_writable

app = typer.Typer(
    help="Solve POMDPs, with certified bounds.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelSource = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pomdp file, gzipped or not, or a built-in: tiger, maze[:N], random[:S,A,Z].",
    ),
]
Discount = Annotated[float | None, typer.Option(help="Use this in place of the model's.")]
Seed = Annotated[int, typer.Option(help="For the random choices.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def info(source: ModelSource, as_json: AsJson = False) -> None:
    """Check a model and print its sizes."""
    model = jp.load(source)
    result = {
        "states": model.num_states,
        "actions": model.num_actions,
        "observations": model.num_observations,
        "discount": model.discount,
        "objective": model.objective,
        "transitions": model.exact.transition.nnz,
        "storage": model.storage,
    }
    print_result(result, as_json)


@app.command()
def solve(
    source: ModelSource,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="Where to save the policy. [default: a new NAME.policy.npz]",
        ),
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option(
            "--time", help="Seconds, start-up included. [default: until it stalls, 60 at most]"
        ),
    ] = None,
    gap: Annotated[float, typer.Option(help="Stop when upper - lower is this small.")] = 1e-3,
    relative_gap: Annotated[float, typer.Option(help="Or this share of the optimum.")] = 0.0,
    max_rounds: Annotated[int | None, typer.Option(help="Stop after these, repeatably.")] = None,
    memory: Annotated[float, typer.Option(help="The search's budget, in GB.")] = 4.0,
    method: Annotated[str, typer.Option(help="auto, pbvi or perseus.")] = "auto",
    beliefs: Annotated[int | None, typer.Option(help="The most beliefs to hold.")] = None,
    discount: Discount = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Find a policy, and bounds on the optimal value. Ctrl-C stops with the best so far."""
    output = _default_output(source) if output is None else output
    require_writable(output)
    if os.path.exists(source) and os.path.exists(output) and os.path.samefile(source, output):
        raise file_error(output, "the policy would overwrite the model.")
    model = jp.load(source, discount=discount, discounted=True)
    solver = jp.solve  # imported before the clock is read
    start_up = time.perf_counter() - STARTED
    if time_limit is not None:
        time_limit = max(0.0, require_amount("--time", time_limit) - start_up)
    with live_progress() as show:
        solution = solver(
            model,
            time_limit=time_limit,
            gap=gap,
            relative_gap=relative_gap,
            max_rounds=max_rounds,
            memory=1e9 * require_amount("--memory", memory),
            method=method,
            beliefs=beliefs,
            seed=seed,
            callback=show,
        )
    jp.save_policy(output, model, solution.policy)
    result = {
        "lower": solution.lower if as_json else bound(solution.lower, "down"),
        "upper": solution.upper if as_json else bound(solution.upper, "up"),
        "objective": model.objective,
        "status": solution.status,
        "seconds": time.perf_counter() - STARTED,
        "policy": output,
        "nodes": len(solution.policy.actions),
    }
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
    print_result(result | details if as_json else result, as_json)


def _default_output(source: str) -> str:
    """A name in the working folder that is free, so that no earlier policy is lost."""
    name = Path(Path(source).name.removesuffix(".gz")).stem.replace(":", "-").replace(",", "-")
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    paths = (f"{name}{number}.policy.npz" for number in numbers)
    return next(path for path in paths if not os.path.lexists(path))


@app.command()
def simulate(
    source: ModelSource,
    policy: Annotated[
        str, typer.Option(help="A file from solve, or a baseline: qmdp or most-likely-state.")
    ],
    episodes: Annotated[int, typer.Option(help="How many to run.")] = 1000,
    steps: Annotated[int | None, typer.Option(help="In each. [default: by the discount]")] = None,
    stop_at: Annotated[str, typer.Option(help="States that end an episode, with commas.")] = "",
    true_model: Annotated[
        str | None, typer.Option(help="The world to run in, if it is not MODEL.")
    ] = None,
    discount: Discount = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Estimate a policy's discounted return."""
    model = jp.load(source, discount=discount, discounted=True)
    baselines = {"qmdp": jp.baselines.qmdp, "most-likely-state": jp.baselines.most_likely_state}
    if os.path.exists(policy):
        chosen: object = jp.load_policy(policy, model)
    elif policy in baselines:
        chosen = baselines[policy](model)
    else:
        raise file_error(
            policy, f"no such file or baseline; the baselines are {', '.join(baselines)}."
        )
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
    result = {
        "mean": simulation.mean,
        "stderr": simulation.stderr if episodes > 1 else None,
        "objective": model.objective,
        "episodes": episodes,
        "steps": simulation.steps,
        "surprises": simulation.surprises,
    }
    print_result(result, as_json)


@app.command()
def verify(
    source: ModelSource,
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A file from solve.")],
    discount: Discount = None,
    as_json: AsJson = False,
) -> None:
    """Recompute the least that a policy earns, or the most that it costs."""
    model = jp.load(source, discount=discount, discounted=True)
    graph = jp.load_policy(policy, model)
    guaranteed = jp.verify(model, graph)
    safe = bound(guaranteed, "down" if model.objective == "reward" else "up")
    result = {
        "guaranteed": guaranteed if as_json else safe,
        "objective": model.objective,
        "nodes": len(graph.actions),
    }
    print_result(result, as_json)
