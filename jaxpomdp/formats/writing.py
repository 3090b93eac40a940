"""Turning arrays into text a batch at a time, and putting that text in a file."""

import contextlib
import gzip
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

import numpy as np

from jaxpomdp.formats.extensions import is_gzip_name
from jaxpomdp.saving import replacing


def number_words(numbers: np.ndarray, suffix: str = "") -> np.ndarray:
    """Strings of the same shape: the shortest that read back exactly, each distinct one made once.

    A float always has a point or an exponent, since pomdp-solve reads anything else as a C int.
    """
    distinct, inverse = np.unique(numbers + 0, return_inverse=True)  # adding 0 mends a -0.0
    words = np.array([f"{number!r}{suffix}" for number in distinct.tolist()], object)
    return words[inverse.reshape(numbers.shape)]


def field_words(names: Iterable[object], suffix: str) -> np.ndarray:
    """[N + 1] strings to index with a field; `ANY` picks the last, which is the wildcard."""
    return np.array([f"{name}{suffix}" for name in (*names, "*")], object)


def joined(columns: Sequence[np.ndarray | str]) -> str:
    """N lines, from columns that are each [N] or [N, W] strings, or one string for every line."""
    count = next(len(column) for column in columns if not isinstance(column, str))
    filled = [np.full(count, c, object) if isinstance(c, str) else c for c in columns]
    return "".join(np.column_stack(filled).ravel().tolist())


def write_texts(texts: Mapping[str, Iterable[str]]) -> None:
    """Each path's pieces of text. No file is replaced until all have been written."""
    with contextlib.ExitStack() as stack:
        for path, pieces in texts.items():
            _write(stack.enter_context(replacing(path)), pieces, is_gzip_name(path))


def _write(file: BinaryIO, pieces: Iterable[str], compress: bool) -> None:
    encoded = (piece.encode() for piece in pieces)
    if compress:
        with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as stream:
            stream.writelines(encoded)
    else:
        file.writelines(encoded)
    file.flush()  # so that a full disk shows before any file is replaced
