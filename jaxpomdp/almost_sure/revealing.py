"""The revealing classes, and the support MDP of the revealing extension."""

import dataclasses
from typing import Any

import numpy as np

from jaxpomdp.almost_sure.arena import Arena
from jaxpomdp.almost_sure.caps import CapExceeded, Caps
from jaxpomdp.almost_sure.mdp import MDP
from jaxpomdp.almost_sure.search import bounds_of, distinct, explore, run_starts, spans
from jaxpomdp.almost_sure.supports import Explorer, SupportMDP
from jaxpomdp.model import Names

_GAME = "the check for weak revealing"
_NAMED = 8  # states of a support, in a sentence


@dataclasses.dataclass(frozen=True)
class Check:
    """Whether a model is in a class. It is true only if that is established."""

    holds: bool | None  # None if a cap was hit
    witness: tuple[Any, ...] | None = None  # by name, if it does not hold
    reason: str = ""  # the witness or the cap, in words
    cap: str | None = None

    def __bool__(self) -> bool:
        return bool(self.holds)

    @classmethod
    def capped(cls, error: CapExceeded) -> "Check":
        """The outcome of a check that hit a cap, and so established nothing."""
        return cls(None, reason=str(error), cap=error.cap)


def strong_check(arena: Arena) -> Check:
    """The witness is a (state, action, next state) that no signal can reveal."""
    size, actions, known = len(arena), arena.model.num_actions, arena.known
    sights = arena.labels.astype(np.int64) * (known.max() + 1) + known[arena.targets]
    shown = distinct(sights * size + arena.targets) // size  # once for each place it can mean
    ambiguous = np.append(distinct(shown[1:][shown[1:] == shown[:-1]]), [-1])
    is_ambiguous = ambiguous[ambiguous[:-1].searchsorted(sights)] == sights
    moves = arena.sources.astype(np.int64) * actions + arena.labels // arena.width
    # Each move's revealing edges come first, so it has one just if its first edge is one.
    edges = np.sort((moves * size + arena.targets) * 2 + is_ambiguous)
    firsts = edges[run_starts(edges >> 1)]
    for edge in firsts[firsts & 1 == 1][:1].tolist():
        move, target = divmod(edge >> 1, size)
        source, action = divmod(move, actions)
        witness = arena.name(source), arena.model.actions[action], arena.name(target)
        reason = "from {!r}, action {!r} can lead to {!r} with no signal that reveals it."
        return Check(False, witness, reason.format(*witness))
    return Check(True)


def weak_check(graph: SupportMDP, explorer: Explorer, caps: Caps) -> Check:
    """The witness is a (state, support) from which the agent can keep from ever being sure."""
    is_unsure = graph.sizes > 1
    if not is_unsure.any():
        return Check(True)
    for node in np.flatnonzero(graph.staying(is_unsure)[0])[:1].tolist():  # whatever the state
        return _never_sure(graph, int(graph.members[graph.offsets[node]]), node)
    caps.require("pairs", int(graph.sizes[is_unsure].sum()), _GAME)
    nodes = np.flatnonzero(is_unsure)
    which, at = spans(graph.offsets, nodes)
    nodes, places = nodes[which], graph.members[at]
    hidden = distinct(places)
    alone = explorer.singletons(hidden)[hidden.searchsorted(places)]
    try:  # each new support is in a pair
        wider = explorer.graph(caps._replace(supports=min(caps.supports, len(graph) + caps.pairs)))
    except CapExceeded as error:
        if error.cap == "max_supports" and len(graph) + caps.pairs < caps.supports:
            caps.require("pairs", caps.pairs + 1, _GAME)
        raise
    for root in np.flatnonzero(_stays_unsure(wider, alone, nodes, caps))[:1].tolist():
        return _never_sure(graph, int(places[root]), int(nodes[root]))
    return Check(True)


def _never_sure(graph: SupportMDP, place: int, node: int) -> Check:
    state, support = graph.arena.name(place), graph.support(node)
    listed = ", ".join(map(repr, support[:_NAMED])) + ", ..." * (len(support) > _NAMED)
    reason = f"in {state!r}, with the support {{{listed}}}, a strategy can stay unsure for ever."
    return Check(False, (state, support), reason)


def _stays_unsure(
    graph: SupportMDP, truths: np.ndarray, nodes: np.ndarray, caps: Caps
) -> np.ndarray:
    """The safety game on pairs: what the true state can have become, and the agent's support."""
    count, num_labels, sizes = len(graph), graph.arena.num_labels, graph.sizes
    bounds = graph.bounds[graph.owners.searchsorted(np.arange(count + 1))]
    degrees, sure = np.diff(bounds), count * count
    links = (np.arange(count) * num_labels).repeat(degrees) + graph.labels

    def expand(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        open_ = np.flatnonzero(keys != sure)
        supports, possible = np.divmod(keys[open_], count)
        which, at = spans(bounds, possible)
        labels = graph.labels[at]
        reached = graph.targets[links.searchsorted(supports[which] * num_labels + labels)]
        pairs = reached.astype(np.int64) * count + graph.targets[at]
        return open_[which], np.where(sizes[reached] > 1, pairs, sure), labels // graph.arena.width

    def require(pairs: int, num_links: int) -> None:
        caps.require("pairs", pairs, _GAME)
        caps.require("links", num_links, _GAME)

    found = explore(nodes * count + truths, expand, lambda keys: degrees[keys % count], require)
    firsts = run_starts(found.sources.astype(np.int64) * num_labels + found.tags)
    choices = found.sources[firsts], found.tags[firsts], np.append(firsts, len(found.tags))
    game = MDP(Names("pair", len(found.keys)), *choices, found.targets)
    return game.staying(found.keys != sure)[0][found.roots]


def extension(explorer: Explorer, priorities: np.ndarray, caps: Caps) -> tuple[MDP, np.ndarray]:
    """The support MDP in which any step may also reveal the place, and its nodes' priorities.

    Each link passes a node of its own target's, which goes on to it or to one of its members
    alone. The first nodes and choices are those of the explorer's earlier graphs.
    """
    alone = explorer.singletons(np.arange(len(priorities)))
    graph = explorer.graph(caps)
    count, links = len(graph), len(graph.targets)
    caps.require("links", links + len(graph.members) + count, "the revealing extension")
    nodes = np.arange(count, dtype=np.int32)
    extended = MDP(
        Names("support", 2 * count),
        np.append(graph.owners, count + nodes),
        np.pad(graph.actions, (0, count)),
        np.append(graph.bounds[:-1], links + bounds_of(graph.sizes + 1)),
        np.append(
            count + graph.targets, np.insert(alone[graph.members], graph.offsets[:-1], nodes)
        ),
    )
    return extended, np.append(graph.highest(priorities), np.full(count, priorities.min()))
