"""Where the action changes along a line of beliefs.

Along a line each vector's value is linear, so each action's value is piecewise linear, and every
change is the crossing of two known lines.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxpomdp.arrays import grouped
from jaxpomdp.explain.inputs import checked_belief, require_one_observed_state
from jaxpomdp.explain.outlook import Outlook, one_fewer
from jaxpomdp.model import Model
from jaxpomdp.policy.vectors import AlphaVectors

_SLIVER = 1e-9  # of the line


class Threshold(NamedTuple):
    """A belief at which the action changes from `before` to `after`."""

    share: float  # of the way from the first belief to the second
    before: str | int
    after: str | int
    belief: np.ndarray  # [S]


class Profile(NamedTuple):
    """Each action's maximised value along a line. It is linear between the N knots."""

    knots: np.ndarray  # [N] from 0 to 1
    values: dict[int, np.ndarray]  # [N] by action
    first: int  # the action before any threshold
    thresholds: list[Threshold]


class _Curve(NamedTuple):
    """A piecewise-linear function on 0 to 1."""

    knots: np.ndarray
    values: np.ndarray


def thresholds(
    model: Model,
    policy: Any,
    first: Any,
    second: Any,
    *,
    steps_left: int | None = None,
    observed: str | int | None = None,
    lookahead: bool = True,
) -> list[Threshold]:
    """The beliefs at which the action changes on the way from `first` to `second`, in order.

    The action is the one with the best `q_values`, and of equals the earliest; with
    `lookahead=False` it is that of the policy's best vector. Other arguments are as there.
    """
    ahead = Outlook(model, policy)
    left = ahead.checked_steps(steps_left)
    ends = checked_corners(model, [first, second], observed)
    return profile(ahead, ends, left, lookahead).thresholds


def checked_corners(model: Model, given: Any, observed: str | int | None) -> np.ndarray:
    """[N, S] beliefs, all in one observed state."""
    corners = np.stack([checked_belief(model, corner, observed) for corner in given])
    require_one_observed_state(model, corners.sum(axis=0), "the line must stay within one")
    return corners


def profile(ahead: Outlook, ends: np.ndarray, left: int | None, lookahead: bool) -> Profile:
    """Between [2, S] beliefs."""
    model = ahead.model
    terms = {
        action: [*map(_envelope, parts)] for action, parts in planes(ahead, ends, left, lookahead)
    }
    knots = np.unique(np.concatenate([term.knots for parts in terms.values() for term in parts]))

    def values_at(shares: np.ndarray) -> np.ndarray:
        """[actions, N]"""
        return np.array(
            [sum(np.interp(shares, *term) for term in parts) for parts in terms.values()]
        )

    values, cuts = values_at(knots), [knots]
    for piece in np.flatnonzero(np.diff(values.argmax(axis=0))):
        inner = _envelope(values[:, piece : piece + 2]).knots[1:-1]
        cuts.append(knots[piece] + inner * (knots[piece + 1] - knots[piece]))
    knots = np.unique(np.concatenate(cuts))
    values = values_at(knots)
    middles = (values[:, :-1] + values[:, 1:]) / 2
    # Where lines meet in one point, rounding leaves a piece on which nothing happens.
    is_flat = np.abs(np.diff(values)).max(axis=0) <= ahead.tolerance(middles.max(axis=0))
    is_real = ~is_flat | (np.diff(knots) > _SLIVER)
    names = [model.actions[action] for action in terms]
    shares, winners = knots[:-1][is_real].tolist(), ahead.earliest_best(middles[:, is_real])
    changes = [
        Threshold(share, names[before], names[after], (1 - share) * ends[0] + share * ends[1])
        for share, before, after in zip(shares[1:], winners, winners[1:], strict=False)
        if before != after
    ]
    return Profile(knots, dict(zip(terms, values, strict=True)), [*terms][winners[0]], changes)


def planes(
    ahead: Outlook, corners: np.ndarray, left: int | None, lookahead: bool
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each action, with terms that each hold C planes by their [C, N] values at [N, S] beliefs.

    Its value at a mixture of those is the sum of every term's highest plane. With lookahead the
    terms are its reward and one for each signal; without, the one term is its own vectors.
    """
    if not lookahead:
        actions, lines = _lines(ahead.vectors(left), corners)
        yield from ((action, [lines[rows]]) for action, rows in grouped(actions))
        return
    exact, later = ahead.exact(left), ahead.vectors(one_fewer(left))
    for action in ahead.allowed(corners[0]):
        joints = ahead.joint(corners, action, left)[1]
        futures = (exact.discount * _lines(later, joint)[1] for joint in joints)
        yield action, [(corners @ exact.reward[action])[None], *futures]


def _lines(policy: AlphaVectors, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The [C] actions of the vectors that can be best between [N, S] weights, and [C, N] values."""
    stored, layout = getattr(policy, "stored", None), getattr(policy, "layout", None)
    if stored is None or layout is None:
        return np.asarray(policy.actions), np.asarray(policy.vectors) @ ends.T
    parts = layout.cut(ends)  # [N, X, W]
    masses = parts.sum(axis=2)
    totals = masses.sum(axis=1) + ends[:, layout.homes[0] < 0].sum(axis=1)
    nodes, lines = [len(stored.narrow) + np.arange(len(stored.wide))], [stored.wide @ ends.T]
    for block, group in grouped(stored.blocks, among=np.flatnonzero(masses.any(axis=0))):
        outside = stored.elsewhere * (totals - masses[:, block])
        nodes.append(group)
        lines.append(stored.narrow[group] @ parts[:, block].T + outside)
    return np.asarray(policy.actions)[np.concatenate(nodes)], np.concatenate(lines)


def _envelope(lines: np.ndarray) -> _Curve:
    """The maximum of lines that are given by their [C, 2] values at 0 and 1."""
    lines = lines[np.lexsort((-lines[:, 1], -lines[:, 0]))]
    lines = lines[np.append(True, lines[1:, 1] > np.maximum.accumulate(lines[:-1, 1]))]
    while True:  # each line now starts lower than the last, and ends higher
        behind, ahead = -np.diff(lines[:, 0]), np.diff(lines[:, 1])
        crossings = behind / (behind + ahead)
        is_hidden = crossings[1:] <= crossings[:-1]
        if not is_hidden.any():
            break
        lines = lines[np.concatenate([[True], ~is_hidden, [True]])]
    knots = np.append(0.0, crossings)
    values = (1 - knots) * lines[:, 0] + knots * lines[:, 1]
    return _Curve(np.append(knots, 1.0), np.append(values, lines[-1, 1]))
