"""Where the restarts of `optimise` begin: at random, or near a policy that the user has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import is_traced
from jaxpomdp.controllers.graphs import trimmed
from jaxpomdp.controllers.logits import Logits, Shapes
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller, is_random

_NODES_OF_A_SOLUTION = 32
_LEAST_BLUR, _MOST_BLUR = 0.003, 0.5  # the share of a given chance that is drawn anew
_SPREAD, _STICKING = 1.5, 5.0  # in the logits of random links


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


def shaped(initial: Controller, shapes: Shapes) -> list[Any]:
    """Its chances, in the shapes of logits. No link leads to the added nodes."""
    xp: Any = jnp if is_traced(initial) else np
    fields: list[Any] = []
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


def drawn(key: jax.Array, shapes: Shapes, restarts: int, near: list[jax.Array] | None) -> Logits:
    """[R, ...] logits. With `near`, restarts range from close to those chances to far off."""

    def draw(key: jax.Array, share: jax.Array) -> Logits:
        fields = _at_random(key, shapes, share)
        if near is None:
            return Logits(*fields)
        blur = _LEAST_BLUR * (_MOST_BLUR / _LEAST_BLUR) ** share
        mixed = jax.tree.map(lambda p, x: (1 - blur) * p + blur * jax.nn.softmax(x), near, fields)
        return Logits(*map(jnp.log, mixed))

    shares = (jnp.arange(restarts) + 0.5) / restarts
    return jax.vmap(draw)(jax.random.split(key, restarts), shares)


def _at_random(key: jax.Array, shapes: Shapes, stickiness: jax.Array) -> list[jax.Array]:
    """After a share of the signals, nodes tend to stay where they are.

    Evenly random links forget the past within a few steps, and then no gradient shows what a long
    memory would gain. Sticky ones are slow to learn to count. So the restarts differ in this.
    """
    if len(shapes) == 1:
        return [jax.random.normal(key, shapes[0])]
    (count, choices), signals = shapes[0], shapes[1][2]
    noise = jax.random.normal(key, (count + 1, choices + signals * count))  # compiles only once
    sticks = jax.scipy.special.ndtr(noise[count, :signals, None]) < stickiness
    links = _SPREAD * noise[:count, choices:].reshape(count, 1, signals, count)
    links += _STICKING * sticks * jnp.eye(count)[:, None, None]
    return [noise[:count, :choices], jnp.broadcast_to(links, shapes[1]), jnp.zeros(shapes[2])]
