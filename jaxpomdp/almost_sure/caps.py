"""The caps on the size of graphs. What has hit one is never used."""

from typing import NamedTuple

from jaxpomdp.errors import InputError, require_count

SUPPORTS, PAIRS, LINKS = 2_000_000, 2_000_000, 100_000_000
_MOST = 2**30  # nodes and links are numbered in 32 bits


class CapExceeded(InputError):
    """A graph grew past the cap that `cap` names: "max_supports", "max_pairs" or "max_links"."""

    def __init__(self, message: str, cap: str = "") -> None:
        super().__init__(message)
        self.cap = cap


class Caps(NamedTuple):
    supports: int  # in a support MDP
    pairs: int  # in the game that tells whether a model is weakly revealing
    links: int  # in any one graph or table

    @classmethod
    def of(cls, supports: int = SUPPORTS, pairs: int = PAIRS, links: int = LINKS) -> "Caps":
        given = zip(cls._fields, (supports, pairs, links), strict=True)
        return cls(*(require_count(f"max_{name}", cap, most=_MOST) for name, cap in given))

    def require(self, kind: str, count: int, graph: str) -> None:
        cap = getattr(self, kind)
        if count > cap:
            raise CapExceeded(f"{graph} passes the cap max_{kind} = {cap:,}.", f"max_{kind}")
