"""Where the restarts of `optimise` begin: at random, or near a policy that the user has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import is_traced
from jaxpomdp.controllers.graphs import trimmed
from jaxpomdp.controllers.logits import Logits
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller, is_random

_NODES_OF_A_SOLUTION = 32
_BLURS = 0.01, 0.5  # the least and the most of each chance that a restart draws at random


def initial_controller(model: Model, initial: Any, nodes: int | None) -> Controller:
    """A checked controller, from one or from anything that `compact` takes."""
    if not isinstance(initial, Controller):
        from jaxpomdp.explain.compacting import compact

        small = compact(model, initial, max_nodes=nodes or _NODES_OF_A_SOLUTION)
        return trimmed(small.controller).checked(model)
    initial = initial.checked(model)
    if nodes is not None and nodes < initial.num_nodes:
        raise InputError(f"initial has {initial.num_nodes} nodes, more than nodes={nodes}.")
    return initial


def require_memoryless(initial: Controller, signals: int) -> None:
    links, start = initial.successors, initial.start
    fits = initial.num_nodes == signals + 1 and not (is_random(links) or is_random(start))
    if fits and not is_traced((links, start)):
        fits = bool(np.all(links == np.arange(signals)) and np.all(start == signals))
    if not fits:
        raise InputError("with memoryless=True, initial must come from controllers.memoryless.")


def shaped(initial: Controller, shapes: tuple) -> list[Any]:
    """Its chances, in the shapes of logits. No link leads to the added nodes."""
    xp: Any = jnp if is_traced(initial) else np
    fields = []
    for field, shape in zip(jax.tree.leaves(initial), shapes, strict=False):
        count = shape[-1]
        if is_random(field):
            field = xp.pad(field, [(0, 0)] * (field.ndim - 1) + [(0, count - field.shape[-1])])
        else:
            field = 1.0 * (field[..., None] == xp.arange(count))
        if len(fields) < 2:  # the start has no row for each node
            added = xp.full((shape[0] - len(field), *field.shape[1:]), 1 / count)
            field = xp.concatenate([field, added])
        fields.append(xp.broadcast_to(field, shape))
    return fields


def drawn(key: jax.Array, shapes: tuple, restarts: int, near: list[jax.Array] | None) -> Logits:
    """[R, ...] logits. With `near`, restarts range from close to those chances to far off."""
    keys = jax.random.split(key, len(shapes))
    fields = [jax.random.normal(k, (restarts, *shape)) for k, shape in zip(keys, shapes, strict=True)]
    if near is None:
        return Logits(*fields)

    def blurred(blur: jax.Array, noise: list[jax.Array]) -> Logits:
        mixed = jax.tree.map(lambda p, n: (1 - blur) * p + blur * jax.nn.softmax(n), near, noise)
        return Logits(*map(jnp.log, mixed))

    return jax.vmap(blurred)(jnp.geomspace(*_BLURS, restarts), fields)
