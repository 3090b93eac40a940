"""`simulate --planner`. JAX is imported only once it runs, through the lazy package."""

import os
import re
from collections.abc import Callable
from typing import Any

import jaxpomdp as jp
from jaxpomdp.errors import InputError, file_error

EPISODES = 100
_LEAVES = "qmdp", "rollouts"
_ROCKS = re.compile(r"rocksample:(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*){1,2})")
_SHIPS = re.compile(r"battleship(?::(\s*[0-9]{1,18}\s*(?:,\s*[0-9]{1,18}\s*)*))?")


def add_flags(add: Callable[..., Any]) -> None:
    add(
        "--planner",
        choices=["pomcp"],
        help="plan each step online; MODEL may then be battleship[:SIZE[,LENGTH,...]], and "
        f"--policy gives the leaves: a file, qmdp or rollouts; {EPISODES} episodes by default",
    )
    add("--simulations", type=int, metavar="N", help="the planner's, for each step (2000)")
    add("--step-time", type=float, metavar="S", help="or its seconds for each step")
    add("--depth", type=int, metavar="N", help="of a simulation; the default follows the discount")
    add("--exploration", type=float, metavar="C", help="UCB's; the default follows the returns")
    add("--particles", type=int, metavar="N", help="in the belief of a generative model (2048)")


def loader(sources: list[str], policy: str | None, has_stops: bool) -> Callable[..., Any]:
    """What loads the models: as simulators where all can be, and nothing needs their tables."""
    needs_tables = has_stops or policy not in (None, "rollouts")
    is_generative = not needs_tables and all(map(_names_generative, sources))
    if not is_generative and any(_names_generative(s) and _SHIPS.fullmatch(s) for s in sources):
        raise InputError(
            "battleship has no tables, so it takes no --stop-at, no --policy but rollouts, and "
            "only another battleship as --true-model."
        )
    return _generative if is_generative else jp.load


def planner(model: Any, policy: str | None, flags: dict[str, Any]) -> "jp.POMCP":
    """From those of `add_flags`' flags that were given."""
    names = {"step_time": "seconds"}
    settings = {names.get(name, name): value for name, value in flags.items()}
    return jp.POMCP(leaves=_leaves(policy, model), **settings)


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
