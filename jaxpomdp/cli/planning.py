"""`simulate --planner`. JAX is imported only once it runs, through the lazy package."""

import os
import re
from collections.abc import Callable
from typing import Any

import jaxpomdp as jp
from jaxpomdp.cli.output import Result, simulation_result
from jaxpomdp.errors import InputError, file_error

_EPISODES = 100
_LEAVES = "qmdp", "rollouts"
_ROCKS = re.compile(r"rocksample:(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*){1,2})")
_SHIPS = re.compile(r"battleship(?::(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*))?")


def add_flags(add: Callable[..., Any]) -> None:
    add(
        "--planner",
        choices=["pomcp"],
        help="plan each step online; MODEL may then be battleship[:SIZE[,LENGTH,...]], and "
        f"--policy gives the leaves: a file, qmdp or rollouts; {_EPISODES} episodes by default",
    )
    add("--simulations", type=int, metavar="N", help="the planner's, for each step (2000)")
    add("--step-time", type=float, metavar="S", help="or its seconds for each step")
    add("--depth", type=int, metavar="N", help="of a simulation; the default follows the discount")
    add("--exploration", type=float, metavar="C", help="UCB's; the default follows the returns")
    add("--particles", type=int, metavar="N", help="in the belief of a generative model (2048)")


def simulate_planner(
    source: str,
    discount: float | None,
    horizon: int | None,
    policy: str | None,
    episodes: int | None,
    steps: int | None,
    stop_at: list[str | int],
    true_model: str | None,
    seed: int,
    planner: str = "pomcp",
    step_time: float | None = None,
    **flags: Any,
) -> Result:
    """Estimate the discounted return of planning each step."""
    needs_tables = bool(stop_at) or policy not in (None, "rollouts")
    sources = [source, true_model] if true_model else [source]
    is_generative = not needs_tables and all(map(_names_generative, sources))
    if not is_generative and any(_names_generative(s) and _SHIPS.fullmatch(s) for s in sources):
        raise InputError(
            "battleship has no tables, so it takes no --stop-at, no --policy but rollouts, and "
            "only another battleship as --true-model."
        )
    load: Any = _generative if is_generative else jp.load
    model, *true = (load(name, discount=discount, horizon=horizon) for name in sources)
    settings = {name: value for name, value in flags.items() if value is not None}
    simulation = jp.simulate(
        seed,
        model,
        jp.POMCP(seconds=step_time, leaves=_leaves(policy, model), **settings),
        episodes=_EPISODES if episodes is None else episodes,
        steps=steps,
        stop_at=stop_at,
        true_model=true[0] if true else None,
    )
    return simulation_result(simulation, "reward" if is_generative else model.objective)


def _names_generative(source: str) -> bool:
    """A file wins over a built-in of the same name."""
    return not os.path.isfile(source) and any(form.fullmatch(source) for form in (_ROCKS, _SHIPS))


def _generative(source: str, discount: float | None, horizon: int | None) -> Any:
    from jaxpomdp.domains.generative_rocks import generative_rocksample
    from jaxpomdp.domains.ships import battleship

    numbers: list[Any] = [int(word) for word in re.findall("[0-9]+", source)]
    options: dict[str, Any] = {} if discount is None else {"discount": discount}
    if _ROCKS.fullmatch(source):
        model = generative_rocksample(*numbers, **options)
    else:
        model = battleship(*numbers[:1], *([numbers[1:]] if numbers[1:] else []), **options)
    return model if horizon is None else model.replace(horizon=horizon)


def _leaves(policy: str | None, model: Any) -> Any:
    if policy is None:
        return "auto"
    if os.path.exists(policy):
        return jp.import_policy(policy, model)
    if policy not in _LEAVES:
        raise file_error(policy, f"no such file; other leaves are {' and '.join(_LEAVES)}.")
    return policy
