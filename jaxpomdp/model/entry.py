"""Turns what a user gives for each field of a model into its checked, stored form."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import checks, named
from jaxpomdp.model.idle import looped
from jaxpomdp.model.limits import check_entries
from jaxpomdp.model.names import Axes, Names
from jaxpomdp.model.segments import summed
from jaxpomdp.model.sparse import SparseTransition
from jaxpomdp.model.structure import Structure

_FIELDS = [
    "transition",
    "observation",
    "reward",
    "cost",
    "start",
    "discount",
    "horizon",
    "terminal_value",
]
# Gathers cost far more per entry than a matrix product, so small or full tables go dense.
_DENSE_UP_TO_STATES = 256
_DENSE_FROM_DENSITY = 0.05


def is_sparse_list(given: Any) -> bool:
    return isinstance(given, Sequence) and any(map(scipy.sparse.issparse, given))


def stacked_transition(transition: Array | SparseTransition) -> scipy.sparse.csr_array:
    """A concrete table as [A x S, S']."""
    if isinstance(transition, SparseTransition):
        return transition.pattern.matrix(np.asarray(transition.weights))
    return scipy.sparse.csr_array(np.asarray(transition).reshape(-1, transition.shape[-1]))


def checked_fields(
    axes: Axes,
    structure: Structure,
    given: Mapping[str, Any],
    current: Mapping[str, Any],
    storage: str = "auto",
    copy: bool = True,
) -> dict[str, Any]:
    """The model fields that `given` sets. `current` holds the fields of a model being changed."""
    for unknown in given.keys() - set(_FIELDS):
        raise InputError(f"cannot replace {unknown!r}; choose from {', '.join(_FIELDS)}.")
    if "reward" in given and "cost" in given:
        raise InputError("give either reward or cost, not both.")
    fields: dict[str, Any] = {}
    idle = structure.idle(len(axes.actions))
    if "transition" in given:
        fields["transition"] = _transition(given["transition"], axes, idle, storage, copy)
    if "observation" in given:
        fields["observation"] = _observation(given["observation"], axes, copy)
    for objective in given.keys() & {"reward", "cost"}:
        known = {**current, **fields}
        tables = known["transition"], known["observation"]
        mean = _expected(objective, given[objective], *tables, axes, idle, copy)
        if objective == "cost":
            mean = 0.0 - mean if is_traced(mean) else np.subtract(0.0, mean, out=np.asarray(mean))
        fields.update(objective=objective, reward=mean)
    if "start" in given:
        fields["start"] = checks.belief(named.belief(given["start"], axes), axes.states, "start")
    if "discount" in given:
        fields["discount"] = checks.discount(given["discount"])
    if "horizon" in given:
        steps = given["horizon"]
        fields["horizon"] = None if steps is None else require_count("horizon", steps)
    if "terminal_value" in given:
        table = given["terminal_value"]
        table = (
            named.by_state("terminal_value", table, axes) if isinstance(table, Mapping) else table
        )
        fields["terminal_value"] = (
            None
            if table is None
            else checks.values("terminal_value", table, axes.states, ignored=structure.terminal)
        )
    known = {**current, **fields}
    if known["terminal_value"] is not None and known["horizon"] is None:
        raise InputError("terminal_value is paid at the horizon, and this model has none.")
    if known["discount"] is None and known["horizon"] is not None:
        fields["discount"] = 1.0
    for leaf in jax.tree.leaves(fields):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False  # a model caches what it derives from its leaves
    return fields


def _stacked(table: str, matrices: Sequence[Any], axes: Axes) -> scipy.sparse.csr_array:
    """[A x S, S'] from one [S, S'] for each action."""
    blocks = _per_action(table, matrices, axes, axes.states, "state, next state")
    return scipy.sparse.vstack(blocks, format="csr")


def _per_action(
    table: str, matrices: Sequence[Any], axes: Axes, columns: Names, meaning: str
) -> list[scipy.sparse.csr_array]:
    if len(matrices) != len(axes.actions):
        raise InputError(
            f"{table} has {len(matrices)} matrices, and there are {len(axes.actions)} actions."
        )
    for matrix in matrices:
        checks.require_shape(table, np.shape(matrix), (len(axes.states), len(columns)), meaning)
    return [scipy.sparse.csr_array(matrix, dtype=np.float64) for matrix in matrices]


def _observation(given: Any, axes: Axes, copy: bool) -> Array:
    if isinstance(given, Mapping):
        given = named.observation(given, axes)
    elif is_sparse_list(given):
        blocks = _per_action(
            "observation", given, axes, axes.observations, "next state, observation"
        )
        given = np.zeros((len(blocks), len(axes.observations), len(axes.states))).swapaxes(1, 2)
        for block, plane in zip(blocks, given, strict=True):
            block.toarray(out=plane)
        copy = False
    return checks.observation(given, axes, copy)


def _transition(
    given: Any, axes: Axes, idle: np.ndarray | None, storage: str, copy: bool
) -> Array | SparseTransition:
    if storage not in ("auto", "dense", "sparse"):
        raise InputError(f"storage must be 'auto', 'dense' or 'sparse', not {storage!r}.")
    shape = (len(axes.actions), len(axes.states), len(axes.states))
    if isinstance(given, SparseTransition):
        checks.require_shape("transition", given.shape, shape, "action, state, next state")
        checks.require_shape("weights", given.weights.shape, (len(given.pattern),), "entry")
        if is_traced(given):
            return looped(given, idle)
        stacked = stacked_transition(given)
        storage = "sparse" if storage == "auto" else storage
    elif isinstance(given, Mapping):
        stacked = named.transition(given, axes)
    elif is_sparse_list(given):
        stacked, copy = _stacked("transition", given, axes), False
    elif scipy.sparse.issparse(given):
        stacked = given
    else:
        dense = checks.dense_transition(given, axes, idle, copy)
        if storage != "sparse":
            return dense
        if is_traced(dense):
            raise InputError("a traced transition has no known zeros, so it cannot be sparse.")
        stacked = stacked_transition(dense)

    matrix = checks.sparse_transition(stacked, axes, idle, copy)
    cells = shape[0] * shape[1] * shape[2]
    suits_dense = shape[1] <= _DENSE_UP_TO_STATES or matrix.nnz >= _DENSE_FROM_DENSITY * cells
    if storage == "dense" or (storage == "auto" and suits_dense):
        check_entries("transition", cells)
        return matrix.toarray().reshape(shape)
    return SparseTransition.of(matrix)


def _expected(
    table: str,
    given: Any,
    transition: Array | SparseTransition,
    observation: Array,
    axes: Axes,
    idle: np.ndarray | None,
    copy: bool,
) -> Array:
    """[A, S]: the mean over next states and observations of a reward or cost that has those."""
    if isinstance(given, Mapping) or is_sparse_list(given):
        if is_traced((transition, observation)):
            raise InputError(f"with traced tables, give {table} as a dense array.")
        moves = stacked_transition(transition)
        if isinstance(given, Mapping):
            given = named.expected(table, given, moves, observation, axes)
        else:
            given = moves.multiply(_stacked(table, given, axes)).sum(axis=1)
            given = given.reshape(len(axes.actions), -1)
    array = checks.as_array(table, given)
    full = (axes.actions, axes.states, axes.states, axes.observations)
    array = checks.values(table, array, *full[: max(array.ndim, 2)], ignored=idle, copy=copy)
    if array.ndim == 4:
        array = (array * observation[:, None]).sum(axis=-1)
    if array.ndim == 2:
        return array
    if not isinstance(transition, SparseTransition):
        return (array * transition).sum(axis=-1)
    entries = transition.pattern.matrix(np.ones(len(transition.pattern))).tocoo()
    terms = transition.weights * array.reshape(entries.shape)[entries.row, entries.col]
    if is_traced(terms):
        return summed(jnp.asarray(terms), entries.row, entries.shape[0]).reshape(array.shape[:2])
    return np.bincount(entries.row, terms).reshape(array.shape[:2])
