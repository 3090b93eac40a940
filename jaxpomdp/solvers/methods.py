"""The search methods. A round is a generator that pauses after each tile, so it can be left off."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import best_on_host
from jaxpomdp.solvers import expanders
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.search import Expand, Search

_PBVI_SWEEPS = 20
_DEMAND_KEPT = 0.9  # from one round to the next
_CENTRES_PER_BELIEF = 3  # backups at centres of demand, for each new belief
_MOST_CENTRE_SWEEPS = 8


def _tiles(pool: Pool, count: int) -> Iterator[slice]:
    return (slice(first, first + pool.sizes.tile) for first in range(0, count, pool.sizes.tile))


def _focused_round(search: Search, pool: Pool, found: np.ndarray) -> Iterator[None]:
    """Back up the new beliefs, last first, then each vector at the centre of its demand.

    The first carries rewards back along whole episodes. The second is Lloyd's clustering step:
    a vector made at the mean of the beliefs that use it is the best one for all of them.
    """
    # A sweep costs the square of the vectors, so this keeps the number of sweeps growing too.
    limit = min(search.most_beliefs, int(96 + 30 * np.sqrt(pool.terms / 1e9)))

    def sweep(beliefs: np.ndarray, weights: np.ndarray) -> Iterator[None]:
        for tile in _tiles(pool, len(beliefs)):
            if pool.count > 2 * limit or not pool.has_room:
                pool.prune(pool.demand, limit)
            pool.back_up(beliefs[tile], weights[tile], pool.count)
            yield
        pool.prune(pool.demand, limit)

    pool.demand[:] *= _DEMAND_KEPT / max(pool.demand.sum(), _DEMAND_KEPT)
    yield from sweep(found[::-1], np.full(len(found), (1 - _DEMAND_KEPT) / max(len(found), 1)))
    budget = _CENTRES_PER_BELIEF * len(found)
    for _ in range(_MOST_CENTRE_SWEEPS):
        totals = pool.demand.sum(axis=1)[::-1]
        search.beliefs = pool.demand[::-1] / totals[:, None]
        pool.demand[:] /= 2
        nodes = pool.history.size
        yield from sweep(search.beliefs, totals / 2)
        budget -= max(len(totals), pool.sizes.tile)
        if budget <= 0 or pool.history.size == nodes:
            break


def _hold(search: Search, found: np.ndarray) -> np.ndarray:
    """Add the beliefs that are new to the search's set, while there is room."""
    search.beliefs = expanders.distinct(np.vstack([search.beliefs, found]))[: search.most_beliefs]
    return search.beliefs


def _pbvi_round(search: Search, pool: Pool, found: np.ndarray) -> Iterator[None]:
    """Pineau, Gordon and Thrun, 2003: grow the set, then back up all of it, several times."""
    beliefs = _hold(search, found)
    for _ in range(_PBVI_SWEEPS):
        previous = pool.count
        for tile in _tiles(pool, len(beliefs)):
            pool.back_up(beliefs[tile], np.zeros(len(beliefs[tile])), previous)
            yield
        pool.prune(beliefs, search.most_beliefs)


def _perseus_round(search: Search, pool: Pool, found: np.ndarray) -> Iterator[None]:
    """Spaan and Vlassis, 2005: back up random beliefs until each has been backed up or improved."""
    beliefs, previous = _hold(search, found), pool.count
    waiting = search.rng.permutation(beliefs)
    before, _ = best_on_host(waiting, pool.vectors)
    while len(waiting):
        tile, seen = pool.sizes.tile, pool.count
        pool.back_up(waiting[:tile], np.zeros(len(waiting[:tile])), previous)
        yield
        waiting, before = waiting[tile:], before[tile:]
        if pool.count > seen:
            unimproved = best_on_host(waiting, pool.vectors[seen:])[0] <= before
            waiting, before = waiting[unimproved], before[unimproved]
    pool.prune(beliefs, search.most_beliefs)


class Method(NamedTuple):
    expand: Expand
    round: Callable[[Search, Pool, np.ndarray], Iterator[None]]
    feeds_back: bool  # whether the values of closed graphs return to the search


METHODS = {
    "auto": Method(expanders.mixed, _focused_round, feeds_back=True),
    "pbvi": Method(expanders.farthest_successors, _pbvi_round, feeds_back=False),
    "perseus": Method(expanders.random_episodes, _perseus_round, feeds_back=False),
}
