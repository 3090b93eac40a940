"""One function of a model, for many models, on one device or several."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array
from jaxpomdp.devices import Devices, mesh_of, replicated, spread
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.learning.stacking import stack
from jaxpomdp.model import Model


def sweep(
    function: Callable[..., Any],
    models: Model | Iterable[Model],
    *others: Any,
    devices: Devices = None,
    batch: int | None = None,
) -> Any:
    """`function(model, *others)` for each of M models; every array of the result gains an axis [M].

    It is `jax.jit(jax.vmap(function))` with the models shared among devices, so jit and grad go
    through it. The result is the same for any devices, within rounding, and whole on each.

    Args:
        models: a list that `stack` takes, or what it returned.
        others: arrays, or pytrees of them, with a first axis [M].
        devices: how many of `jax.devices()`, or which.
        batch: the most models that a device works on at once, to bound memory. By default all.
    """
    if not callable(function):
        raise InputError(f"sweep takes a function of a model, not {type(function).__name__}.")
    stacked = models if isinstance(models, Model) else stack(models)
    if np.ndim(stacked.reward) != 3:
        raise InputError("sweep takes a list of models, or one stack of them.")
    count = len(stacked.reward)
    for leaf in jax.tree.leaves(others):
        if not isinstance(leaf, Array) or leaf.shape[:1] != (count,):
            raise InputError(
                f"each further argument must be an array with a row for each of {count} models, "
                f"not {type(leaf).__name__} of shape {jnp.shape(leaf)}."
            )
    mesh, batch = mesh_of(devices), None if batch is None else require_count("batch", batch)
    results = spread(mesh, _each, (0,))((stacked, *others), function=function, batch=batch)
    return results if mesh is None else replicated(mesh, results)


@jax.jit(static_argnames=("function", "batch"))
def _each(arguments: tuple, function: Callable[..., Any], batch: int | None) -> Any:
    if batch is None or batch >= len(arguments[0].reward):
        return jax.vmap(function)(*arguments)
    return jax.lax.map(lambda own: function(*own), arguments, batch_size=batch)
