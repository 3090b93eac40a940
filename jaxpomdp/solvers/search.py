"""What a belief-collection plug-in sees of a running solve."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model, checks
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.solvers import device
from jaxpomdp.solvers.pool import Pool

Guide: TypeAlias = Literal["policy", "qmdp", "state", "random"]
_CUES = {"policy": device.BY_POLICY, "qmdp": device.BY_QMDP, "state": device.BY_TRUE_STATE}


class Search:
    """The argument of `expand`. It takes and gives NumPy arrays of any length, and compiles nothing.

    Attributes:
        model: the model being solved.
        rng: a generator seeded by the solve's `seed`.
        round: the number of rounds finished.
        beliefs: [N, S] the beliefs that the search holds.
        batch: how many episodes the device runs at once.
    """

    def __init__(self, model: Model, pool: Pool, ceiling: Ceiling, seed: int) -> None:
        self.model = model
        self.rng = np.random.default_rng(seed)
        self.round = 0
        self.beliefs = model.exact.start[None]
        self.batch = pool.sizes.walkers
        self._pool, self._ceiling = pool, ceiling

    @property
    def policy(self) -> AlphaVectors:
        """The current vectors, with `value` and `action`. They are not certified."""
        pool = self._pool
        return AlphaVectors(pool.vectors.copy(), pool.actions.copy(), objective=self.model.objective)

    def gap(self, beliefs: Any) -> np.ndarray:
        """How far the policy may be from optimal at [..., S] beliefs: [...]."""
        beliefs = np.asarray(checks.beliefs(beliefs, self.model.states))
        ceiling = self._ceiling.at(beliefs.reshape(-1, beliefs.shape[-1]))
        return ceiling.reshape(beliefs.shape[:-1]) - self.policy.best(beliefs)[0]

    def step(self, beliefs: Any, actions: Any) -> np.ndarray:
        """[N, S] beliefs after one action, or [N] of them, and a sampled observation each."""
        beliefs = np.atleast_2d(checks.beliefs(beliefs, self.model.states))
        actions = np.asarray(self.model.actions.indices(actions))
        if actions.ndim:
            checks.require_shape("actions", actions.shape, beliefs.shape[:1], "belief")
        return self.model.exact.sample_posteriors(
            beliefs, np.broadcast_to(actions, len(beliefs)), self.rng
        )

    def episodes(self, count: int, steps: int, guide: Any = "policy", explore: Any = 0.0) -> np.ndarray:
        """[steps, count, S] beliefs of simulated episodes; the first of each is the start.

        Args:
            guide: one for all, or one for each episode. "policy" follows the current vectors,
                "qmdp" the upper bound's, "state" the best action for the hidden true state, and
                "random" nothing.
            explore: the chance of a random action at each step, for all or for each episode.
        """
        shape = require_count("steps", steps), require_count("count", count)
        guides = np.broadcast_to(guide, count)
        for unknown in set(guides.tolist()) - {*_CUES, "random"}:
            raise InputError(f"unknown guide {unknown!r}; choose from {', '.join(_CUES)}, random.")
        is_random = (self.rng.random(shape) < explore) | (guides == "random")
        cues = np.where(
            is_random,
            self.rng.integers(self.model.num_actions, size=shape),
            [_CUES.get(name, 0) for name in guides],
        )
        later = self._pool.device.walk(cues, self._pool.actions, self._ceiling.q_values, self.rng)
        start = np.broadcast_to(self.model.exact.start, later[:1].shape)
        return np.concatenate([start, later[:-1]])


Expand: TypeAlias = Callable[[Search], Any]
