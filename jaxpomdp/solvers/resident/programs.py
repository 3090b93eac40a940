"""Rounds compiled in the background, and kept for later solves of the same shapes."""

import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxpomdp.solvers.resident.plans import Plan
from jaxpomdp.solvers.resident.rounds import traced


class Compiled(NamedTuple):
    run: Any
    seconds: float


class Program:
    def __init__(self, plan: Plan, mesh: Mesh, structure: Any, shapes: tuple) -> None:
        self._plan, self._mesh = plan, mesh
        self._arguments = jax.tree.unflatten(structure, shapes)
        self.future: Future[Compiled] | None = None

    def start(self) -> bool:
        """Begin compiling. False if that has been done before."""
        if self.future:
            return False
        threads = ThreadPoolExecutor(1, "jaxpomdp-compiler")
        self.future = threads.submit(self._compile)
        threads.shutdown(wait=False)
        return True

    @property
    def is_ready(self) -> bool:
        return self.future is not None and self.future.done()

    @property
    def seconds(self) -> float:
        """That compiling took."""
        return 0.0 if not self.future or self.future.exception() else self.future.result().seconds

    def _compile(self) -> Compiled:
        began = time.perf_counter()
        with jax.enable_x64(True):
            run = traced(self._plan, self._mesh).lower(*self._arguments).compile()
        return Compiled(run, time.perf_counter() - began)


_remembered = functools.lru_cache(maxsize=64)(Program)


def program_for(plan: Plan, mesh: Mesh, arguments: tuple) -> Program:
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    program = _remembered(plan, mesh, structure, shapes)
    if program.future and program.future.done() and program.future.exception():
        program.future = None  # the memory may be free by now
    return program
