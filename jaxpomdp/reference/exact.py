"""Exact value iteration by enumeration, with one linear program for each vector."""

import itertools

import numpy as np

from jaxpomdp.reference.beliefs import Dense


def lead(vector: np.ndarray, rivals: np.ndarray) -> float:
    """The most by which an [S] vector exceeds the best of [K, S] rivals at any belief."""
    from scipy.optimize import linprog

    states = len(vector)
    result = linprog(
        np.append(-vector, 1),  # over the belief, then the rivals' value there
        A_ub=np.column_stack([rivals, -np.ones(len(rivals))]),
        b_ub=np.zeros(len(rivals)),
        A_eq=[[1] * states + [0]],
        b_eq=[1],
        bounds=[(0, 1)] * states + [(None, None)],
    )
    return -result.fun


def envelope(vectors: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    """The rows of [K, S] that are the best somewhere."""
    kept = list(range(len(vectors)))
    for row in reversed(range(len(vectors))):
        others = [other for other in kept if other != row]
        if others and lead(vectors[row], vectors[others]) <= tolerance:
            kept = others
    return vectors[kept]


def exact_backup(model: Dense, vectors: np.ndarray) -> np.ndarray:
    """Every plan that takes an action and then one of [K, S] vectors for each observation."""
    plans = []
    for reward, moves, seen in zip(model.reward, model.transition, model.observation, strict=True):
        for following in itertools.product(vectors, repeat=seen.shape[1]):
            plans.append(reward + model.discount * moves @ (seen.T * following).sum(axis=0))
    return np.array(plans)
