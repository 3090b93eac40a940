"""The POMDPX format.

A `document` holds `declarations` and `functions`. Each function's `tables` or `diagrams` become
`rules`, which the `reader` evaluates one action at a time.
"""

from jaxpomdp.formats.pomdpx.document import is_xml
from jaxpomdp.formats.pomdpx.reader import read_pomdpx

__all__ = ["is_xml", "read_pomdpx"]
