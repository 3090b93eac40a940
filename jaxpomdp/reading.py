"""Reading a user's text file, and quoting from it in messages."""

import contextlib
import functools
import gzip
import zlib
from collections.abc import Iterator

from jaxpomdp.errors import file_error

MAX_BYTES = 1 << 30  # after decompression
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 1 << 22
_QUOTED_LENGTH = 60


def shortened(text: str) -> str:
    return text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "..."


def quoted(text: str) -> str:
    """A user's text for a message: short, with control characters escaped."""
    return repr(shortened(text))


def read_bytes(path: str) -> bytes:
    """The content of a file, gzipped or not."""
    data = bytearray()
    with _explaining_failure(path), open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
        for piece in iter(functools.partial(stream.read, _READ_BYTES), b""):
            data += piece
            if len(data) > MAX_BYTES:
                raise file_error(path, f"the text is longer than the limit of {MAX_BYTES:,} bytes.")
    return bytes(data)


def decoded(data: bytes) -> str:
    """UTF-8. Other bytes become escapes, so distinct names stay distinct."""
    return data.decode("utf-8-sig", errors="backslashreplace")


@contextlib.contextmanager
def _explaining_failure(path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise file_error(path, "the gzip data is truncated or damaged.") from None
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None
