"""Built-in problems. Each is a function, and a spec such as "maze:15,2" for `jaxpomdp.load`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jaxpomdp.domains.mazes import maze, random_maze
from jaxpomdp.domains.random_models import random_pomdp
from jaxpomdp.domains.rock_sample import rocksample
from jaxpomdp.domains.tag_game import tag
from jaxpomdp.domains.tigers import tiger
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model

__all__ = [
    "build",
    "is_built_in",
    "maze",
    "random_maze",
    "random_pomdp",
    "rocksample",
    "tag",
    "tiger",
    "usage",
]


class _BuiltIn(NamedTuple):
    usage: str
    by_argument_count: dict[int, Callable[..., Model]]


_BUILT_INS = {
    "tiger": _BuiltIn("tiger", {0: tiger}),
    "maze": _BuiltIn("maze[:N[,SEED]]", {0: maze, 1: random_maze, 2: random_maze}),
    "random": _BuiltIn("random[:S,A,Z[,SEED]]", dict.fromkeys((0, 3, 4), random_pomdp)),
    "rocksample": _BuiltIn("rocksample:N,K[,SEED]", dict.fromkeys((2, 3), rocksample)),
    "tag": _BuiltIn("tag", {0: tag}),
}
_WHOLE_NUMBER = re.compile(r"\s*-?[0-9]{1,18}\s*")


def usage() -> str:
    return ", ".join(built_in.usage for built_in in _BUILT_INS.values())


def is_built_in(spec: str) -> bool:
    """Whether `spec` names a built-in, whatever its arguments."""
    return spec.partition(":")[0] in _BUILT_INS


def build(spec: str) -> Model:
    """The model for "NAME" or "NAME:ARGUMENT,..."."""
    if not is_built_in(spec):
        raise InputError(f"{spec!r} is not a built-in; choose from {usage()}.")
    name, colon, rest = spec.partition(":")
    arguments = rest.split(",") if colon else []
    generate = _BUILT_INS[name].by_argument_count.get(len(arguments))
    if generate is None or not all(map(_WHOLE_NUMBER.fullmatch, arguments)):
        form = _BUILT_INS[name].usage
        raise InputError(f"{spec!r} does not match {form}; any arguments are whole numbers.")
    return generate(*map(int, arguments))
