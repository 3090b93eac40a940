"""Finite horizons, with tables for each step."""

import numpy as np

from jaxpomdp.reference.beliefs import Dense, successors


def staged_value(
    steps: list[Dense], belief: np.ndarray, final: np.ndarray, allowed: np.ndarray | None = None
) -> float:
    """The best return over these steps, followed by the [S] `final` values. The [A, S] mask
    `allowed` must agree across the belief."""
    if not steps:
        return final @ belief
    model, (posteriors, chances) = steps[0], successors(steps[0], belief)
    q = model.reward @ belief
    if allowed is not None:
        q[~allowed[:, belief.argmax()]] = -np.inf
    for a, o in np.argwhere((chances > 0) & np.isfinite(q)[:, None]):
        future = staged_value(steps[1:], posteriors[a, o], final, allowed)
        q[a] += model.discount * chances[a, o] * future
    return q.max()


def layered_values(
    steps: list[Dense], actions: np.ndarray, links: np.ndarray, final: np.ndarray
) -> np.ndarray:
    """[K, S] values of following the links from each node, through all these steps."""
    values = np.tile(final, (len(actions), 1))
    for model in reversed(steps):
        future = np.einsum("ksz,kzs->ks", model.observation[actions], values[links])
        moved = np.einsum("kst,kt->ks", model.transition[actions], future)
        values = model.reward[actions] + model.discount * moved
    return values
