"""The belief-support MDP, found a whole frontier at a time."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from jaxpomdp.almost_sure.arena import LOST, Arena
from jaxpomdp.almost_sure.caps import Caps
from jaxpomdp.almost_sure.mdp import MDP
from jaxpomdp.almost_sure.search import BATCH, bounds_of, pieces, run_starts, spans
from jaxpomdp.model import Names

# A support is packed as its non-zero words of 64 places, so its size follows its block's.
_WORD = np.dtype([("index", "<u4"), ("bits", "<u8")])
_GRAPH = "the support MDP"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SupportMDP(MDP):
    """Its nodes are the supports: the sets of states that a history leaves possible."""

    arena: Arena
    labels: np.ndarray  # [E] of each link, rising within a node
    offsets: np.ndarray  # [N + 1] of each support's members
    members: np.ndarray  # places, rising within a support
    starts: np.ndarray  # nodes: one for each observed state that is possible at first

    @property
    def sizes(self) -> np.ndarray:
        """[N] how many states each support holds."""
        return np.diff(self.offsets)

    def support(self, node: int) -> list[Hashable]:
        """The names of a node's states."""
        node = self.nodes.index(node)
        return list(map(self.arena.name, self.members[self.offsets[node] : self.offsets[node + 1]]))

    def highest(self, by_place: np.ndarray) -> np.ndarray:
        """[N] the largest value in each support."""
        return np.maximum.reduceat(by_place[self.members], self.offsets[:-1])

    def lifted(self, by_state: np.ndarray) -> np.ndarray:
        """[N] the same from [S] priorities, or from a mask of states."""
        return self.highest(np.asarray(by_state)[self.arena.states])


