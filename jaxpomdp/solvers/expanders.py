"""The built-in ways to collect beliefs. Each is an ordinary `expand=` plug-in."""

import numpy as np

from jaxpomdp.arrays import best_on_host
from jaxpomdp.solvers.search import Search

_RANDOM_BELIEFS = 1024
import os

P = lambda k, d: float(os.environ.get(k, d))


def _effective_horizon(search: Search) -> float:
    return 1 / (1 - search.model.exact.discount)


def guided_episodes(search: Search) -> np.ndarray:
    """Episodes that mostly follow the policy. Optimistic ones find rewards that it has not, and
    those that wander first find information that no optimist would go out of its way for."""
    rng, count, horizon = search.rng, search.batch, _effective_horizon(search)
    is_long = search.round % 8 == 7  # for rewards that lie deep
    steps = max(4, round(min(4 * horizon, 512) if is_long else min(2 * horizon, P("D", 96))))
    optimism = P("OPT", 0.2) + 0.3 / (1 + search.round / 2)
    guides = rng.choice(
        ["policy", "qmdp", "state"], count, p=[1 - 2 * optimism, optimism, optimism]
    )
    wanders_for = (
        (rng.random(count) < P("WA", 0.6))
        * (guides != "policy")
        * (search.round > 0)
        * rng.integers(steps // 2, size=count)
    )
    guides = np.where(np.arange(steps)[:, None] < wanders_for, "wander", guides)
    beliefs = search.episodes(count, steps, guides, explore=P("EX", 0.1) * rng.random(count) ** 2)
    # An episode that has been absorbed repeats one belief, which needs one backup.
    signatures = beliefs @ rng.random(search.model.num_states)
    return beliefs[np.abs(np.diff(signatures, axis=0, prepend=-1)) > 1e-12]


def random_episodes(search: Search) -> np.ndarray:
    """Perseus's collection: one set of beliefs from random actions, made before the first round."""
    if search.round:
        return search.beliefs[:0]
    steps = max(4, round(min(2 * _effective_horizon(search), 128)))
    return search.episodes(-(-_RANDOM_BELIEFS // steps), steps, "random")


def farthest_successors(search: Search) -> np.ndarray:
    """PBVI's collection: from each belief, try every action once and keep the successor that is
    farthest from the set, in Euclidean distance."""
    held = search.beliefs
    # The nearest belief h to b maximises (b, 1) . (2h, -|h|^2), which is a matrix product.
    lifted = np.column_stack([2 * held, -np.square(held).sum(axis=1)])
    farthest, distances = held.copy(), np.full(len(held), 1e-12)
    for action in range(search.model.num_actions):
        reached = search.step(held, action)
        nearness, _ = best_on_host(np.column_stack([reached, np.ones(len(held))]), lifted)
        distance = np.square(reached).sum(axis=1) - nearness
        farther = distance > distances
        farthest[farther], distances[farther] = reached[farther], distance[farther]
    return farthest[distances > 1e-12]
