"""What a belief-collection plug-in sees of a running solve."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxpomdp.bounds import Bound
from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, Names, checks
from jaxpomdp.model.exact import draw
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.solvers.pool import Pool

_GUIDES = Names.of("guide", 4, ["policy", "qmdp", "state", "random"])


class Search:
    """The argument of `expand`. Its methods take NumPy arrays of any length, and compile nothing.

    Attributes:
        model: the model being solved.
        rng: a generator seeded by the solve's `seed`.
        round: the number of rounds finished.
        beliefs: [N, S] the beliefs that the search holds.
        most_beliefs: how many it may hold, by `beliefs=` and the memory budget.
        batch: the episodes in a round; the device backs up at most twice as many beliefs at once.
    """

    def __init__(
        self, model: Model, pool: Pool, ceiling: Ceiling, seed: int, most_beliefs: int
    ) -> None:
        self.model = model
        self.rng = np.random.default_rng(seed)
        self.round = 0
        self.beliefs = model.exact.start[None]
        self.most_beliefs = most_beliefs
        self.batch = pool.sizes.episodes
        self._pool, self._ceiling = pool, ceiling

    @property
    def policy(self) -> AlphaVectors:
        """The current vectors, with `value` and `action`. They are not certified."""
        pool = self._pool
        return AlphaVectors(
            pool.vectors.copy(), pool.actions.copy(), objective=self.model.objective
        )

    def gap(self, beliefs: Any) -> np.ndarray:
        """How far the policy may be from optimal at [..., S] beliefs: [...]."""
        optimistic = Bound(self.model, self._ceiling).value(beliefs)
        return self.model.sign * (optimistic - np.asarray(self.policy.value(beliefs)))

    def step(self, beliefs: Any, actions: Any) -> np.ndarray:
        """[N, S] beliefs after one action, or [N] of them, and a sampled observation each."""
        beliefs = np.atleast_2d(checks.beliefs(beliefs, self.model.states))
        actions = np.asarray(self.model.actions.indices(actions))
        if actions.ndim:
            checks.require_shape("actions", actions.shape, beliefs.shape[:1], "belief")
        exact, actions = self.model.exact, np.broadcast_to(actions, len(beliefs))
        _, observations = exact.sample(draw(beliefs, self.rng), actions, self.rng)
        return exact.update(beliefs, actions, observations)[0]

    def episodes(
        self, count: int, steps: int, guide: Any = "policy", explore: Any = 0.0
    ) -> np.ndarray:
        """[steps, count, S] beliefs of simulated episodes; the first of each is the start.

        Args:
            guide: what chooses the actions. "policy" follows the current vectors, "qmdp" the upper
                bound's, "state" the best action for the hidden true state, and "random" nothing.
            explore: the chance of a random action in place of the guide's.

        Both broadcast to [steps, count].
        """
        exact, pool, q_values = self.model.exact, self._pool, self._ceiling.q_values
        shape = require_count("steps", steps), require_count("count", count)
        guides = np.where(
            self.rng.random(shape) < explore, _GUIDES.index("random"), _GUIDES.indices(guide)
        )
        at_random = self.rng.integers(self.model.num_actions, size=shape)
        by_state = q_values.argmax(axis=0)
        beliefs = np.tile(exact.start, (*shape, 1))
        states = draw(beliefs[0], self.rng)
        for step, held in enumerate(beliefs[:-1]):
            by_policy = pool.actions[(held @ pool.vectors.T).argmax(axis=1)]
            by_qmdp = (held @ q_values.T).argmax(axis=1)
            actions = guides[step].choose((by_policy, by_qmdp, by_state[states], at_random[step]))
            states, observations = exact.sample(states, actions, self.rng)
            beliefs[step + 1], _ = exact.update(held, actions, observations)
        return beliefs


Expand: TypeAlias = Callable[[Search], Any]
