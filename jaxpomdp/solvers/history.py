"""The record of a search's backups, from which policy graphs are cut."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.policy.graph import reachable


class Nodes(NamedTuple):
    vectors: np.ndarray  # [N, S] as the search believes them to be
    actions: np.ndarray  # [N]
    links: np.ndarray  # [N, Z] -1 where the successor has been forgotten
    beliefs: np.ndarray  # [N, S] float32: where each node was made


class History:
    """Nodes in order of creation, each known by its place."""

    def __init__(self, first: Nodes) -> None:
        self._chunks = [first]
        self.size = len(first.actions)
        self.has_forgotten = False  # whether a trim has had to drop an ancestor

    def append(self, nodes: Nodes) -> np.ndarray:
        """Returns the places of the new nodes."""
        self._chunks.append(nodes)
        self.size += len(nodes.actions)
        return np.arange(self.size - len(nodes.actions), self.size)

    def newest_ancestors(self, roots: np.ndarray, limit: int) -> tuple[Nodes, np.ndarray]:
        """`roots` and the newest nodes that they lead to, `limit` in all unless the roots are more.

        Links are renumbered, and so are the roots, which are returned as well.
        """
        if len(self._chunks) > 1:
            self._chunks = [Nodes(*map(np.concatenate, zip(*self._chunks, strict=True)))]
        nodes = self._chunks[0]
        others = np.setdiff1d(reachable(nodes.links, roots), roots, assume_unique=True)
        kept = np.union1d(roots, others[::-1][: max(0, limit - len(roots))])
        place = np.full(self.size + 1, -1, np.int32)  # the last entry serves links of -1
        place[kept] = np.arange(len(kept))
        subset = Nodes(*(column[kept] for column in nodes))
        return subset._replace(links=place[subset.links]), place[roots]

    def trim(self, roots: np.ndarray, limit: int) -> np.ndarray:
        """Keep only `newest_ancestors`. Returns the roots' new places."""
        kept, roots = self.newest_ancestors(roots, limit)
        self._chunks, self.size = [kept], len(kept.actions)
        self.has_forgotten |= bool((kept.links < 0).any())
        return roots
