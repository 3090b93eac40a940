"""Endless runs that show their support, and the count of odd steps that scores them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from jaxpomdp.almost_sure.goals import priorities_of, require_endless
from jaxpomdp.arrays import batches, grouped
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model
from jaxpomdp.model.exact import draw
from jaxpomdp.policy.controller import Controller

_BATCH_ENTRIES = 1 << 22  # episodes x states


class Supports:
    """The Boolean update of [B, S] masks."""

    def __init__(self, model: Model) -> None:
        self._into = [scipy.sparse.csr_array((move > 0).T) for move in model.exact.moves]

    def pushed(self, supports: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The states that can follow, before any signal."""
        following = np.empty_like(supports)
        for action, rows in grouped(actions):
            following[rows] = (self._into[action] @ supports[rows].T).T
        return following


class Runs:
    """A batch of E runs. Each keeps a counter for each odd priority."""

    def __init__(self, model: Model, priorities: Any) -> None:
        require_endless(model)
        self.model, self._updates = model, Supports(model)
        self._priorities = priorities_of(model, priorities)
        self._odd = np.unique(self._priorities[self._priorities % 2 == 1])

    def reset(self, count: int, rng: np.random.Generator) -> None:
        start, observed = self.model.exact.start, self.model.observed
        self.states = rng.choice(len(start), count, p=start)
        self.supports = np.tile(start > 0, (count, 1))  # [E, S]
        if observed is not None:
            self.supports &= observed == observed[self.states, None]
        self.counters = np.zeros((count, len(self._odd)), np.int64)

    def step(self, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """[E] signals, and the [E] priorities of the new supports."""
        exact = self.model.exact
        self.states, signals = exact.sample(self.states, actions, rng)
        pushed = self._updates.pushed(self.supports, actions)
        self.supports = pushed & (exact.likelihood[actions, signals] > 0)
        highest = (self.supports * self._priorities).max(axis=1, keepdims=True)
        self.counters += self._odd == highest
        self.counters[(highest % 2 == 0) & (self._odd < highest)] = 0
        return signals, highest[:, 0]


def metric(
    model: Model,
    policy: Controller | Callable[[np.ndarray], Any],
    *,
    episodes: int = 500,
    steps: int = 500,
    priorities: Any = None,
    seed: int = 0,
) -> np.ndarray:
    """[steps]: after each step, the mean number of odd steps that no higher even one has cancelled.

    A step's priority is the largest in its support. Lower is better, but it proves nothing.

    Args:
        policy: a controller, or a function from [E, S] supports of 0 and 1 to [E] action indices.
        priorities: by default the model's.
    """
    runs, rng = Runs(model, priorities), np.random.default_rng(require_count("seed", seed, 0))
    totals = np.zeros(require_count("steps", steps))
    if not (isinstance(policy, Controller) or callable(policy)):
        raise InputError("policy must be a Controller, or a function of a batch of supports.")
    for batch in batches(require_count("episodes", episodes), model.num_states, _BATCH_ENTRIES):
        runs.reset(batch.stop - batch.start, rng)
        act = _Following(runs, policy, rng) if isinstance(policy, Controller) else None
        for step in range(steps):
            chosen = act.choose() if act else policy(runs.supports.astype(np.int8))  # type: ignore[operator]
            actions = np.asarray(model.actions.indices(chosen), np.int64)
            if actions.shape != runs.states.shape:
                raise InputError(f"the policy must return {len(runs.states)} actions, one a run.")
            model.structure.require_allowed(model.actions, actions, runs.states)
            signals, _ = runs.step(actions, rng)
            if act:
                act.advance(actions, signals)
            totals[step] += runs.counters.sum()
    return totals / episodes


class _Following:
    """A controller's node in each run."""

    def __init__(self, runs: Runs, controller: Controller, rng: np.random.Generator) -> None:
        self._runs, self._controller, self._rng = runs, controller.checked(runs.model), rng
        observed = runs.model.observed
        sights = 0 * runs.states if observed is None else observed[runs.states]
        self._nodes = self._drawn(self._controller.start_in(sights))

    def _drawn(self, choices: Any) -> np.ndarray:
        return draw(choices, self._rng) if choices.ndim > 1 else choices

    def choose(self) -> np.ndarray:
        choices, allowed = self._controller.actions[self._nodes], self._runs.model.allowed
        if choices.ndim > 1 and allowed is not None:
            lawful = choices * allowed[:, self._runs.states].T
            choices = np.where(lawful.any(axis=1, keepdims=True), lawful, choices)
        return self._drawn(choices)

    def advance(self, actions: np.ndarray, signals: np.ndarray) -> None:
        successors = self._controller.successors
        self._nodes = self._drawn(successors[self._nodes, actions % successors.shape[1], signals])
