"""Bounds and tables as plain text. The command line's help imports this, so it needs no NumPy."""

import decimal
from collections.abc import Mapping

from jaxpomdp.errors import printable


class AtLeast(float):
    """A lower bound. It prints with eight digits, rounded so that what is printed is true too."""

    _rounding = decimal.ROUND_FLOOR

    def __str__(self) -> str:
        return f"{decimal.Context(8, self._rounding).create_decimal_from_float(self):g}"


class AtMost(AtLeast):
    """The same for an upper bound."""

    _rounding = decimal.ROUND_CEILING


def bounds_text(lower: float, upper: float) -> str:
    """Both bounds and the gap, in columns that stay put as the numbers change."""
    return f"lower {AtLeast(lower)!s:<11} upper {AtMost(upper)!s:<11} gap {upper - lower:.3g}"


def counted(count: int, noun: str) -> str:
    """As in "1 state" and "1,024 states"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def aligned(rows: Mapping[str, object]) -> list[str]:
    """A line for each label and value, with the values in a column and safe for a terminal."""
    labels = list(map(printable, rows))
    width = max(map(len, labels), default=0)
    values = (printable(str(value)) for value in rows.values())
    return [f"{label:<{width}}  {value}" for label, value in zip(labels, values, strict=True)]
