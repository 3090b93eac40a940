"""The record of a search's backups, from which policy graphs are cut."""

import numpy as np

from jaxpomdp.model.blocks import Points
from jaxpomdp.policy.nodes import FORGOTTEN, Nodes, reachable, renumbered
from jaxpomdp.solvers.columns import Columns


class History:
    """Nodes in order of creation, each known by its place, with the belief it was made at."""

    def __init__(self, first: Nodes, witnesses: np.ndarray, room: int) -> None:
        self._columns = Columns(room, **first._asdict(), witnesses=witnesses.astype(np.float32))
        self.has_forgotten = False  # whether a trim has had to drop an ancestor

    @property
    def size(self) -> int:
        return self._columns.size

    def append(self, nodes: Nodes, witnesses: np.ndarray) -> np.ndarray:
        """Returns the places of the new nodes."""
        return self._columns.append(**nodes._asdict(), witnesses=witnesses)

    def witnesses(self, places: np.ndarray) -> Points:
        return Points(self._columns.blocks[places], self._columns.witnesses[places])

    def newest_ancestors(self, roots: np.ndarray, limit: int) -> np.ndarray:
        """`roots` and the newest nodes they lead to: `limit` in all, unless the roots are more."""
        others = np.setdiff1d(reachable(self._columns.links, roots), roots, assume_unique=True)
        return np.union1d(roots, others[::-1][: max(0, limit - len(roots))])

    def cut(self, places: np.ndarray) -> Nodes:
        """A copy of these nodes, given in rising order. Links to any other are forgotten."""
        vectors, blocks, actions = (getattr(self._columns, n)[places] for n in Nodes._fields[:3])
        return Nodes(vectors, blocks, actions, self._links_among(places))

    def trim(self, roots: np.ndarray, limit: int) -> np.ndarray:
        """Keep only `newest_ancestors`. Returns the roots' new places."""
        places = self.newest_ancestors(roots, limit)
        links = self._links_among(places)
        self._columns.keep(places)
        self._columns.links[:] = links
        self.has_forgotten |= bool((links == FORGOTTEN).any())
        return places.searchsorted(roots)

    def _links_among(self, places: np.ndarray) -> np.ndarray:
        numbers = np.full(self.size, FORGOTTEN)
        numbers[places] = np.arange(len(places))
        return renumbered(self._columns.links[places], numbers)
