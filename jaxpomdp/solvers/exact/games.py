"""The linear program behind pruning, as a game: max over beliefs b of min over columns c of b . c.

A column is a vector's lead over one rival, less the lead that is tolerated. If the game's value is
0 or less, some mixture of the rivals covers the vector in every state. Only that sign matters, so
each column is scaled to size 1, which keeps near twins as well conditioned as strangers.

No result here is trusted: callers check each belief and each mixture for themselves.
"""

import numpy as np

_LEAST_PIVOT = 1e-10  # as a share of the largest that could have been chosen
_TIE = 1e-13  # among equal ratios, favours the larger pivot
_LEAST_GAIN = 1e-15
_HIGHS_TOLERANCE = 1e-10  # the least that it accepts


def _sizes(columns: np.ndarray, axis: int) -> np.ndarray:
    return np.maximum(np.abs(columns).max(axis=axis), 1e-300)


def _beliefs(weights: np.ndarray, axis: int) -> np.ndarray:
    weights = np.maximum(weights, 1e-100)
    return weights / weights.sum(axis=axis, keepdims=True)


class Games:
    """N games that each take one simplex step at a time, with columns supplied as they are needed.

    Each minimises t subject to `columns @ weights + slack = t` and `sum(weights) = 1`. A basis has
    W columns or slacks, then t. The last row of its inverse holds the negated belief, and the last
    column the weights. Games lie along the last axis, where NumPy is fast.
    """

    def __init__(self, columns: np.ndarray, rivals: np.ndarray) -> None:
        """From the [N, W] first columns, and the [N] rivals that they stand for."""
        count, width = columns.shape
        sizes, each, places = _sizes(columns, 1), np.arange(count), np.arange(width)
        scaled = columns.T / sizes
        top = scaled.argmax(axis=0)
        self._inverse = inverse = np.zeros((width + 1, width + 1, count))
        inverse[places, places] = 1
        inverse[:, top, each] -= 1
        inverse[:, -1] = scaled[top, each]
        inverse[:-1, -1] -= scaled
        inverse[top, -1, each] = 1
        self._rivals = np.zeros((width, count), np.intp)
        self._scales = np.zeros((width, count))  # 0 for a slack
        self._rivals[top, each], self._scales[top, each] = rivals, 1 / sizes

    @property
    def values(self) -> np.ndarray:
        """[N] upper bounds, which fall as columns enter."""
        return self._inverse[-1, -1]

    def beliefs(self) -> np.ndarray:
        """[N, W]: those that do best against the columns so far."""
        return _beliefs(-self._inverse[-1, :-1], 0).T

    def mixtures(self, which: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """[M, W]: the mean of the [K, W] rivals under the weights of some games."""
        weights = _beliefs(self._inverse[:-1, -1, which] * self._scales[:, which], 0)
        return np.einsum("kn,knw->nw", weights, rivals[self._rivals[:, which]])

    def keep(self, which: np.ndarray) -> None:
        self._inverse = self._inverse.take(which, axis=-1)
        self._rivals, self._scales = self._rivals[:, which], self._scales[:, which]

    def step(self, columns: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """Enters each game's [N, W] column, or a slack if that gains more. Returns which moved."""
        inverse, each = self._inverse, np.arange(len(rivals))
        entering = np.ones(inverse.shape[1:])
        entering[:-1] = columns.T
        scales = 1 / _sizes(entering[:-1], 0)
        entering[:-1] *= scales
        gains, slack_gains = (inverse[-1] * entering).sum(axis=0), inverse[-1, :-1].max(axis=0)
        if (slack := np.flatnonzero(slack_gains > gains)).size:
            entering[:, slack] = scales[slack] = 0
            entering[inverse[-1, :-1][:, slack].argmax(axis=0), slack] = 1
        direction = np.einsum("ijn,jn->in", inverse, entering)
        is_limit = direction[:-1] > _LEAST_PIVOT * _sizes(direction[:-1], 0)
        ratios = np.full(is_limit.shape, np.inf)
        np.divide(np.maximum(inverse[:-1, -1], 0) + _TIE, direction[:-1], ratios, where=is_limit)
        leaving = ratios.argmin(axis=0)
        moves = is_limit[leaving, each] & (direction[-1] > _LEAST_GAIN)
        rows = inverse[leaving, :, each] / np.where(moves, direction[leaving, each], 1)[:, None]
        inverse -= (direction * moves)[:, None] * np.ascontiguousarray(rows.T)
        inverse[leaving, :, each] = rows
        cells = leaving[moves], each[moves]
        self._rivals[cells], self._scales[cells] = rivals[moves], scales[moves]
        return moves


def solve_by_highs(columns: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """The [W] belief and [K] weights of one game with [K, W] columns; even ones if it fails."""
    from scipy.optimize import linprog

    (count, width), sizes = columns.shape, _sizes(columns, 1)
    result = linprog(
        np.append(np.zeros(width), -1),
        A_ub=np.column_stack([-columns / sizes[:, None], np.ones(count)]),
        b_ub=np.zeros(count),
        A_eq=np.append(np.ones(width), 0)[None],
        b_eq=[1],
        bounds=[(0, None)] * width + [(None, None)],
        method="highs-ds",
        options={
            "presolve": False,
            "time_limit": seconds,
            "primal_feasibility_tolerance": _HIGHS_TOLERANCE,
            "dual_feasibility_tolerance": _HIGHS_TOLERANCE,
        },
    )
    if not result.success:
        return np.full(width, 1 / width), np.full(count, 1 / count)
    return _beliefs(result.x[:-1], 0), _beliefs(-result.ineqlin.marginals / sizes, 0)
