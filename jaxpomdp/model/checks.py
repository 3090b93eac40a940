"""Validation of tables as they enter. Concrete input comes out as float64 with exact row sums.

Under a trace only shapes can be checked.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.errors import InputError, RowError
from jaxpomdp.model.names import Axes, Names

# Three decimals leave each entry off by up to 0.0005; a row may be off by 2 to 10 such errors.
_ROUNDING = 5.0001e-4
MAX_MAGNITUDE = 1e30  # leaves float32 room for a discounted sum


def as_array(table: str, given: Any) -> Array:
    if is_traced(given):
        return jnp.asarray(given, dtype=float)
    try:
        return np.array(given, dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{table} must be a rectangular array of numbers.") from None


def require_shape(table: str, shape: tuple[int, ...], expected: tuple[int, ...], axes: str) -> None:
    if shape != expected:
        raise InputError(f"{table} has shape {shape}, not {expected}; its axes are [{axes}].")


def _row_totals(
    table: str,
    rows: np.ndarray | scipy.sparse.csr_array,  # [R, N]
    batch: tuple[int, ...],
    place: Callable[..., str],
    columns: Names,
) -> np.ndarray:
    """The sum of each row, having refused any row that is no distribution."""

    def refuse(row: int, fault: str) -> RowError:
        index = tuple(map(int, np.unravel_index(row, batch)))
        return RowError(f"{table}{place(*index)} {fault}.", index)

    with np.errstate(all="ignore"):
        totals = rows.sum(axis=1)
    for row in np.flatnonzero(((rows < 0).sum(axis=1) > 0) | np.isnan(totals))[:1].tolist():
        entries = scipy.sparse.coo_array(rows[[row]])
        at = np.argmin(np.isfinite(entries.data) & (entries.data >= 0))
        column = columns.describe(int(entries.col[at]))
        raise refuse(row, f"gives {column} the probability {entries.data[at]:g}")
    allowed = _ROUNDING * np.clip((rows > 0).sum(axis=1), 2, 10)
    for row in np.flatnonzero(np.abs(totals - 1) > allowed)[:1].tolist():
        raise refuse(row, f"sums to {totals[row]:.6g}, not 1")
    return totals


def _action_and_state(axes: Axes) -> Callable[[int, int], str]:
    return lambda a, s: f" for {axes.actions.describe(a)} and {axes.states.describe(s)}"


def _distributions(table: str, array: Array, place: Callable[..., str], columns: Names) -> Array:
    if is_traced(array):
        return array
    rows = np.asarray(array).reshape(-1, len(columns))
    return (rows / _row_totals(table, rows, array.shape[:-1], place, columns)[:, None]).reshape(
        array.shape
    )


def dense_transition(given: Any, axes: Axes) -> Array:
    array = as_array("transition", given)
    expected = (len(axes.actions), len(axes.states), len(axes.states))
    require_shape("transition", array.shape, expected, "action, state, next state")
    return _distributions("transition", array, _action_and_state(axes), axes.states)


def sparse_transition(given: scipy.sparse.sparray, axes: Axes) -> scipy.sparse.csr_array:
    """For an [A x S, S'] matrix, whose row a * S + s is the move from s under a."""
    matrix = scipy.sparse.csr_array(given, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    batch = (len(axes.actions), len(axes.states))
    expected = (batch[0] * batch[1], batch[1])
    require_shape("transition", matrix.shape, expected, "action x state, next state")
    totals = _row_totals("transition", matrix, batch, _action_and_state(axes), axes.states)
    matrix.data /= np.repeat(totals, np.diff(matrix.indptr))
    return matrix


def observation(given: Any, axes: Axes) -> Array:
    array = as_array("observation", given)
    expected = (len(axes.actions), len(axes.states), len(axes.observations))
    require_shape("observation", array.shape, expected, "action, next state, observation")
    return _distributions("observation", array, _action_and_state(axes), axes.observations)


def beliefs(given: Any, states: Names, table: str = "belief") -> Array:
    """For [..., S]."""
    array = as_array(table, given)
    require_shape(table, array.shape, (*array.shape[:-1], len(states)), "..., state")
    return _distributions(table, array, lambda *at: f" {list(at)}" if at else "", states)


def belief(given: Any, states: Names, table: str = "belief") -> Array:
    """For exactly [S]."""
    array = as_array(table, given)
    require_shape(table, array.shape, (len(states),), "state")
    return beliefs(array, states, table)


def action_probabilities(given: Any, axes: Axes) -> Array:
    """For a stochastic policy of the fully observed problem, [S, A]."""
    array = as_array("policy", given)
    require_shape("policy", array.shape, (len(axes.states), len(axes.actions)), "state, action")
    return _distributions(
        "policy", array, lambda s: f" for {axes.states.describe(s)}", axes.actions
    )


def values(table: str, given: Any, *axes: Names) -> Array:
    """For rewards and the like, with one dimension for each of `axes`."""
    array = as_array(table, given)
    require_shape(table, array.shape, tuple(map(len, axes)), ", ".join(a.kind for a in axes))
    if not is_traced(array):
        for index in np.argwhere(~(np.abs(array) <= MAX_MAGNITUDE))[:1]:
            place = ", ".join(names.describe(int(i)) for names, i in zip(axes, index, strict=True))
            raise InputError(
                f"{table} for {place} is {array[tuple(index)]:g}; "
                f"it must be finite and at most {MAX_MAGNITUDE:g} in size."
            )
    return array


def discount(given: Any) -> Array | float | None:
    if given is None:
        return None
    array = as_array("discount", given)
    if array.shape != () or not (is_traced(array) or 0 <= array <= 1):
        raise InputError(f"discount must be one number from 0 to 1, not {given}.")
    return array if is_traced(array) else float(array)
