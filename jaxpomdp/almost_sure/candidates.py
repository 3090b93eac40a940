"""Small controllers to try where no theorem decides. Thousands are certified as one."""

import math
from collections.abc import Iterator

import numpy as np

from jaxpomdp.almost_sure.caps import Caps
from jaxpomdp.almost_sure.certificate import wins_from
from jaxpomdp.almost_sure.goals import Goal
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller

_LINKS = 300_000  # the most that one family's chains may have together
_LONGEST_CYCLE, _MOST_NODES = 6, 3


def small_winner(model: Model, goal: Goal, caps: Caps) -> Controller | None:
    """One that wins, among cycles of actions and controllers of a few nodes."""
    exact, firsts = model.exact, np.flatnonzero(model.exact.start > 0)
    links = (exact.transition.nnz + np.count_nonzero(exact.likelihood)) / model.num_actions
    room = int(_LINKS / (links * len(goal.automaton.states) + model.num_signals))
    for actions, successors in _families(model.num_actions, model.num_signals, room):
        count, size = actions.shape
        offsets = np.arange(count) * size
        joined = successors + offsets[:, None, None]
        together = Controller(actions.ravel(), joined.reshape(count * size, 1, -1))
        starts = np.tile(firsts, count), offsets.repeat(len(firsts))
        wins = wins_from(model, goal, together, *starts, caps).reshape(count, -1).all(axis=1)
        for winner in np.flatnonzero(wins)[:1]:
            return Controller(actions[winner], successors[winner][:, None], np.array(0))
    return None


def _families(actions: int, signals: int, room: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """[N, K] actions and [N, K, Z'] successors, with N x K at most `room`."""
    rng = np.random.default_rng(0)

    def digits(bases: list[int], most: int) -> np.ndarray:
        """Every combination, or a sample if there are too many."""
        if sum(map(math.log, bases)) > math.log(most):
            return rng.integers(bases, size=(most, len(bases)))
        return np.arange(math.prod(bases))[:, None] // np.cumprod([1, *bases[:-1]]) % bases

    for size in range(1, min(_LONGEST_CYCLE, room) + 1):
        words = digits([actions] * size, room // size)
        onward = np.roll(np.arange(size), -1)[:, None]
        yield words, np.broadcast_to(onward, (len(words), size, signals)).copy()
        if 1 < size <= _MOST_NODES:
            tables = digits([actions] * size + [size] * (size * signals), room // size)
            yield tables[:, :size], tables[:, size:].reshape(-1, size, signals)
