"""The vectors that a search backs up against, and the demand for each."""

import numpy as np

from jaxpomdp.arrays import batches, best_by_label, row_products, summed_by
from jaxpomdp.backups import TRACE_OF_DOUBT
from jaxpomdp.model.blocks import Blocks, Opening, Points
from jaxpomdp.policy.nodes import FORGOTTEN, Nodes, renumbered
from jaxpomdp.solvers.backer import Backer
from jaxpomdp.solvers.columns import Columns
from jaxpomdp.solvers.history import History
from jaxpomdp.solvers.sizes import Sizes

_CALL_SECONDS = 6e-4  # nominal cost of a tile beyond its arithmetic


class Pool:
    """Slot k holds a node of the history, and mirrors slot k of the backer's shelf.

    The demand for a vector is the weighted sum of the beliefs at which it was chosen. Its total
    says how much the vector matters, and its direction is the best place to back it up next.
    """

    def __init__(self, blocks: Blocks, opening: Opening, sizes: Sizes, first: Nodes) -> None:
        """`first` has a node for every block."""
        self.blocks, self.opening, self.sizes, self.backer = (
            blocks,
            opening,
            sizes,
            Backer(blocks, sizes),
        )
        layout = blocks.layout
        witnesses = (layout.states >= 0)[first.blocks]
        self.history = History(first, witnesses, 3 * sizes.nodes + sizes.slots)
        self.backups = 0
        self._host_work = 0.0
        self._slots = Columns(
            sizes.slots,
            vectors=first.vectors,
            homes=first.blocks,
            actions=first.actions,
            nodes=np.arange(len(first.actions)),
            demand=np.zeros_like(first.vectors),
            used_at=np.zeros(len(first.actions), np.intp),  # in backups
        )
        self._claim: float | None = None
        self._unspread: list[tuple[Points, np.ndarray, np.ndarray]] = []  # with actions and links
        self._reload()

    @property
    def count(self) -> int:
        return self._slots.size

    @property
    def vectors(self) -> np.ndarray:
        return self._slots.vectors

    @property
    def homes(self) -> np.ndarray:
        return self._slots.homes

    @property
    def actions(self) -> np.ndarray:
        return self._slots.actions

    @property
    def nodes(self) -> np.ndarray:
        return self._slots.nodes

    @property
    def terms(self) -> float:
        return self.backer.shelf.terms

    @property
    def work(self) -> float:
        """Nominal seconds."""
        return self._host_work + self.backer.shelf.work

    @property
    def demand(self) -> Points:
        """[K]. Backups pass on their demand here, together, which saves many small calls."""
        blocks, demand = self.blocks, self._slots.demand
        if self._unspread:
            parts, actions, links = zip(*self._unspread, strict=True)
            points, actions, links = (
                Points.joined(parts),
                np.concatenate(actions),
                np.concatenate(links),
            )
            self._unspread.clear()
            floats = int(blocks.mean_branches * blocks.layout.width)
            for batch in batches(len(points), floats, 1 << 18):
                which = np.arange(batch.stop - batch.start)
                forecast = blocks.forecast(points[batch], which, actions[batch])
                slots = links[batch][forecast.owners, blocks.branches.signals[forecast.branches]]
                forecast, slots = forecast.only(slots >= 0), slots[slots >= 0]  # lost to underflow
                slots, groups = np.unique(slots, return_inverse=True)
                demand[slots] += summed_by(groups, blocks.joint(forecast).weights, len(slots))
        return Points(self.homes, demand)

    @property
    def claim(self) -> float:
        """The value at the start that the vectors suggest. It is not certified."""
        if self._claim is None:
            self._claim = self.opening.value(self.best(self.opening.points)[0])
        return self._claim

    @property
    def has_room(self) -> bool:
        return self.count + self.sizes.widest <= self.sizes.slots

    def best(self, points: Points, since: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The largest value at each point, and its place, among the slots from `since` on."""
        return best_by_label(
            points.weights, points.blocks, self.vectors[since:], self.homes[since:]
        )

    def values(self, points: Points) -> np.ndarray:
        """Roughly, the best value at each point. The vectors that have it count as used."""
        self.show(self.count)
        values, slots = self.backer.values(points)
        self._slots.used_at[slots] = self.backups
        return values

    def show(self, count: int) -> None:
        """Let backups see the first `count` slots."""
        unseen = slice(len(self.backer.shelf.rows), count)
        if unseen.start < count:
            self.backer.append(self.vectors[unseen], self.homes[unseen])

    def _reload(self) -> None:
        self._claim = None
        self.backer.clear(self.claim)
        self._host_work += 6e-9 * self.vectors.size

    def back_up(self, points: Points, weights: np.ndarray, visible: int) -> None:
        """Back up one tile against the first `visible` slots, and add the vectors that gain."""
        self.show(visible)
        blocks, (actions, links, gains, holders) = self.blocks, self.backer.select(points)
        if weights.any():
            self._unspread.append((points.scaled(blocks.exact.discount * weights), actions, links))
        self.backups += len(points)
        each = blocks.num_actions * blocks.move_work + 4 * blocks.backup_work
        self._host_work += _CALL_SECONDS + len(points) * each
        self._slots.used_at[links[links >= 0]] = self.backups
        hopeful = (gains > 0).nonzero()[0]
        if not hopeful.size:
            return
        points, actions, links = points[hopeful], actions[hopeful], links[hopeful]
        self.backer.complete(points.blocks, actions, links)
        vectors = blocks.back_up(self.vectors, points.blocks, actions, links)
        scores = points.weights @ vectors.T  # [N, N]
        scores[points.blocks[:, None] != points.blocks] = -np.inf
        before = row_products(points.weights, self.vectors[holders[hopeful]])
        noise = np.finfo(self.sizes.dtype).eps * blocks.exact.reward_scale + 1e-14 * np.abs(before)
        new = np.unique(scores.argmax(axis=1)[scores.diagonal() > before + noise])
        if new.size:
            points, links = points[new], renumbered(links[new], self.nodes)
            nodes = Nodes(vectors[new], points.blocks, actions[new], links)
            demand = points.scaled(weights[hopeful[new]] / 2).weights
            self._add_slots(nodes, self.history.append(nodes, points.weights), demand)

    def prune(self, points: Points, limit: int, patience: float = 0.0) -> None:
        """Give each weighted point to its best vector, as that vector's whole demand, and keep at
        most `limit` of the vectors in demand. Any room left goes to those used in the last
        `patience` backups. The best at the start always stay, and one in each block.
        """
        opening, demand = self.opening, self._slots.demand
        first = opening.points.scaled(1e-3 * max(points.weights.sum(), 1e-9) * opening.weights)
        (_, winners), (_, openers) = self.best(points), self.best(first)
        demand[:] = summed_by(winners, points.weights, self.count)
        np.add.at(demand, openers, first.weights)
        totals = demand.sum(axis=1)
        is_wanted = totals > 1e-12 * totals.sum()
        is_recent = self._slots.used_at > self.backups - patience
        ranked = np.lexsort((-self._slots.used_at, -totals * is_wanted))
        _, leaders = np.unique(self.homes[ranked], return_index=True)
        kept = ranked[(is_wanted | is_recent)[ranked]][:limit]
        self._slots.keep(np.unique(np.concatenate([kept, ranked[leaders], openers])))
        self._reload()
        if self.history.size > 2 * self.sizes.nodes:
            self.nodes[:] = self.history.trim(self.nodes, self.sizes.nodes)

    def adopt(self, graph: Nodes, witnesses: np.ndarray, roots: np.ndarray) -> None:
        """Move each slot to its node in an evaluated graph, where that serves its demand better."""
        demand = self.demand.weights
        better = row_products(demand, graph.vectors[roots]) > row_products(demand, self.vectors)
        places = self._record(graph, witnesses)
        self.vectors[better], self.nodes[better] = (
            graph.vectors[roots[better]],
            places[roots[better]],
        )
        self._reload()

    def use_float64(self) -> None:
        self._host_work, terms = self.work, self.terms
        self.sizes = self.sizes._replace(dtype=np.dtype(np.float64))
        self.backer = Backer(self.blocks, self.sizes)
        self.backer.shelf.terms = terms
        self._reload()

    def resume(self, graph: Nodes, demand: np.ndarray, most: int) -> None:
        """Take in a graph with true vectors. The `most` nodes in greatest demand get slots."""
        places = self._record(graph, Points(graph.blocks, demand).normalised().weights)
        totals = demand.sum(axis=1)
        chosen = np.union1d(
            np.argsort(-totals)[: min(most, np.count_nonzero(totals))],
            graph.best(self.opening.points)[1],
        )
        self._add_slots(
            Nodes(*(column[chosen] for column in graph)), places[chosen], demand[chosen]
        )
        self._reload()

    def _record(self, graph: Nodes, witnesses: np.ndarray) -> np.ndarray:
        """Add a closed graph to the history, and return its nodes' places."""
        places = self.history.size + np.arange(len(graph.actions))
        return self.history.append(graph._replace(links=renumbered(graph.links, places)), witnesses)

    def _add_slots(self, nodes: Nodes, places: np.ndarray, demand: np.ndarray) -> None:
        self._slots.append(
            vectors=nodes.vectors,
            homes=nodes.blocks,
            actions=nodes.actions,
            nodes=places,
            demand=demand,
            used_at=self.backups,
        )
        self._claim = None

    def relink(self, graph: Nodes, places: np.ndarray, roots: np.ndarray) -> None:
        """Point each forgotten link at the slot that is best at the belief it leads to."""
        blocks = self.blocks
        broken = np.flatnonzero((graph.links == FORGOTTEN).any(axis=1))
        for batch in batches(len(broken), int(blocks.mean_branches * blocks.layout.width), 1 << 20):
            rows = broken[batch]
            points = self.history.witnesses(places[rows])
            points = Points(points.blocks, points.weights.astype(float) + TRACE_OF_DOUBT)
            forecast = blocks.forecast(
                points, np.arange(len(rows)), graph.actions[rows], every=True
            )
            cells = rows[forecast.owners], blocks.branches.signals[forecast.branches]
            is_broken = graph.links[cells] == FORGOTTEN
            _, slots = self.best(blocks.joint(forecast.only(is_broken)))
            graph.links[cells[0][is_broken], cells[1][is_broken]] = roots[slots]
