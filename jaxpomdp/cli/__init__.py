"""The command line: thin shells over the Python API."""

import atexit
import gc
import os
import sys
import time

from jaxpomdp.errors import InputError

# Time limits and reported seconds count from here, so they cover imports and loading.
STARTED = time.perf_counter()


def main() -> int:
    """Run one command, and return its exit code."""
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    from jaxpomdp.cli.arguments import parse
    from jaxpomdp.cli.output import print_result

    try:
        arguments = vars(parse())
        command, as_json = arguments.pop("command"), arguments.pop("json")
        result = command(**arguments)
        print_result(result, as_json)
        sys.stdout.flush()
    except (InputError, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory.'}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting reports it too
        return 141
    except KeyboardInterrupt:
        return 130
    finally:
        atexit.register(gc.freeze)  # spares a last collection over all of JAX's objects
    return result.exit_code
