"""What can happen in a model, joined with an objective: no probabilities, only their pattern."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from jaxpomdp.almost_sure.automata import losing_priority
from jaxpomdp.almost_sure.caps import Caps
from jaxpomdp.almost_sure.goals import Goal
from jaxpomdp.almost_sure.search import bounds_of, explore, explore_at_once, spans
from jaxpomdp.model import Model

WON, LOST = 0, 1  # the ends that stand for every state to reach, and to avoid
_ENDS = "(reached)", "(failed)"
_AT_ONCE = 1 << 20  # links of a product that is quicker to write out whole than to search


@dataclasses.dataclass(frozen=True, eq=False)
class Arena:
    """N *places*: the pairs of a state and an automaton's mode that the start can lead to.

    An edge's *label* is action x width + kind. Signals that come from the same states, and read
    alike, are of one kind. The first two kinds announce the two ends.
    """

    model: Model
    goal: Goal
    kinds: np.ndarray  # [A, Z'] of each signal
    width: int
    states: np.ndarray  # [N]; S + WON and S + LOST are the ends
    modes: np.ndarray  # [N]
    sources: np.ndarray  # [E] rising
    labels: np.ndarray  # [E]
    targets: np.ndarray  # [E]
    starts: list[np.ndarray]  # the places that are possible at first, for each of `sights`
    sights: np.ndarray  # the observed states that are possible at first; [0] if there are none

    @classmethod
    def of(cls, model: Model, goal: Goal, caps: Caps) -> "Arena":
        edges, count = _edges(model, goal, caps), model.num_states
        size, steps = count + len(_ENDS), goal.automaton.transitions
        letters = np.pad(goal.state_letters, (0, len(_ENDS)))
        degrees = np.diff(edges.bounds)

        def expand(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            places, at = spans(edges.bounds, keys % size)
            labels, reached = edges.labels[at], edges.targets[at]
            modes = steps[(keys // size)[places], letters[reached] + edges.letters[labels]]
            return places, modes.astype(np.int64) * (reached < count) * size + reached, labels

        observed = np.zeros(count, np.int32) if model.observed is None else model.observed
        sights, starts = _starts(model, goal, observed, size)
        roots, num_modes = np.concatenate(starts), len(goal.automaton.states)
        if num_modes * max(size, len(edges.labels)) <= min(caps.links, _AT_ONCE):
            found = explore_at_once(roots, expand, num_modes * size)
        else:
            found = explore(
                roots,
                expand,
                lambda keys: degrees[keys % size],
                lambda _, links: caps.require("links", links, "the product with the objective"),
            )
        # Places that can share a support become neighbours, so that it fills few words.
        modes, states = np.divmod(found.keys, size)
        order = np.lexsort((states, modes, np.pad(observed, (0, len(_ENDS)))[states]))
        numbers = order.argsort().astype(np.int32)
        by_source = numbers[found.sources].argsort(kind="stable")
        cuts = np.cumsum([len(start) for start in starts])[:-1]
        return cls(
            *(model, goal, edges.kinds, edges.width, states[order], modes[order]),
            sources=numbers[found.sources[by_source]],
            labels=found.tags[by_source],
            targets=numbers[found.targets[by_source]],
            starts=np.split(numbers[found.roots], cuts),
            sights=sights,
        )

    def __len__(self) -> int:
        return len(self.states)

    @property
    def num_labels(self) -> int:
        return self.model.num_actions * self.width

    @property
    def priorities(self) -> np.ndarray:
        """[N]."""
        own = np.append(self.goal.priorities, [2, 0])[self.states]
        own = own + self.goal.automaton.priorities[self.modes] * (
            self.states < self.model.num_states
        )
        return np.where(self.is_end(LOST), losing_priority(own), own)

    def is_end(self, end: int) -> np.ndarray:
        """[N] bool."""
        return self.states == self.model.num_states + end

    @property
    def known(self) -> np.ndarray:
        """[N] a number for what the agent always knows of a place."""
        known = self.modes * (not self.goal.reads_states)
        if self.model.observed is None:
            return known
        observed = np.pad(self.model.observed, (0, len(_ENDS)))[self.states]
        return np.unique(known * (observed.max() + 1) + observed, return_inverse=True)[1]

    def name(self, place: int) -> Hashable:
        """Its state's, paired with its mode's if there is an automaton."""
        state = int(self.states[place])
        if state >= self.model.num_states:
            return _ENDS[state - self.model.num_states]
        name = self.model.states[state]
        modes = self.goal.automaton.states
        return (name, modes[self.modes[place]]) if self.goal.has_automaton else name


class _Edges(NamedTuple):
    kinds: np.ndarray  # [A, Z']
    width: int
    letters: np.ndarray  # [A x width] what the automaton reads of each label
    bounds: np.ndarray  # [S + 2 + 1]
    labels: np.ndarray  # [E]
    targets: np.ndarray  # [E]


def _edges(model: Model, goal: Goal, caps: Caps) -> _Edges:
    """The model's own. Both tables are tested for zeros apart, since a product can underflow."""
    exact, count = model.exact, model.num_states
    heard = np.resize(goal.observation_letters, exact.likelihood.shape[1])
    kinds, total, parts = np.empty(exact.likelihood.shape[:2], np.int32), 0, []
    is_end, ends = goal.reach | goal.avoid, np.where(goal.reach, WON, LOST)
    for action, move in enumerate(exact.moves):
        emits, numbers = exact.likelihood[action] > 0, dict[tuple[bytes, int], int]()
        keys = zip(map(bytes, np.packbits(emits, axis=1)), heard.tolist(), strict=True)
        own = [numbers.setdefault(key, len(numbers)) for key in keys]
        kinds[action] = np.add(own, len(_ENDS))
        emits = emits[np.unique(own, return_index=True)[1]] & ~is_end
        states, seen = np.vstack(
            [is_end & (ends == WON), is_end & (ends == LOST), emits]
        ).T.nonzero()
        sizes = np.bincount(states, minlength=count)
        sources, reached = (
            np.arange(count, dtype=np.int32).repeat(np.diff(move.indptr)),
            move.indices,
        )
        if model.allowed is not None:
            is_lawful = model.allowed[action, sources]
            sources, reached = sources[is_lawful], reached[is_lawful]
        caps.require(
            "links", total := total + int(sizes[reached].sum()), "the model's edge relation"
        )
        moves, at = spans(bounds_of(sizes), reached)
        reached = np.where(is_end[reached], count + ends[reached], reached).astype(np.int32)
        parts.append((sources[moves], seen[at].astype(np.int32), reached[moves]))
    width = int(kinds.max()) + 1
    for action, (_, labels, _) in enumerate(parts):
        labels += action * width
    loops = np.array([WON, LOST], np.int32)
    parts.append((count + loops, loops, count + loops))
    sources, labels, targets = map(np.concatenate, zip(*parts, strict=True))
    letters = np.zeros((len(kinds), width), np.int64)
    np.put_along_axis(letters, kinds, heard[None], axis=1)
    order, bounds = sources.argsort(kind="stable"), bounds_of(np.bincount(sources))
    return _Edges(kinds, width, letters.ravel(), bounds, labels[order], targets[order])


def _starts(
    model: Model, goal: Goal, observed: np.ndarray, size: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The observed states that the start holds, and for each the keys of its places."""
    states = np.flatnonzero(model.exact.start > 0)
    states = states[observed[states].argsort(kind="stable")]
    sights, firsts = np.unique(observed[states], return_index=True)
    starts = []
    for group in np.split(states, firsts[1:]):
        open_ = group[~goal.reach[group]]
        if goal.avoid[group].any() or not len(open_):
            starts.append(np.array([model.num_states + (LOST if len(open_) else WON)]))
        else:
            starts.append(goal.first_modes(open_).astype(np.int64) * size + open_)
    return sights, starts
