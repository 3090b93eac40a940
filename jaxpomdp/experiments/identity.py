"""Short texts that change when a model or a method does, so that a resumed run can tell."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpomdp import domains
from jaxpomdp.errors import printable
from jaxpomdp.model import Model

_DIGITS = 16


def model_id(source: Model | str) -> str:
    """Found without loading the model. Empty for a path that is no readable, regular file."""
    if isinstance(source, Model):
        stages = source.stages if source.is_staged else [source]
        patterns = [(s.exact.transition.indptr, s.exact.transition.indices) for s in stages]
        rules = source.observed, source.terminal, source.allowed
        static = patterns, rules, source.horizon, source.schedule  # these are no leaves
        arrays = jax.tree.leaves((source, static))
        return f"{source.objective}-tables:{_digest(*map(np.ascontiguousarray, arrays))}"
    if not os.path.isfile(source):
        return printable(source.strip()) if domains.is_built_in(source) else ""
    try:
        with open(source, "rb") as file:
            return f"file:{hashlib.file_digest(file, 'sha256').hexdigest()[:_DIGITS]}"
    except OSError:
        return ""  # loading it will say why


def settings_id(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True, default=_function_id)


def _function_id(function: Callable) -> str:
    """Its name, and a digest of its source and of the constants that are bound to it."""
    bound: list[object] = []
    while isinstance(function, functools.partial):
        bound += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    function = inspect.unwrap(function)
    if inspect.isfunction(function):
        bound += sorted(inspect.getclosurevars(function).nonlocals.items())
        bound += [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
    elif not inspect.isroutine(function):
        function = type(function)
    with contextlib.suppress(OSError, TypeError):  # typed at a prompt, or not written in Python
        bound.append(inspect.getsource(function).strip())
    constants = repr(list(filter(_is_constant, bound)))
    return f"{function.__qualname__}:{_digest(constants.encode())}"


def _is_constant(value: object) -> bool:
    """Other values may change as the function runs, or print their address."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float | np.generic | None)


def _digest(*buffers: Any) -> str:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()[:_DIGITS]
