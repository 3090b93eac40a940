"""The built-in ways to collect beliefs. Each is an ordinary `expand=` plug-in."""

import numpy as np

from jaxpomdp.arrays import best_on_host
from jaxpomdp.solvers.search import Search

_MOST_STEPS = 512
_APART = 1e-12  # beliefs at a smaller squared distance count as one


def _steps(search: Search, horizons: float, most: int) -> int:
    """The length of an episode that lasts this many effective horizons, if there is room."""
    room = 2 * search.most_beliefs / search.batch
    return max(4, round(min(horizons / (1 - search.model.exact.discount), most, room)))


def _signatures(beliefs: np.ndarray) -> np.ndarray:
    """A number for each of [..., S] beliefs. A rare false match only skips a backup."""
    return (beliefs @ np.cos(np.arange(beliefs.shape[-1]) ** 2.0)).round(11)


def distinct(beliefs: np.ndarray) -> np.ndarray:
    """[N, S] beliefs without repeats, in their order."""
    return beliefs[np.sort(np.unique(_signatures(beliefs), return_index=True)[1])]


def mixed(search: Search) -> np.ndarray:
    """The default: guided episodes, with a survey every eighth round."""
    return survey(search) if search.round % 8 == 5 else guided_episodes(search)


def guided_episodes(search: Search) -> np.ndarray:
    """Episodes that mostly follow the policy. The optimistic ones find rewards that it has not."""
    rng, count = search.rng, search.batch
    is_long = search.round % 8 == 7  # for rewards that lie deep
    steps = _steps(search, 4, _MOST_STEPS) if is_long else _steps(search, 2, 64)
    optimism = 0.1 + 0.4 / (1 + search.round / 2)
    guides = rng.choice(
        ["policy", "qmdp", "state"], count, p=[1 - 2 * optimism, optimism, optimism]
    )
    beliefs = search.episodes(count, steps, guides, explore=0.1 * rng.random(count) ** 2)
    # An episode that has been absorbed repeats one belief, which needs one backup.
    return beliefs[np.diff(_signatures(beliefs), axis=0, prepend=np.inf) != 0]


def survey(search: Search) -> np.ndarray:
    """Beliefs that spread out from the start whatever the rewards. They find information that no
    optimist would go out of its way for."""
    wanted = min((8 + search.round // 2) * search.batch, search.most_beliefs // 2)
    held, misses = search.model.exact.start[None], 0
    layers = [held]
    for _ in range(_steps(search, 4, _MOST_STEPS)):
        layers.append(found := _farthest(search, held))
        held, misses = np.vstack([held, found]), 0 if len(found) else misses + 1
        if len(held) >= wanted or misses == 4:
            break
    # Beliefs that are backed up together do not see each other's results, so thin layers are
    # repeated to a full tile each. A reward then travels all the way back in one sweep.
    tile, states = 2 * search.batch, held.shape[1]
    return np.vstack(
        [np.resize(layer, (-(-len(layer) // tile) * tile, states)) for layer in layers]
    )


def random_episodes(search: Search) -> np.ndarray:
    """Perseus's collection: one set of beliefs from random actions, made before the first round."""
    if search.round:
        return search.beliefs[:0]
    steps = _steps(search, 2, 128)
    return search.episodes(-(-search.most_beliefs // steps), steps, "random")


def farthest_successors(search: Search) -> np.ndarray:
    """PBVI's collection: from each belief, try every action once and keep the successor that is
    farthest from the set, in Euclidean distance."""
    return _farthest(search, search.beliefs)


def _farthest(search: Search, held: np.ndarray) -> np.ndarray:
    # The nearest belief h to b maximises (b, 1) . (2h, -|h|^2), which is a matrix product.
    lifted = np.column_stack([2 * held, -np.square(held).sum(axis=1)])
    farthest, distances = held.copy(), np.full(len(held), _APART)
    for action in range(search.model.num_actions):
        reached = search.step(held, action)
        nearness, _ = best_on_host(np.column_stack([reached, np.ones(len(held))]), lifted)
        distance = np.square(reached).sum(axis=1) - nearness
        farther = distance > distances
        farthest[farther], distances[farther] = reached[farther], distance[farther]
    return distinct(farthest[distances > _APART])
