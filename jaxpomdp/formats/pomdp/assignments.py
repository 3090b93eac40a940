"""The T, O or R statements of a file, checked and put in one form."""

import dataclasses
import functools
import math

import numpy as np

from jaxpomdp.formats.pomdp.cover import NONE, Cover
from jaxpomdp.formats.pomdp.preamble import Preamble
from jaxpomdp.formats.pomdp.spans import expand
from jaxpomdp.formats.pomdp.statements import Statements
from jaxpomdp.formats.pomdp.tokens import ANY, Tokens
from jaxpomdp.model import Names

# The words that stand for numbers, and the (table, count of fields) that each may follow.
_SHORTHANDS = {
    "uniform": [("T", 1), ("T", 2), ("O", 1), ("O", 2)],
    "identity": [("T", 1)],
    "reset": [("T", 2)],
}


@dataclasses.dataclass(frozen=True)
class Assignments:
    """Statement i repeats `numbers[first[i]:][:count[i]]` over the cells that its fields select.

    Numbers always run along the last axes, so a cell takes the one at its flat index modulo count.
    """

    shape: tuple[int, ...]  # of the table, which has K axes
    head: np.ndarray  # [N] token positions
    fields: np.ndarray  # [K, N] an index, or ANY for `*` and for the axes that numbers run along
    first: np.ndarray  # [N]
    count: np.ndarray  # [N]
    is_identity: np.ndarray  # [N] these hold the number 1, and write 0 off the diagonal
    numbers: np.ndarray

    @functools.cached_property
    def cover(self) -> Cover:
        return Cover(self.fields, self.shape)

    def at(self, cells: np.ndarray) -> np.ndarray:
        """The table's final values at [K, M] indices."""
        return self.written(self.cover.last(cells), cells)

    def written(self, statements: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """What each of [M] statements writes in its cell of [K, M]; 0 for `NONE`."""
        offset = np.ravel_multi_index(tuple(cells), self.shape) % self.count[statements]
        blank = (statements == NONE) | (self.is_identity[statements] & (cells[1] != cells[2]))
        return np.where(blank, 0.0, self.numbers[self.first[statements] + offset])


def read_assignments(
    tokens: Tokens, table: str, statements: Statements, preamble: Preamble
) -> Assignments:
    axes = _axes(table, preamble)
    shape = tuple(map(len, axes))
    head, end, colons = statements
    fewest = len(axes) - 2  # numbers fill at most a matrix
    for position in head[(colons < fewest) | (colons > len(axes) + 1)][:1]:
        kinds = " : ".join(names.kind for names in axes)
        message = f"'{table}:' takes {fewest} to {len(axes)} fields here, of '{kinds}'."
        raise tokens.error(position, message)
    depth = np.minimum(colons, len(axes))
    data = head + depth + colons + 1  # past the fields, and past a colon before the number
    for position in head[data > end][:1]:
        raise tokens.error(position, f"this '{table}:' statement ends in a colon.")

    fields = np.full((len(axes), len(head)), ANY)
    for axis, names in enumerate(axes):
        given = depth > axis
        fields[axis, given] = tokens.indices(head[given] + 2 * (axis + 1), names)

    uniform, identity, reset = _shorthands(tokens, table, data, end, depth)
    is_numeric = ~(uniform | identity | reset)
    count = np.where(is_numeric, end - data, 0)
    _, positions = expand(data, count)
    numbers = tokens.numbers(positions) if table == "R" else tokens.probabilities(positions)
    needed = np.array([math.prod(shape[axis:]) for axis in range(len(axes) + 1)])[depth]
    for at in np.flatnonzero(is_numeric & (count != needed))[:1]:
        raise tokens.error(head[at], _wrong_count(table, axes[depth[at] :], count[at]))

    # The numbers behind the three shorthands follow those of the file.
    first = np.cumsum(count) - count
    for offset, uses in enumerate((uniform, identity, reset)):
        first[uses] = len(numbers) + offset
    count[uniform | identity], count[reset] = 1, len(preamble.start)
    numbers = np.concatenate([numbers, [1 / shape[-1], 1], preamble.start if reset.any() else []])
    return Assignments(shape, head, fields, first, count, identity, numbers)


def _axes(table: str, preamble: Preamble) -> tuple[Names, ...]:
    states, actions, observations = preamble.axes
    if table == "O":
        return actions, states, observations
    if table == "T" or preamble.fully_observed:
        return actions, states, states
    return actions, states, states, observations


def _shorthands(
    tokens: Tokens, table: str, data: np.ndarray, end: np.ndarray, depth: np.ndarray
) -> list[np.ndarray]:
    """For each shorthand, an [N] mask of the statements that use it."""
    shorthand = np.full(len(data), -1)
    is_one_word = end - data == 1
    shorthand[is_one_word] = tokens.keywords(data[is_one_word], list(_SHORTHANDS))
    masks = [shorthand == index for index in range(len(_SHORTHANDS))]
    for uses, (word, places) in zip(masks, _SHORTHANDS.items(), strict=True):
        allowed = [fields for name, fields in places if name == table]
        for position in data[uses][~np.isin(depth[uses], allowed)][:1]:
            forms = [f"'{name}: action{' : state' * (fields - 1)}'" for name, fields in places]
            raise tokens.error(position, f"{word!r} can only follow {' or '.join(forms)}.")
    return masks


def _wrong_count(table: str, axes: tuple[Names, ...], found: int) -> str:
    needed = math.prod(map(len, axes))
    layout = " x ".join(f"{len(names):,} {names.kind}s" for names in axes)
    wanted = f"{needed:,} numbers ({layout})" if needed > 1 else "one number"
    return f"this '{table}:' statement needs {wanted} but has {found:,}."
