"""The values of a policy graph's nodes, by Gauss-Seidel passes in the order of the nodes."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact
from jaxpomdp.model.exact import by_action
from jaxpomdp.policy.certificate import backup_through


def pass_work(exact: Exact, nodes: int, unknowns: int) -> float:
    """The nominal seconds of arithmetic in one pass."""
    actions, observations, states = exact.likelihood.shape
    moves = min(exact.transition.nnz / actions, states**2 / 8)
    return 1e-9 * (nodes * ((observations + 4) * states + moves) + 16 * unknowns * states)


class Evaluation:
    """One pass is exact along links to earlier nodes, so only the targets of the other links are
    unknowns. A graph that records value iteration has few of those, and settles in few passes.
    """

    def __init__(self, exact: Exact, guess: np.ndarray, actions: np.ndarray, links: np.ndarray):
        self._exact = exact
        self.vectors = guess.copy()  # [K, S]
        looks_ahead = links >= np.arange(len(links))[:, None]
        self._unknown = np.unique(links[looks_ahead])
        self._layers = [
            [
                (action, layer[rows], links[layer[rows]])
                for action, rows in by_action(actions[layer])
            ]
            for layer in _layers(np.where(looks_ahead, -1, links))
        ]
        calls = 4 + sum(map(len, self._layers))
        self.work_per_pass = 2e-5 * calls + pass_work(exact, len(actions), len(self._unknown))

    def passes(self, tolerance: float) -> Iterator[float]:
        """Improve `vectors`, yielding after each pass, until no residual exceeds `tolerance`."""
        for iterate in iterates(self._pass, self.vectors[self._unknown], tolerance):
            yield max(iterate.most, -iterate.least)

    def _pass(self, unknowns: np.ndarray) -> np.ndarray:
        self.vectors[self._unknown] = unknowns
        for layer in self._layers:
            for action, nodes, links in layer:
                self.vectors[nodes] = backup_through(self._exact, self.vectors, action, links)
        return self.vectors[self._unknown]


def _layers(needs: np.ndarray) -> list[np.ndarray]:
    """The nodes, grouped by their longest chain of [K, Z] links to earlier ones (-1 for none)."""
    firsts = [0]  # of runs of nodes that do not need each other
    for node, latest in enumerate(needs.max(axis=1).tolist()):
        if latest >= firsts[-1]:
            firsts.append(node)
    depths = np.zeros(len(needs) + 1, np.intp)  # the last entry serves links of -1
    for first, end in itertools.pairwise([*firsts, len(needs)]):
        depths[first:end] = depths[needs[first:end]].max(axis=1) + 1
    order = np.argsort(depths[:-1], kind="stable")
    return np.split(order, np.flatnonzero(np.diff(depths[order])) + 1)
