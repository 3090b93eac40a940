"""The vectors that a search backs up against, and the demand for each."""

import numpy as np
import scipy.sparse

from jaxpomdp.arrays import batches, best_on_host
from jaxpomdp.backups import TRACE_OF_DOUBT, page_size
from jaxpomdp.model import Exact
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.solvers.device import Device
from jaxpomdp.solvers.history import History, Nodes

_CALL_SECONDS = 7e-4  # nominal cost of a tile beyond its arithmetic


def _summed_by(groups: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """[count, S]: the sum of the [N, S] rows in each group."""
    members = np.ones(len(rows)), groups, np.arange(len(rows) + 1)
    return scipy.sparse.csc_array(members, (count, len(rows))) @ rows


class Pool:
    """Slot k holds a node of the history, and mirrors slot k of the device's buffer.

    The demand for a vector is the weighted sum of the beliefs at which it was chosen. Its total
    says how much the vector matters, and its direction is the best place to back it up next.
    """

    def __init__(self, exact: Exact, device: Device, first: PolicyGraph) -> None:
        self.exact, self.device, self.sizes = exact, device, device.sizes
        vectors, actions = np.asarray(first.vectors), np.asarray(first.actions)
        witnesses = np.tile(exact.start.astype(np.float32), (len(actions), 1))
        self.history = History(Nodes(vectors, actions, np.asarray(first.links), witnesses))
        self.backups = 0
        self.terms = 0.0  # (successor, vector, state) products so far
        self.work = 0.0  # nominal seconds
        self._vectors, self._demand = np.empty((2, self.sizes.slots, len(exact.start)))
        self._actions, self._nodes = np.empty((2, self.sizes.slots), np.int32)
        self._unspread: list[tuple[np.ndarray, ...]] = []  # weighted beliefs, actions, links
        self.count = 0
        self._fill(vectors, actions, np.arange(len(actions)), np.zeros_like(vectors))
        device.load(self.vectors)

    @property
    def vectors(self) -> np.ndarray:
        return self._vectors[: self.count]

    @property
    def actions(self) -> np.ndarray:
        return self._actions[: self.count]

    @property
    def nodes(self) -> np.ndarray:
        return self._nodes[: self.count]

    @property
    def demand(self) -> np.ndarray:
        """[K, S]. Backups pass on their demand here, together, which saves many small calls."""
        demand = self._demand[: self.count]
        if self._unspread:
            beliefs, actions, links = map(np.concatenate, zip(*self._unspread, strict=True))
            self._unspread.clear()
            for batch in batches(
                len(beliefs), self.exact.likelihood[0].size, max(1 << 17, 2 * demand.size)
            ):
                joint = self.exact.joint(self.exact.discount * beliefs[batch], actions[batch])
                demand += _summed_by(
                    links[batch].ravel(), joint.reshape(-1, demand.shape[1]), self.count
                )
        return demand

    @property
    def claim(self) -> float:
        """The value at the start that the vectors suggest. It is not certified."""
        return float((self.vectors @ self.exact.start).max())

    @property
    def has_room(self) -> bool:
        return self.count + self.sizes.tile <= self.sizes.slots

    def _fill(
        self, vectors: np.ndarray, actions: np.ndarray, nodes: np.ndarray, demand: np.ndarray
    ) -> None:
        slots = slice(self.count, self.count + len(actions))
        self._vectors[slots], self._actions[slots] = vectors, actions
        self._nodes[slots], self._demand[slots] = nodes, demand
        self.count = slots.stop

    def back_up(self, beliefs: np.ndarray, weights: np.ndarray, visible: int) -> None:
        """Back up one tile against the first `visible` slots, and add the vectors that gain."""
        backed = self.device.back_up(beliefs, visible)
        scores = beliefs @ backed.vectors.T  # [N, N]
        gains = scores.diagonal() > best_on_host(beliefs, self.vectors)[0] + backed.noise
        new = np.unique(scores.argmax(axis=1)[gains])
        if weights.any():
            self._unspread.append((beliefs * weights[:, None], backed.actions, backed.links))
        if new.size:
            vectors, actions, witnesses = backed.vectors[new], backed.actions[new], beliefs[new]
            links = self.nodes[backed.links[new]]
            nodes = self.history.append(
                Nodes(vectors, actions, links, witnesses.astype(np.float32))
            )
            self.device.write(vectors, self.count)
            self._fill(vectors, actions, nodes, witnesses * weights[new, None] / 2)
        terms = self.sizes.tile * self.exact.likelihood.size * (visible + page_size())
        self.backups += len(beliefs)
        self.terms += terms
        self.work += _CALL_SECONDS + terms / self.sizes.terms_per_second

    def prune(self, points: np.ndarray, limit: int) -> None:
        """Give each of [N, S] weighted beliefs to its best vector, as that vector's whole demand,
        and keep at most `limit` of the vectors in demand. The best one at the start always stays.
        """
        points = np.vstack([points, 1e-3 * max(points.sum(), 1e-9) * self.exact.start])
        _, winners = best_on_host(points, self.vectors)
        demand = _summed_by(winners, points, self.count)
        totals = demand.sum(axis=1)
        wanted = np.count_nonzero(totals > 1e-12 * totals.sum())
        totals[winners[-1]] = np.inf
        kept = np.argsort(-totals, kind="stable")[: min(limit, wanted)]
        columns = self.vectors[kept], self.actions[kept], self.nodes[kept], demand[kept]
        self.count = 0
        self._fill(*columns)
        self.device.load(self.vectors)
        if self.history.size > 2 * self.sizes.nodes:
            self.nodes[:] = self.history.trim(self.nodes, self.sizes.nodes)

    def adopt(self, graph: Nodes, roots: np.ndarray) -> None:
        """Move each slot to its node in an evaluated graph, where that serves its demand better."""
        better = np.einsum("ks,ks->k", self.demand, graph.vectors[roots] - self.vectors) > 0
        places = self.history.append(graph._replace(links=graph.links + self.history.size))
        self.vectors[better], self.nodes[better] = (
            graph.vectors[roots[better]],
            places[roots[better]],
        )
        self.device.load(self.vectors)

    def relink(self, nodes: Nodes, roots: np.ndarray) -> Nodes:
        """Point each forgotten link at the slot that is best at the belief it leads to."""
        links = nodes.links.copy()
        broken = np.flatnonzero((links < 0).any(axis=1))
        for batch in batches(len(broken), self.exact.likelihood[0].size):
            rows = broken[batch]
            joint = self.exact.joint(nodes.beliefs[rows] + TRACE_OF_DOUBT, nodes.actions[rows])
            row, observation = np.nonzero(links[rows] < 0)
            _, slots = best_on_host(joint[row, observation], self.vectors)
            links[rows[row], observation] = roots[slots]
        return nodes._replace(links=links)
