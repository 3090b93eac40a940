"""From choices at supports to a controller for the model itself."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.almost_sure.arena import WON
from jaxpomdp.almost_sure.caps import Caps
from jaxpomdp.almost_sure.search import flooded, spans
from jaxpomdp.almost_sure.supports import SupportMDP
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller


class Lifted(NamedTuple):
    controller: Controller
    supports: np.ndarray  # [K] the one that each node stands for


def choices_of(graph: SupportMDP, actions: np.ndarray) -> np.ndarray:
    """[C] bool, from an action for each node."""
    return graph.actions == actions[graph.owners]


def lifted(graph: SupportMDP, chosen: np.ndarray, caps: Caps) -> Lifted:
    """The controller that remembers the support, and draws evenly from its `chosen` choices.

    A signal that no support explains shows that the target has been reached, if there is one.
    Otherwise it is impossible, and its link stays put.
    """
    arena, model = graph.arena, graph.arena.model
    is_kept = flooded(graph.graph(chosen), graph.starts)
    supports, numbers = np.flatnonzero(is_kept), (is_kept.cumsum() - 1).astype(np.int32)
    choices = np.flatnonzero(chosen & is_kept[graph.owners])
    owners, count = numbers[graph.owners[choices]], len(supports)
    is_single = len(choices) == count
    spread = 1 if is_single else model.num_actions
    caps.require("links", count * spread * model.num_signals, "the strategy's table")

    done = np.flatnonzero(arena.is_end(WON)[graph.members[graph.offsets[supports]]])
    by_kind = np.empty((count, spread, arena.width), np.int32)
    by_kind[:] = done[0] if len(done) else np.arange(count)[:, None, None]
    which, links = spans(graph.bounds, choices)
    taken, kinds = np.divmod(graph.labels[links], arena.width)
    by_kind[owners[which], taken % spread, kinds] = numbers[graph.targets[links]]
    actions = graph.actions[choices]
    kinds = arena.kinds[actions][:, None] if is_single else arena.kinds[None]
    successors = np.take_along_axis(by_kind, kinds, axis=2)

    free = lawful_everywhere(model)
    if is_single and (len(free) or not len(done)):
        actions[done] = free[: len(done)]
    else:
        chances = np.zeros((count, model.num_actions))
        chances[owners, actions] = chances[done] = 1
        actions = chances / chances.sum(axis=1, keepdims=True)
    start = numbers[graph.starts[0]]
    if model.observed_states is not None and len(arena.sights) > 1:
        start = np.full(len(model.observed_states), start)
        start[arena.sights] = numbers[graph.starts]
    return Lifted(Controller(actions, successors, np.asarray(start)), supports)


def lawful_everywhere(model: Model) -> np.ndarray:
    """The actions that every state allows."""
    if model.allowed is None:
        return np.arange(model.num_actions)
    return np.flatnonzero(model.allowed.all(axis=1))


def random_play(model: Model) -> Controller:
    """One node, which draws evenly from the actions that are allowed."""
    chances = np.full((1, model.num_actions), 1 / model.num_actions)
    return Controller(chances, np.zeros((1, 1, model.num_signals), np.int32), np.array(0))
