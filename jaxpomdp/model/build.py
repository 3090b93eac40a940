"""`pomdp`, the one way in for a model."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, Literal

import scipy.sparse

from jaxpomdp.errors import InputError
from jaxpomdp.model import checks, named
from jaxpomdp.model.core import Model
from jaxpomdp.model.entry import checked_fields, is_sparse_list
from jaxpomdp.model.limits import check_sizes
from jaxpomdp.model.names import Axes, Names
from jaxpomdp.model.sparse import SparseTransition


def pomdp(
    *,
    transition: Any,
    observation: Any,
    reward: Any = None,
    cost: Any = None,
    discount: Any = None,
    start: Any = None,
    horizon: int | None = None,
    terminal_value: Any = None,
    states: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
    observations: Sequence[str] | None = None,
    storage: Literal["auto", "dense", "sparse"] = "auto",
) -> Model:
    """A validated model. Each table is an array, traced or not, or dictionaries nested by name.

    Args:
        transition: [A, S, S']; or SciPy sparse, as one [S, S'] for each action or as [A x S, S'].
        observation: [A, S', Z], seen after the move.
        reward: [A, S], [A, S, S'] or [A, S, S', Z], to maximise. Its mean on [A, S] is kept.
        cost: the same, to minimise. Give one of `reward` and `cost`.
        discount: from 0 to 1. Solving needs it below 1.
        start: [S], or one state's name. Uniform by default.
        horizon: the number of decisions, if it is finite.
        terminal_value: [S], the reward or cost of the state reached at the horizon.
        states, actions, observations: names. By default the dictionaries' keys, if any.
        storage: for transitions. "auto" keeps an array dense and picks the faster form otherwise.

    Rows that miss 1 by rounding are renormalised; any other fault raises `InputError`.
    """
    if (reward is None) == (cost is None):
        raise InputError("give either reward or cost.")
    transition, observation = (
        _prepared("transition", transition),
        _prepared("observation", observation),
    )
    axes = Axes(
        _axis("state", states, 1, transition, observation),
        _axis("action", actions, 0, transition, observation),
        _axis("observation", observations, 2, observation),
    )
    check_sizes(*map(len, axes))
    given = {
        "transition": transition,
        "observation": observation,
        **({"reward": reward} if cost is None else {"cost": cost}),
        "start": start,
        "discount": discount,
        "horizon": horizon,
        "terminal_value": terminal_value,
    }
    return Model(**checked_fields(axes, given, {}, storage), axes=axes)


def _prepared(table: str, given: Any) -> Any:
    """A three-axis array, unless the table is named or sparse."""
    is_sparse = is_sparse_list(given) or scipy.sparse.issparse(given)
    if isinstance(given, Mapping | SparseTransition) or (is_sparse and table == "transition"):
        return given
    array = checks.as_array(table, given)
    if array.ndim != 3:
        axes = "state, next state" if table == "transition" else "next state, observation"
        raise InputError(f"{table} has shape {array.shape}; its axes are [action, {axes}].")
    return array


def _axis(kind: str, labels: Sequence[str] | None, depth: int, *tables: Any) -> Names:
    """The size and names of the axis at `depth`, from the first table that shows them."""
    shapes = [table.shape for table in tables if len(getattr(table, "shape", ())) == 3]
    keys = next(filter(None, (named.keys_at(table, depth) for table in tables)), [])
    if labels is None and keys and all(isinstance(key, str) for key in keys):
        labels = keys
    if shapes:
        return Names.of(kind, shapes[0][depth], labels)
    return Names.of(kind, len(labels if isinstance(labels, Sized) else keys), labels)
