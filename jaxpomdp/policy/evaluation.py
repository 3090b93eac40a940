"""The values of a policy graph's nodes, by Gauss-Seidel passes in the order of the nodes."""

from collections.abc import Iterator

import numpy as np

from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact
from jaxpomdp.model.exact import by_action
from jaxpomdp.policy.certificate import backup_through


class Evaluation:
    """One pass is exact along links to earlier nodes, so only the targets of the other links are
    unknowns. A graph that records value iteration has few of those, and settles in few passes.
    """

    def __init__(self, exact: Exact, guess: np.ndarray, actions: np.ndarray, links: np.ndarray):
        self._exact = exact
        self.vectors = guess.copy()  # [K, S]
        looks_ahead = links >= np.arange(len(links))[:, None]
        self._unknown = np.unique(links[looks_ahead])
        latest_needed = np.where(looks_ahead, -1, links)
        self._layers = [
            [(action, layer[rows], links[layer[rows]]) for action, rows in by_action(actions[layer])]
            for layer in _layers(latest_needed.max(axis=1))
        ]
        self.calls_per_pass = sum(map(len, self._layers))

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


def _layers(latest_needed: np.ndarray) -> list[np.ndarray]:
    """Runs of consecutive nodes in which none needs an earlier node of the same run."""
    firsts = [0]
    for node, needed in enumerate(latest_needed.tolist()):
        if needed >= firsts[-1]:
            firsts.append(node)
    return np.split(np.arange(len(latest_needed)), firsts[1:])
