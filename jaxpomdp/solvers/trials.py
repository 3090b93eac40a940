"""Trials that follow the gap, many at once. Those that meet share their work.

A trial aims to bring the upper bound at the start down by some share of the gap. It takes an action
whose bound is still above that aim, and then a signal by how much of the gap lies behind it. It
ends once its aim is met, or where too little gap is left to matter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpomdp.arrays import grouped, ranges
from jaxpomdp.model.blocks import Opening, Points
from jaxpomdp.solvers.anchors import Roots
from jaxpomdp.solvers.lookahead import Lookahead
from jaxpomdp.solvers.pool import Pool
from jaxpomdp.solvers.upper import Upper

_MOST_STEPS = 256
_MOST_IDLE = 3
_AMBITIONS = 0.1, 0.8  # the least and the most share of the gap that a trial aims to remove


class _Trials(NamedTuple):
    nodes: np.ndarray  # [N]
    aims: np.ndarray  # [N] for the nodes' upper bounds
    enough: np.ndarray  # [N] a gap that needs no work at this depth
    daring: np.ndarray  # [N] 0 takes the best action; 1, any that is above the aim


def run_trials(
    upper: Upper,
    pool: Pool,
    rng: np.random.Generator,
    target: float,
    must_end: Callable[[], bool],
) -> list[np.ndarray]:
    """Tighten the upper bound, towards a gap of `target`. Returns the nodes met at each depth,
    the deepest first."""
    floors, layers, idle = pool.values(pool.opening.points), [], 0
    trials = begin_at(upper.roots, floors, pool.sizes.trials, rng, target, pool.claim)
    firsts = [np.empty(0, np.intp)]  # the nodes that are met first at each depth
    while len(trials.nodes):
        layers.append(np.unique(trials.nodes))
        firsts.append(np.setdiff1d(layers[-1], np.concatenate(firsts), assume_unique=True))
        upper.points.floors[firsts[-1]] = pool.values(upper.beliefs(firsts[-1]))
        idle = 0 if len(firsts[-1]) else idle + 1  # trials that go round in circles end
        if idle == _MOST_IDLE or len(layers) == _MOST_STEPS or (len(layers) > 1 and must_end()):
            break
        trials = step(upper, pool.values, rng, trials, must_end)
    for layer in reversed(layers):
        upper.back_up(layer)
    return [layer for layer in reversed(firsts) if len(layer)]


def begin(
    opening: Opening,
    uppers: np.ndarray,  # the upper bound at the opening's points
    floors: np.ndarray,  # the lower bound there
    count: int,
    rng: np.random.Generator,
    target: float,
    claim: float,  # and at the start
) -> _Trials:
    """New trials, whose nodes are the opening's points."""
    values = opening.option_values(uppers)
    gap = max(values.max() - claim, 0)
    slack, daring = gap * rng.permutation(np.geomspace(*_AMBITIONS, count)), rng.random(count)
    options = nearly_best(values, daring * slack, rng.random((count, len(values))))
    gaps = np.maximum(uppers - floors, 0) * opening.weights + 1e-300
    roots = np.empty(count, np.intp)
    for option, trials in grouped(options):
        (inside,) = (opening.options == option).nonzero()
        roots[trials] = rng.choice(inside, len(trials), p=gaps[inside] / gaps[inside].sum())
    aims = uppers[roots] - slack + values.max() - values[options]
    return _Trials(roots, aims, np.maximum(0.7 * (gap - slack), 0.9 * target), daring)


def begin_at(
    start: Roots,
    floors: np.ndarray,
    count: int,
    rng: np.random.Generator,
    target: float,
    claim: float,
) -> _Trials:
    """`begin`, among the anchors that hold the start."""
    trials = begin(start.opening, start.values, floors, count, rng, target, claim)
    return trials._replace(nodes=start.nodes[trials.nodes])


def step(
    upper: Lookahead,
    floor: Callable[[Points], np.ndarray],  # the lower bound at successors
    rng: np.random.Generator,
    trials: _Trials,
    must_end: Callable[[], bool],
) -> _Trials:
    """The trials that go on, one step deeper."""
    (nodes, aims, enough, daring), discount = trials, max(upper.blocks.exact.discount, 1e-9)
    distinct, which = np.unique(nodes, return_inverse=True)
    hopeful, actions = (upper.q_values(distinct)[which] > aims[:, None]).nonzero()
    upper.interpolate(nodes[hopeful], actions, must_end)
    q_values = upper.q_values(distinct)[which]
    spread = daring * (q_values.max(axis=1) - aims)
    actions = nearly_best(q_values, spread, rng.random(q_values.shape))
    slack, enough = (q_values[np.arange(len(nodes)), actions] - aims) / discount, enough / discount
    upper.charge(5e-4)
    (going,) = (slack > 0).nonzero()
    arcs, joint, firsts, ends = upper.successors(nodes[going], actions[going])
    bounds, chances = upper.arc_values(arcs), joint.weights.sum(axis=1)
    gaps = bounds - floor(joint)
    owners, options = ranges(firsts, ends)
    excess = gaps[options] - enough[going[owners]] * chances[options]
    whole_gaps = np.bincount(going[owners], np.maximum(gaps[options], 0), len(nodes))
    going, options = _draw_each(going[owners], options, excess, rng)
    # Each signal is to give up the same share of its own gap.
    slack = slack[going] * gaps[options] / chances[options] / whole_gaps[going]

    # Go on from the point that the successor is interpolated from, if that loses little.
    points, arcs = upper.after.points, arcs[options]
    nodes = upper.arcs.sources[arcs]
    behind = upper.arcs.shares[arcs] * (points.values[nodes] - points.floors[nodes])
    loss = (gaps[options] - behind) / chances[options]
    is_new = (loss > slack * rng.random(len(nodes))) | (upper.arcs.shares[arcs] == 0)
    aims = np.where(is_new, bounds[options] / chances[options], points.values[nodes]) - slack
    if not upper.after.is_full:
        opened, firsts, which = np.unique(options[is_new], return_index=True, return_inverse=True)
        nodes[is_new] = upper.open(arcs[is_new][firsts], joint[opened])[which]
    return _Trials(nodes, aims, enough[going], daring[going])


def nearly_best(values: Any, spread: Any, uniforms: Any) -> Any:
    """A column for each row of [N, C] values, that is within its [N] spread of the best."""
    return (values + spread.clip(0)[:, None] * uniforms).argmax(axis=1)


def _draw_each(
    owners: np.ndarray, items: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each owner that has an item of positive weight, and one of those drawn by weight."""
    owners, items, weights = (column[weights > 0] for column in (owners, items, weights))
    order = np.argsort(-np.log(weights) - rng.gumbel(size=len(weights)))
    owners, firsts = np.unique(owners[order], return_index=True)
    return owners, items[order[firsts]]
