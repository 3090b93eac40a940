"""Büchi objectives in any POMDP, by tracking the true state beside the support."""

import numpy as np

from jaxpomdp.almost_sure.arena import LOST
from jaxpomdp.almost_sure.search import distinct, pieces, run_starts, spans
from jaxpomdp.almost_sure.supports import SupportMDP


def winning_choices(graph: SupportMDP, goal: np.ndarray) -> np.ndarray | None:
    """[C] the choices to draw from, to visit the places in `goal` for ever; None if none do."""
    pairs = _Pairs(graph)
    inside, live = graph.staying(~graph.highest(graph.arena.is_end(LOST)))
    while inside[graph.starts].all():
        complete, used = pairs.marked(goal, inside, live)
        if np.array_equal(complete, inside):
            # Each state has a way forward among the choices that were used, so those suffice.
            is_idle = inside & (graph.first_choices(used) < 0)
            used[graph.first_choices(live)[is_idle]] = True
            return used
        inside, live = graph.staying(complete, live)
    return None


class _Pairs:
    """Each place in each support. Their graph is searched backwards, and never stored."""

    def __init__(self, graph: SupportMDP) -> None:
        arena, self._graph = graph.arena, graph
        self._supports = np.arange(len(graph), dtype=np.int32).repeat(graph.sizes)
        self._keys = self._supports.astype(np.int64) * len(arena) + graph.members
        entries = arena.labels.astype(np.int64) * len(arena) + arena.targets
        self._edges = distinct(entries * len(arena) + arena.sources)
        entries, self._senders = np.divmod(self._edges, len(arena))
        firsts = run_starts(entries)
        self._entries, self._entry_bounds = entries[firsts], np.append(firsts, len(entries))
        self._choices = np.arange(len(graph.owners), dtype=np.int32).repeat(np.diff(graph.bounds))

    def marked(
        self, goal: np.ndarray, inside: np.ndarray, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The [N] supports in which every place has a path to `goal`, and the [C] choices taken."""
        graph = self._graph
        is_marked = goal[graph.members] & inside[self._supports]
        missing, used = graph.sizes.astype(np.int64), np.zeros(len(live), bool)
        frontier = np.flatnonzero(is_marked)
        np.subtract.at(missing, self._supports[frontier], 1)
        while len(frontier):
            firsts = run_starts(self._supports[frontier])
            changed, bounds = (
                self._supports[frontier[firsts]],
                np.concatenate([firsts, [len(frontier)]]),
            )
            links, found = self._links_into(changed, live, missing), [frontier[:0]]
            groups = changed.searchsorted(graph.targets[links])
            for piece in pieces(bounds[groups + 1] - bounds[groups]):
                is_open = missing[graph.owners[self._choices[links[piece]]]] > 0
                which, at = spans(bounds, groups[piece][is_open])
                steps = links[piece][is_open][which], graph.members[frontier[at]]
                found += self._mark(*steps, is_marked, missing, used)
            frontier = np.sort(np.concatenate(found))
        return missing == 0, used

    def _links_into(self, nodes: np.ndarray, live: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """The live ones from supports that are not yet complete, rising."""
        incoming, found = self._graph.incoming, []
        for piece in pieces(incoming.indptr[nodes + 1] - incoming.indptr[nodes]):
            at = spans(incoming.indptr, nodes[piece])[1]
            choices = incoming.indices[at]
            found.append(
                incoming.data[at[live[choices] & (missing[self._graph.owners[choices]] > 0)]]
            )
        return np.sort(np.concatenate(found))

    def _mark(
        self,
        links: np.ndarray,
        reached: np.ndarray,
        is_marked: np.ndarray,
        missing: np.ndarray,
        used: np.ndarray,
    ) -> list[np.ndarray]:
        """Marks, and returns, the pairs that each link takes to the place that it `reached`."""
        graph, size, found = self._graph, len(self._graph.arena), []
        entries = graph.labels[links].astype(np.int64) * size + reached
        rows, choices = self._entries.searchsorted(entries), self._choices[links]
        owners = graph.owners[choices].astype(np.int64)
        senders = self._entry_bounds[rows + 1] - self._entry_bounds[rows]
        members = graph.offsets[owners + 1] - graph.offsets[owners]
        # They lie both among the place's senders and in the support: go through the shorter list.
        for piece in pieces(np.minimum(senders, members)) if len(links) else ():
            is_short = senders[piece] <= members[piece]
            short, long = (piece.start + mask.nonzero()[0] for mask in (is_short, ~is_short))
            which, at = spans(self._entry_bounds, rows[short])
            short = short[which]
            low, high = graph.offsets[[owners[piece.start], owners[piece.stop - 1] + 1]]
            pairs, is_member = _find(self._keys[low:high], owners[short] * size + self._senders[at])
            pairs, ways = low + pairs[is_member], short[is_member]
            if len(long):
                which, others = spans(graph.offsets, owners[long])
                long, others = long[which][~is_marked[others]], others[~is_marked[others]]
                sends = _find(self._edges, entries[long] * size + graph.members[others])[1]
                pairs, ways = np.append(pairs, others[sends]), np.append(ways, long[sends])
            is_new = ~is_marked[pairs]
            pairs, earliest = np.unique(pairs[is_new], return_index=True)
            is_marked[pairs] = used[choices[ways[is_new][earliest]]] = True
            np.subtract.at(missing, self._supports[pairs], 1)
            found.append(pairs)
        return found


def _find(ordered: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key is, and whether it is there at all."""
    places = ordered[:-1].searchsorted(keys)
    return places, ordered[places] == keys
