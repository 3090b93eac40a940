"""Simulated steps and episodes of a running solve, on beliefs held by block."""

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Points
from jaxpomdp.model.exact import draw
from jaxpomdp.solvers.pool import Pool

GUIDES = POLICY, QMDP, STATE, RANDOM = range(4)


class Walker:
    def __init__(self, pool: Pool, ceiling: Ceiling, seed: int, most_beliefs: int) -> None:
        self.pool, self.blocks, self.ceiling = pool, pool.blocks, ceiling
        self.rng = np.random.default_rng(seed)
        self.round = 0
        self.held = pool.opening.points
        self.most_beliefs = most_beliefs
        self.fewest_vectors = 0  # that pruning may leave room for
        self.batch = pool.sizes.episodes

    def _states(self, points: Points) -> np.ndarray:
        return self.blocks.layout.states[points.blocks, draw(points.weights, self.rng)]

    def step(self, points: Points, actions: np.ndarray) -> Points:
        """The beliefs after allowed actions, and a sampled signal each."""
        _, signals = self.blocks.exact.sample(self._states(points), actions, self.rng)
        return self.blocks.follow(points, actions, signals)

    def starts(self, count: int) -> Points:
        opening = self.pool.opening
        if len(opening.points) == 1:
            return opening.points[np.zeros(count, np.intp)]
        chances = opening.weights + 1e-300  # the weights are 0 at discount 0
        return opening.points[self.rng.choice(len(chances), count, p=chances / chances.sum())]

    def episodes(self, guides: np.ndarray) -> list[Points]:
        """The beliefs at each step of episodes whose actions come from [steps, count] guides."""
        blocks, pool, q_values = self.blocks, self.pool, self.ceiling.q_values
        layers = [points := self.starts(guides.shape[1])]
        states = self._states(points)
        for guide in guides[:-1]:
            scores = self.rng.random((len(points), blocks.num_actions))
            if (led := guide == QMDP).any():
                scores[led] = blocks.products(points[led], self.ceiling.by_block(blocks.layout))
            if (led := guide == STATE).any():
                scores[led] = q_values[:, states[led]].T
            actions = np.where(blocks.allowed[points.blocks], scores, -np.inf).argmax(axis=1)
            led = guide == POLICY
            actions[led] = pool.actions[pool.best(points[led])[1]]
            states, signals = blocks.exact.sample(states, actions, self.rng)
            layers.append(points := blocks.follow(points, actions, signals))
        return layers
