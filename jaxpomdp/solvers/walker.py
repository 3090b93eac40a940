"""Simulated steps and episodes of a running solve, on beliefs held by block."""

import numpy as np

from jaxpomdp.bounds.ceiling import Ceiling
from jaxpomdp.model.blocks import Blocks, Layout, Opening, Points
from jaxpomdp.model.exact import draw
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.pool import Pool

GUIDES = POLICY, QMDP, STATE, RANDOM = range(4)


def draw_states(layout: Layout, points: Points, rng: np.random.Generator) -> np.ndarray:
    return layout.states[points.blocks, draw(points.weights, rng)]


def draw_roots(opening: Opening, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Which of the opening's points each episode starts at."""
    chances = opening.weights + 1e-300  # the weights are 0 at discount 0
    return rng.choice(len(chances), shape, p=chances / chances.sum())


def starts(opening: Opening, count: int, rng: np.random.Generator) -> Points:
    if len(opening.points) == 1:
        return opening.points[np.zeros(count, np.intp)]
    return opening.points[draw_roots(opening, (count,), rng)]


def guided_step(
    blocks: Blocks,
    ceiling: Ceiling,
    policy: Pool | Nodes,
    rng: np.random.Generator,
    points: Points,
    states: np.ndarray,
    guide: np.ndarray,
) -> tuple[Points, np.ndarray]:
    """[N] beliefs and their hidden states, one step on, with actions from [N] guides."""
    scores = rng.random((len(points), blocks.num_actions))
    if (led := guide == QMDP).any():
        scores[led] = blocks.products(points[led], ceiling.by_block(blocks.layout))
    if (led := guide == STATE).any():
        scores[led] = ceiling.q_values[:, states[led]].T
    actions = np.where(blocks.allowed[points.blocks], scores, -np.inf).argmax(axis=1)
    led = guide == POLICY
    actions[led] = policy.actions[policy.best(points[led])[1]]
    states, signals = blocks.exact.sample(states, actions, rng)
    return blocks.follow(points, actions, signals), states


class Walker:
    def __init__(self, pool: Pool, ceiling: Ceiling, seed: int, most_beliefs: int) -> None:
        self.pool, self.blocks, self.ceiling = pool, pool.blocks, ceiling
        self.rng = np.random.default_rng(seed)
        self.round = 0
        self.held = pool.opening.points
        self.most_beliefs = most_beliefs
        self.fewest_vectors = 0  # that pruning may leave room for
        self.batch = pool.sizes.episodes

    def step(self, points: Points, actions: np.ndarray) -> Points:
        """The beliefs after allowed actions, and a sampled signal each."""
        states = draw_states(self.blocks.layout, points, self.rng)
        _, signals = self.blocks.exact.sample(states, actions, self.rng)
        return self.blocks.follow(points, actions, signals)

    def starts(self, count: int) -> Points:
        return starts(self.pool.opening, count, self.rng)

    def episodes(self, guides: np.ndarray) -> list[Points]:
        """The beliefs at each step of episodes whose actions come from [steps, count] guides."""
        layers = [points := self.starts(guides.shape[1])]
        states = draw_states(self.blocks.layout, points, self.rng)
        for guide in guides[:-1]:
            points, states = guided_step(
                self.blocks, self.ceiling, self.pool, self.rng, points, states, guide
            )
            layers.append(points)
        return layers
