"""Whether a controller meets an objective with probability 1.

This reads the model's tables and the controller, and nothing that was worked out to find it.
"""

import numpy as np

from jaxpomdp.almost_sure.caps import CapExceeded, Caps
from jaxpomdp.almost_sure.goals import Goal
from jaxpomdp.almost_sure.search import (
    adjacency,
    bounds_of,
    explore,
    flooded,
    spans,
    strong_components,
)
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller, is_random

_CHAIN = "the strategy's Markov chain"
_BRIEF = 2  # a move with so few signals goes straight on to them, with no node between


def passes(model: Model, goal: Goal, controller: Controller, caps: Caps) -> bool:
    controller = controller.checked(model)
    states = np.flatnonzero(model.exact.start > 0)
    observed = 0 * states if model.observed is None else model.observed[states]
    which, nodes = _options(controller.start_in(observed))
    return bool(wins_from(model, goal, controller, states[which], nodes, caps).all())


def wins_from(
    model: Model,
    goal: Goal,
    controller: Controller,
    states: np.ndarray,
    nodes: np.ndarray,
    caps: Caps,
) -> np.ndarray:
    """For each first state and node: is the largest priority even in every bottom component?"""
    chain = _Chain(model, goal, controller)
    found = explore(
        chain.key(nodes, goal.first_modes(states), states, 0),
        chain.expand,
        chain.degrees,
        lambda _, links: caps.require("links", links, _CHAIN),
    )
    size, priorities, roots = len(found.keys), chain.priorities(found.keys), found.roots
    graph = adjacency(found.sources, found.targets, size)
    del found
    parts, degrees = strong_components(graph), np.diff(graph.indptr)
    sources = parts.repeat(degrees)
    is_bottom, highest = np.ones(parts.max() + 1, bool), np.zeros(parts.max() + 1, np.int64)
    is_bottom[sources[sources != parts[graph.indices]]] = False
    # A run stops where it has reached its target, has failed, or has no action that is allowed.
    np.maximum.at(highest, parts, np.where(degrees > 0, np.maximum(priorities, 0), priorities >= 0))
    doomed = np.flatnonzero((is_bottom & (highest % 2 == 1))[parts])
    return ~flooded(graph.T.tocsr(), doomed)[roots] if len(doomed) else np.ones(len(roots), bool)


def _options(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What [N] indices or [N, W] probabilities can pick: the row, and the pick."""
    if not is_random(rows):
        return np.arange(len(rows)), rows
    which, picks = (rows > 0).nonzero()
    return which, picks


class _Chain:
    """On (node, mode, state, phase). Phase 0 is about to act. Phase 1 + a has moved by action a,
    and is about to see its signal; so moves and signals add up, and do not multiply."""

    def __init__(self, model: Model, goal: Goal, controller: Controller) -> None:
        self._model, self._goal, self._moves = model, goal, model.exact.transition
        self._actions = np.asarray(controller.actions)
        self._successors = np.asarray(controller.successors)
        modes = len(goal.automaton.states)
        self._shape = len(self._actions), modes, model.num_states, 1 + model.num_actions
        if np.prod(self._shape, dtype=float) >= 2.0**62:
            raise CapExceeded(f"{_CHAIN} is too large to number.", "max_links")
        emitted = [(table.T > 0).nonzero() for table in model.exact.likelihood]
        counts = np.stack(
            [np.bincount(states, minlength=model.num_states) for states, _ in emitted]
        )
        self._signal_bounds = bounds_of(counts.ravel())
        self._signals = np.concatenate([signals for _, signals in emitted])
        moves = np.diff(self._moves.indptr).reshape(counts.shape)
        acting = moves.sum(axis=0) if is_random(self._actions) else moves.max(axis=0)
        seeing = counts * (len(self._actions) if is_random(self._successors) else 1)
        self._degrees = np.vstack([acting, seeing]).T.ravel()

    def key(self, *parts: np.ndarray | int) -> np.ndarray:
        return np.asarray(np.ravel_multi_index(parts, self._shape), np.int64)

    def degrees(self, keys: np.ndarray) -> np.ndarray:
        return self._degrees[keys % len(self._degrees)]

    def priorities(self, keys: np.ndarray) -> np.ndarray:
        """Or -1 at a target. Between acting and seeing it is 0, which never counts."""
        goal = self._goal
        table = np.zeros(self._shape[2:], np.int64)
        table[:, 0] = np.where(goal.reach, -1, goal.priorities)
        modes = keys // table.size % self._shape[1]
        is_acting = keys % self._shape[3] == 0
        return table.ravel()[keys % table.size] + goal.automaton.priorities[modes] * is_acting

    def expand(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        is_acting = keys % self._shape[3] == 0
        acting, waiting = is_acting.nonzero()[0], (~is_acting).nonzero()[0]
        which, moved = self._moved(keys[acting])
        acting, is_brief = acting[which], self.degrees(moved) <= _BRIEF
        which, seen = self._seen(np.concatenate([keys[waiting], moved[is_brief]]))
        seeing = np.concatenate([waiting, acting[is_brief]])[which]
        sources = np.concatenate([acting[~is_brief], seeing])
        return sources, np.concatenate([moved[~is_brief], seen]), keys[:0]

    def _moved(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What acting leads to: the place of each source among `keys`, and the target's key."""
        goal, model = self._goal, self._model
        nodes, modes, states, _ = np.unravel_index(keys, self._shape)
        going = np.flatnonzero(~goal.reach[states] & ~goal.avoid[states])
        which, actions = _options(self._actions[nodes[going]])
        going, actions = going[which], actions.astype(np.int64)
        if model.allowed is not None:
            is_lawful = model.allowed[actions, states[going]]
            going, actions = going[is_lawful], actions[is_lawful]
        which, at = spans(self._moves.indptr, actions * model.num_states + states[going])
        going, phases = going[which], 1 + actions[which]
        return going, self.key(nodes[going], modes[going], self._moves.indices[at], phases)

    def _seen(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same for seeing a signal."""
        goal, model = self._goal, self._model
        nodes, modes, states, phases = np.unravel_index(keys, self._shape)
        seeing, at = spans(self._signal_bounds, (phases - 1) * model.num_states + states)
        signals, taken = self._signals[at], (phases[seeing] - 1) % self._successors.shape[1]
        which, followed = _options(self._successors[nodes[seeing], taken, signals])
        seeing, observations = seeing[which], signals[which] % model.num_observations
        letters = goal.state_letters[states[seeing]] + goal.observation_letters[observations]
        modes = goal.automaton.transitions[modes[seeing], letters]
        return seeing, self.key(followed, modes, states[seeing], 0)