class Explorer:
    """Numbers supports, and finds what follows them. It can go on after a cap has stopped it.

    A *cell* is the word that one place leads to under one label. An update is the union of its
    members' cells, and one sort brings those together for a whole batch of supports.
    """

    def __init__(self, arena: Arena, prunes: bool = False) -> None:
        """With `prunes`, an action that can fail at once leads nowhere else."""
        self._arena, self._words = arena, -(-len(arena) // 64)
        self._prunes = prunes and bool(arena.is_end(LOST).any())
        columns = arena.labels.astype(np.int64) * self._words + arena.targets // 64
        keys = np.sort((columns * len(arena) + arena.sources) * 64 + arena.targets % 64)
        firsts = run_starts(keys >> 6)
        self._cell_bits = np.bitwise_or.reduceat(_bit(keys), firsts)
        self._cell_columns, places = np.divmod(keys[firsts] >> 6, len(arena))
        self._degrees = np.bincount(places, minlength=len(arena))
        self._cells, self._cell_bounds = places.argsort(kind="stable"), bounds_of(self._degrees)

        self._numbers: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []  # sizes and members
        self._batches = collections.deque[tuple[np.ndarray, np.ndarray]]()
        self._parts: list[tuple[np.ndarray, ...]] = []
        self._unfiled: list[tuple[np.ndarray, ...]] = []  # sizes, members, links and targets
        self._filed_links = 0
        self._expanded = self._num_links = self._num_members = 0
        self._starts = self.number(arena.starts)

    def number(self, supports: Sequence[np.ndarray]) -> np.ndarray:
        """The node of each set of places. The next `graph` includes them."""
        owners = np.arange(len(supports)).repeat([len(support) for support in supports])
        keys = np.sort(owners * (self._words * 64) + np.concatenate(supports))
        firsts = run_starts(keys >> 6)
        owners, words = np.divmod(keys[firsts] >> 6, self._words)
        return self._numbered(run_starts(owners), words, np.bitwise_or.reduceat(_bit(keys), firsts))

    def singletons(self, places: np.ndarray) -> np.ndarray:
        """The same for each place alone."""
        return self._numbered(np.arange(len(places)), places // 64, _bit(places))

    def graph(self, caps: Caps) -> SupportMDP:
        """All that the supports so far lead to. Nodes and choices keep their numbers later."""
        while True:
            caps.require("supports", len(self._numbers), _GRAPH)
            caps.require("links", max(self._num_links, self._num_members), _GRAPH)
            if not (self._batches or self._waiting):
                break
            if not self._batches:
                self._cut_frontier()
            self._expand(*self._batches.popleft())
        self._file()
        self._parts = [tuple(map(np.concatenate, zip(*self._parts, strict=True)))]
        sizes, members, owners, actions, widths, labels, targets = self._parts[0]
        return SupportMDP(
            *(Names("support", len(sizes)), owners, actions, bounds_of(widths), targets),
            *(self._arena, labels, bounds_of(sizes), members, self._starts),
        )

    def _cut_frontier(self) -> None:
        if len(self._waiting) == 1 and self._degrees[self._waiting[0][1]].sum() <= BATCH:
            self._batches.append(self._waiting.pop())
            return
        sizes, members = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, offsets = [], bounds_of(sizes)
        for piece in pieces(np.add.reduceat(self._degrees[members], offsets[:-1])):
            self._batches.append(
                (sizes[piece], members[offsets[piece.start] : offsets[piece.stop]])
            )

    def _expand(self, sizes: np.ndarray, members: np.ndarray) -> None:
        width, num_labels = self._arena.width, self._arena.num_labels
        which, at = spans(self._cell_bounds, members)
        keys = (np.arange(len(sizes)) << 32).repeat(sizes)[which] | self._cells[at]
        keys.sort()
        cells = keys & 0xFFFFFFFF
        keys = (keys >> 32) * (num_labels * self._words) + self._cell_columns[cells]
        firsts = run_starts(keys)
        bits = np.bitwise_or.reduceat(self._cell_bits[cells], firsts)
        links, words = np.divmod(keys[firsts], self._words)
        if self._prunes and np.count_nonzero(fails := links % width == LOST):
            is_kept = fails | ~np.isin(links // width, links[fails] // width)
            links, words, bits = links[is_kept], words[is_kept], bits[is_kept]
        firsts = run_starts(links)
        targets, links = self._numbered(firsts, words, bits), links[firsts]
        self._unfiled.append((sizes, members, links + self._expanded * num_labels, targets))
        self._expanded += len(sizes)
        self._num_links += len(links)
        if self._num_links - self._filed_links > BATCH // 16:
            self._file()

    def _file(self) -> None:
        """Turns links into choices, for many levels together where those are narrow."""
        if not self._unfiled:
            return
        sizes, members, links, targets = map(np.concatenate, zip(*self._unfiled, strict=True))
        width, num_labels = self._arena.width, self._arena.num_labels
        firsts = run_starts(links // width)
        owners, first_labels = np.divmod(links[firsts], num_labels)
        choices = owners, first_labels // width, np.diff(firsts, append=len(links))
        columns = sizes, members, *choices, links % num_labels, targets
        self._parts.append(tuple(column.astype(np.int32, copy=False) for column in columns))
        self._unfiled, self._filed_links = [], self._num_links

    def _numbered(self, firsts: np.ndarray, words: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """The nodes of packed supports that begin at `firsts`. New ones join the frontier."""
        packed, bounds = np.empty(len(words), _WORD), np.concatenate([firsts, [len(words)]])
        packed["index"], packed["bits"] = words, bits
        data, known = packed.tobytes(), len(self._numbers)
        keys = [data[i:j] for i, j in itertools.pairwise((bounds * _WORD.itemsize).tolist())]
        nodes = np.fromiter(map(self._numbers.__getitem__, keys), np.int32, len(keys))
        if len(self._numbers) > known:
            highest = np.maximum.accumulate(np.concatenate([[known - 1], nodes]))
            owners, at = spans(bounds, (highest[1:] > highest[:-1]).nonzero()[0])
            flags = np.unpackbits(bits[at].astype("<u8").view(np.uint8), bitorder="little")
            set_bits = flags.view(bool).nonzero()[0]
            members = words[at][set_bits >> 6] * 64 + (set_bits & 63)
            self._waiting.append((np.bincount(owners[set_bits >> 6]), members.astype(np.int32)))
            self._num_members += len(members)
        return nodes


def _bit(places: np.ndarray) -> np.ndarray:
    """Each one's bit within its word."""
    return np.uint64(1) << (places & 63).astype(np.uint64)
