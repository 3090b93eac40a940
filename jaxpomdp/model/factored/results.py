"""Checks what a user's vectorised function returns, and turns distributions into choices."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxpomdp.errors import InputError, RowError
from jaxpomdp.model.checks import MAX_MAGNITUDE
from jaxpomdp.model.factored.space import Points, Space, Variable
from jaxpomdp.model.factored.steps import Choice, normalise
from jaxpomdp.model.limits import check_entries

_REMAINDER_ERROR = 1e-12  # how far below zero rounding may leave 1 - p - q


@dataclasses.dataclass(frozen=True)
class Reading:
    """Of one function's result, which matters only where `live` holds."""

    subject: str  # such as "transition for action 'north'"
    points: Points
    live: np.ndarray  # bool; broadcasts to the points

    def error(self, fault: str, where: np.ndarray | None = None) -> InputError:
        state = "" if where is None else self.points.describe_first(where)
        return InputError(f"{self.subject}{state and ', in the state '}{state}: {fault}")

    def array(self, given: Any, kinds: str, wanted: str) -> np.ndarray:
        """With as many axes as the points have. `kinds` lists NumPy's codes for the types."""
        shape = self.points.flat.shape
        array = np.asarray(None if isinstance(given, list | tuple) else given)
        if array.dtype.kind not in kinds:
            found = array.dtype if isinstance(given, np.ndarray) else type(given).__name__
            raise self.error(f"expected {wanted}, not {found}.")
        if not array.ndim:
            return array.reshape((1,) * len(shape))
        sizes = zip(array.shape, shape, strict=True)
        if array.ndim != len(shape) or any(size not in (1, full) for size, full in sizes):
            raise self.error(
                f"an array has shape {array.shape}, but the states have shape {shape}; "
                "compute it from the state's variables."
            )
        return array

    def mask(self, given: Any) -> np.ndarray:
        return self.array(given, "b", "True or False")

    def numbers(self, given: Any, weights: str | None = None) -> np.ndarray:
        """Zero where they do not matter. `weights` names a kind that cannot be negative."""
        least = -_REMAINDER_ERROR if weights else -MAX_MAGNITUDE
        numbers = np.where(self.live, self.array(given, "biuf", "numbers"), 0).astype(float)
        wrong = ~((least <= numbers) & (numbers <= MAX_MAGNITUDE))
        if wrong.any():
            wanted = weights or f"number of size at most {MAX_MAGNITUDE:g}"
            raise self.error(f"{numbers[wrong][0]:g} is not a {wanted}.", wrong)
        return numbers.clip(0) if weights else numbers

    def probabilities(self, given: Sequence[Any], of: str) -> np.ndarray:
        """[K, ...] summing to 1. Where they do not matter, the first is 1."""
        chances = [self.numbers(chance, "probability") for chance in given]
        stacked = np.stack(np.broadcast_arrays(chances[0] + ~self.live, *chances[1:]), axis=-1)
        try:
            normalise(stacked.reshape(-1, len(chances)))
        except RowError as error:
            where = np.zeros(stacked.shape[:-1], bool)
            where.flat[error.index[0]] = True
            raise self.error(f"the distribution of {of}{error}", where) from None
        return np.moveaxis(stacked, -1, 0)

    def pairs(self, given: Sequence[Any], second: str) -> tuple[Sequence[Any], Sequence[Any]]:
        """A list of (probability, something), as two lists."""
        if not given or not all(isinstance(p, tuple | list) and len(p) == 2 for p in given):
            raise self.error(f"a list must hold one or more (probability, {second}) pairs.")
        return [pair[0] for pair in given], [pair[1] for pair in given]

    def choices(self, space: Space, given: Any, otherwise: Points) -> list[Choice]:
        """For {variable: value or distribution}. Where it does not matter, `otherwise` holds."""
        if not isinstance(given, Mapping):
            raise self.error(f"expected a dictionary by variable, not {type(given).__name__}.")
        try:
            variables = [space.require(name) for name in given]
        except InputError as error:
            raise self.error(str(error)) from None
        return [self._choice(v, given[v.name], otherwise[v.name]) for v in variables]

    def _choice(self, variable: Variable, given: Any, otherwise: np.ndarray) -> Choice:
        over = Space([variable])
        if isinstance(given, Mapping):
            given = [(chance, value) for value, chance in given.items()]
        if not isinstance(given, list | tuple):
            positions = np.where(self.live, self._positions(variable, given, self.live), otherwise)
            return Choice(over, positions, _certainties(len(variable)))
        given_chances, values = self.pairs(given, "value")
        chances = self.probabilities(given_chances, repr(variable.name))
        columns = [
            np.where(self.live, self._positions(variable, value, self.live & (p > 0)), otherwise)
            for value, p in zip(values, chances, strict=True)
        ]
        shape = np.broadcast_shapes(chances.shape[1:], *(column.shape for column in columns))
        rows = np.arange(np.prod(shape)).reshape(shape)
        possible = [np.broadcast_to(chance > 0, shape) for chance in chances]
        check_entries("transition", sum(int(mask.sum()) for mask in possible))

        def kept(arrays: Any) -> np.ndarray:
            pieces = zip(arrays, possible, strict=True)
            return np.concatenate([np.broadcast_to(array, shape)[mask] for array, mask in pieces])

        entries = (kept(chances), (kept([rows] * len(columns)), kept(columns)))
        return Choice(over, rows, scipy.sparse.csr_array(entries, (rows.size, len(variable))))

    def _positions(self, variable: Variable, given: Any, matters: np.ndarray) -> np.ndarray:
        values = self.array(given, "biufU", f"values of {variable.name!r}")
        positions = variable.find(values)
        wrong = (positions < 0) & matters
        if wrong.any():
            value = np.broadcast_to(values, wrong.shape)[wrong][0].item()
            raise self.error(variable.lacks(repr(value)), wrong)
        return positions


def _certainties(size: int) -> scipy.sparse.csr_array:
    return scipy.sparse.eye_array(size, format="csr")
