"""The errors that bad input raises. The command line prints these without a traceback."""

import numbers


class InputError(ValueError):
    """A model, belief, policy, file or setting that cannot be used; the message says why."""


class RowError(InputError):
    """A row of a probability table that is no distribution. Readers add the line to it."""

    def __init__(self, message: str, table: str = "", index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.table = table  # "transition", "observation", "start" or "belief"
        self.index = index  # (action, state), or () for the start


class ImpossibleObservation(InputError):
    """An observation that has probability zero after this action from this belief."""


def require_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, provided that it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
