"""The .pomdp format.

Reading goes from `tokens` to `statements`, then through `preamble` and `assignments` to the
`probabilities` and `rewards` tables. Each step works on whole arrays, never statement by statement.
"""

from jaxpomdp.formats.pomdp.reader import read_pomdp

__all__ = ["read_pomdp"]
