"""Lines of numbers, read with errors that say where, and written."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxpomdp.errors import InputError, file_error
from jaxpomdp.formats.pomdp.tokens import is_integer
from jaxpomdp.model import Names
from jaxpomdp.reading import decoded, quoted, read_bytes

MAX_NUMBERS = 100_000_000  # in a policy's vectors
_SENSIBLE = 1e200


def text_of(path: str, data: bytes) -> str:
    if b"\0" in data:
        raise file_error(path, "this is a binary file, or text that is not UTF-8.")
    return decoded(data)


def read_lines(path: str) -> list[tuple[int, str]]:
    """Those that hold more than a comment, with their numbers."""
    text = text_of(path, read_bytes(path))
    bare = enumerate((line.partition("#")[0] for line in text.splitlines()), 1)
    lines = [(number, line) for number, line in bare if line.strip()]
    if not lines:
        raise file_error(path, "the file is empty, or holds only comments.")
    # Writers leave a space after each row, so a last row without one has lost some digits.
    last, earlier = lines[-1][1], (line for _, line in lines[-3:-1])
    if text.endswith(last) and last == last.rstrip() and any(e.endswith(" ") for e in earlier):
        raise file_error(
            path,
            "the file seems truncated in this line; if it is whole, end it with a line break.",
            lines[-1][0],
        )
    return lines


@contextlib.contextmanager
def blaming(path: str, line: int | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise file_error(path, error, line) from None


def another_model(difference: str) -> InputError:
    return InputError(f"the policy was made for another model: {difference}.")


def whole_number(word: str, meaning: str) -> int:
    if not is_integer(word):
        raise InputError(f"expected {meaning}, not {quoted(word)}.")
    return int(word)


def action_index(word: str, actions: Names) -> int:
    action = whole_number(word, "an action's index")
    if action >= len(actions):
        raise another_model(f"it takes action {action}, and the last one is {len(actions) - 1}")
    return action


def numbers(words: Sequence[str]) -> np.ndarray:
    try:
        values = np.array(words, np.float64)
    except ValueError:
        values = np.array([_number(word) for word in words])
    for at in np.flatnonzero(~(np.abs(values) < _SENSIBLE))[:1]:
        raise InputError(f"expected a finite number of a sensible size, not {quoted(words[at])}.")
    return values


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan


def require_few(vectors: int, length: int, remedy: str = "") -> None:
    if vectors * length > MAX_NUMBERS:
        raise InputError(
            f"{vectors:,} vectors of {length:,} numbers are more than the limit of "
            f"{MAX_NUMBERS:,} numbers{remedy}."
        )
