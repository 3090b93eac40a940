"""The built-in ways to collect beliefs, by block. `expanders` offers them as plug-ins."""

import numpy as np

from jaxpomdp.arrays import best_by_label
from jaxpomdp.model.blocks import Points
from jaxpomdp.solvers.walker import POLICY, QMDP, RANDOM, STATE, Walker

_MOST_STEPS = 512
_APART = 1e-12  # beliefs at a smaller squared distance count as one


def _steps(walker: Walker, horizons: float, most: int) -> int:
    """The length of an episode that lasts this many effective horizons, if there is room."""
    room = 2 * walker.most_beliefs / walker.batch
    return max(4, round(min(horizons / (1 - walker.blocks.exact.discount), most, room)))


def mixed(walker: Walker) -> Points:
    """Guided episodes, with a survey every eighth round."""
    return survey(walker) if walker.round % 8 == 5 else guided_episodes(walker)


def mixed_guides(rng: np.random.Generator, rounds: int, steps: int, count: int) -> np.ndarray:
    """[steps, count]: mostly the policy. The optimistic guides find rewards that it has not."""
    optimism = 0.2 + 0.3 / (1 + rounds / 2)
    guides = rng.choice(
        [POLICY, QMDP, STATE], count, p=[1 - 2 * optimism, 0.6 * optimism, 1.4 * optimism]
    )
    explores = rng.random((steps, count)) < 0.7 * rng.random(count) ** 2
    return np.where(explores, RANDOM, guides)


def guided_episodes(walker: Walker) -> Points:
    """The beliefs of episodes that follow the policy, QMDP or the true state's best action."""
    is_long, count = walker.round % 8 == 7, walker.batch  # long ones, for rewards that lie deep
    steps = _steps(walker, 4, _MOST_STEPS) if is_long else _steps(walker, 2, 64)
    points = Points.joined(walker.episodes(mixed_guides(walker.rng, walker.round, steps, count)))
    # An episode that has been absorbed repeats one belief, which needs one backup.
    signatures = points.signatures().reshape(steps, count)
    return points[np.diff(signatures, axis=0, prepend=np.inf).ravel() != 0]


def survey(walker: Walker) -> Points:
    """Beliefs that spread out from the start whatever the rewards. They find information that no
    optimist would go out of its way for."""
    wanted = min((8 + walker.round // 2) * walker.batch, walker.most_beliefs // 2)
    held, misses = walker.starts(walker.batch).distinct(), 0
    layers = [held]
    for _ in range(_steps(walker, 4, _MOST_STEPS)):
        layers.append(found := _farthest(walker, held))
        held, misses = Points.joined([held, found]), 0 if len(found) else misses + 1
        if len(held) >= wanted or misses == 4:
            break
    # Beliefs that are backed up together do not see each other's results, so thin layers are
    # repeated to a full tile each. A reward then travels all the way back in one sweep.
    tile = walker.pool.sizes.tile
    return Points.joined(
        [layer[np.arange(-(-len(layer) // tile) * tile) % len(layer)] for layer in layers if layer]
    )


def random_episodes(walker: Walker) -> Points:
    """Perseus's collection: one set of beliefs from random actions, made before the first round."""
    if walker.round:
        return walker.held[:0]
    steps = _steps(walker, 2, 128)
    return Points.joined(
        walker.episodes(np.full((steps, -(-walker.most_beliefs // steps)), RANDOM))
    )


def farthest_successors(walker: Walker) -> Points:
    """PBVI's collection: from each belief, try every action once and keep the successor that is
    farthest from the set, in Euclidean distance."""
    return _farthest(walker, walker.held)


def _farthest(walker: Walker, held: Points) -> Points:
    # The nearest belief h to b maximises (b, 1) . (2h, -|h|^2), which is a matrix product.
    lifted = np.column_stack([2 * held.weights, -np.square(held.weights).sum(axis=1)])
    farthest, distances = held[np.arange(len(held))], np.full(len(held), _APART)
    for action, is_allowed in enumerate(walker.blocks.allowed[held.blocks].T):
        which = is_allowed.nonzero()[0]
        reached = walker.step(held[which], np.full(len(which), action))
        rows = np.column_stack([reached.weights, np.ones(len(which))])
        nearness, _ = best_by_label(rows, reached.blocks, lifted, held.blocks)
        distance = np.square(reached.weights).sum(axis=1) - nearness
        farther = distance > distances[which]
        which, reached = which[farther], reached[farther]
        farthest.blocks[which], farthest.weights[which] = reached.blocks, reached.weights
        distances[which] = distance[farther]
    return farthest[distances > _APART].distinct()
