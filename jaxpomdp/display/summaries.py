"""One description of a result, from which come its `repr`, its `str` and its HTML."""

import html
from typing import NamedTuple

from jaxpomdp.display.text import aligned
from jaxpomdp.errors import printable

_CELL = 'style="text-align: left; vertical-align: top; padding: 0.1em 1em 0.1em 0"'
# Notebooks would typeset whatever lies between two dollar signs in users' names.
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'


class Summary(NamedTuple):
    """Plain text, which is escaped where it is shown. Rows whose value is None are left out."""

    headline: str
    rows: dict[str, object]


class Summarised:
    """`repr` gives the headline; `print` and notebooks give the rows too.

    A dataclass needs `repr=False`, or it writes its own `repr` over this one.
    """

    def _summary(self) -> Summary:
        """Must be quick at any size, and take traced or batched leaves: see `phrases`."""
        raise NotImplementedError

    def _titled(self) -> Summary:
        headline, rows = self._summary()
        shown = {label: value for label, value in rows.items() if value is not None}
        return Summary(f"{type(self).__name__}: {printable(headline)}", shown)

    def __repr__(self) -> str:
        return f"<{self._titled().headline}>"

    def __str__(self) -> str:
        headline, rows = self._titled()
        return "\n  ".join([headline, *aligned(rows)])

    def _repr_html_(self) -> str:
        headline, rows = self._titled()
        body = "".join(
            f"<tr><th {_CELL}>{_escaped(label)}</th><td {_CELL}>{_escaped(value)}</td></tr>"
            for label, value in rows.items()
        )
        return f"<div {_NO_MATHS}><b>{_escaped(headline)}</b><table>{body}</table></div>"


def _escaped(value: object) -> str:
    return html.escape(printable(str(value)))
