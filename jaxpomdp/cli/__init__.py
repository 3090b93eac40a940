"""The command line: thin shells over the Python API."""

import gc
import sys
import time

from jaxpomdp.errors import InputError

# Time limits and reported seconds count from here, so they cover imports and loading.
STARTED = time.perf_counter()


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    from jaxpomdp.cli.commands import app

    try:
        app(prog_name="jaxpomdp")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("error: out of memory.", file=sys.stderr)
        sys.exit(2)
