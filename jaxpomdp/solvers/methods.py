"""The search methods. A round is a generator that pauses after each tile, so it can be left off."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model import Names
from jaxpomdp.model.blocks import Points
from jaxpomdp.solvers import collecting
from jaxpomdp.solvers.walker import Walker

_PBVI_SWEEPS = 20
_DEMAND_KEPT = 0.9  # from one round to the next
# Backups at centres of demand for each new belief, with one block and with several. Centres do
# most where beliefs are blurred; where part of the state is known, exploring does more.
_CENTRES_PER_BELIEF = 3, 1
_PATIENCE = 0, 0.2  # likewise: the share of all backups for which an unwanted vector is kept
_MOST_CENTRE_SWEEPS = 8


def _prune(walker: Walker, only_if_crowded: bool) -> None:
    pool, blocks = walker.pool, walker.blocks.layout.count
    # A sweep costs the square of the vectors, so this keeps the number of sweeps growing too.
    limit = int((96 + 30 * np.sqrt(pool.terms / 1e9)) * blocks**0.6)
    limit = min(walker.most_beliefs, max(limit, walker.fewest_vectors))
    if not only_if_crowded or pool.count > 2 * limit + blocks or not pool.has_room:
        pool.prune(pool.demand, limit, _PATIENCE[blocks > 1] * pool.backups)


def sweep(walker: Walker, points: Points, weights: np.ndarray | float, size: int) -> Iterator[None]:
    """Back up the points in their order, each tile seeing the results of those before it."""
    weights = np.broadcast_to(weights, len(points))
    for tile in batches(len(points), 1, size):
        _prune(walker, only_if_crowded=True)
        walker.pool.back_up(points[tile], weights[tile], walker.pool.count)
        yield


def _focused_round(walker: Walker, found: Points) -> Iterator[None]:
    """Back up the new beliefs, last first, then each vector at the centre of its demand.

    The first carries rewards back along whole episodes. The second is Lloyd's clustering step:
    a vector made at the mean of the beliefs that use it is the best one for all of them.
    """
    pool = walker.pool
    demand = pool.demand.weights
    demand *= _DEMAND_KEPT / max(demand.sum(), _DEMAND_KEPT)
    yield from sweep(walker, found[::-1], (1 - _DEMAND_KEPT) / max(len(found), 1), pool.sizes.tile)
    _prune(walker, only_if_crowded=False)
    budget = _CENTRES_PER_BELIEF[walker.blocks.layout.count > 1] * len(found)
    for _ in range(_MOST_CENTRE_SWEEPS):
        demand = pool.demand.weights
        totals = demand.sum(axis=1)
        # By block, so that a tile meets few of them; within one, the least in demand come first.
        order = np.lexsort((totals, pool.homes))
        order = order[totals[order] > 1e-200]
        walker.held = pool.demand[order].normalised()
        demand /= 2
        nodes = pool.history.size
        yield from sweep(walker, walker.held, totals[order] / 2, pool.sizes.widest)
        _prune(walker, only_if_crowded=False)
        budget -= max(len(order), pool.sizes.tile)
        if budget <= 0 or pool.history.size == nodes:
            break


def _hold(walker: Walker, found: Points) -> Points:
    """Add the beliefs that are new to the search's set, while there is room."""
    walker.held = Points.joined([walker.held, found]).distinct()[: walker.most_beliefs]
    return walker.held


def _pbvi_round(walker: Walker, found: Points) -> Iterator[None]:
    """Pineau, Gordon and Thrun, 2003: grow the set, then back up all of it, several times."""
    pool, points = walker.pool, _hold(walker, found)
    for _ in range(_PBVI_SWEEPS):
        previous = pool.count
        for tile in batches(len(points), 1, pool.sizes.tile):
            pool.back_up(points[tile], np.zeros(len(points[tile])), previous)
            yield
        pool.prune(points, walker.most_beliefs)


def _perseus_round(walker: Walker, found: Points) -> Iterator[None]:
    """Spaan and Vlassis, 2005: back up random beliefs until each has been backed up or improved."""
    pool, points = walker.pool, _hold(walker, found)
    waiting, previous = points[walker.rng.permutation(len(points))], pool.count
    before, _ = pool.best(waiting)
    while len(waiting):
        tile, seen = pool.sizes.tile, pool.count
        pool.back_up(waiting[:tile], np.zeros(len(waiting[:tile])), previous)
        yield
        waiting, before = waiting[tile:], before[tile:]
        if pool.count > seen:
            unimproved = pool.best(waiting, seen)[0] <= before
            waiting, before = waiting[unimproved], before[unimproved]
    pool.prune(points, walker.most_beliefs)


class Method(NamedTuple):
    collect: Callable[[Walker], Points]
    round: Callable[[Walker, Points], Iterator[None]]
    feeds_back: bool  # whether the values of closed graphs return to the search
    runs_trials: bool  # which tighten the upper bound


METHODS = {
    "auto": Method(collecting.mixed, _focused_round, feeds_back=True, runs_trials=True),
    "pbvi": Method(collecting.farthest_successors, _pbvi_round, False, False),
    "perseus": Method(collecting.random_episodes, _perseus_round, False, False),
}
_NAMES = [*METHODS, "exact", "policy-iteration"]  # the last two are no searches


def checked_method(given: object) -> str:
    return _NAMES[Names.of("method", len(_NAMES), _NAMES).index(given)]
