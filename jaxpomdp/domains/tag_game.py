"""Tag (Pineau, Gordon and Thrun, 2003): a robot looks for a target that moves away from it."""

from typing import Any

import numpy as np

from jaxpomdp.domains.grids import OFF_MAP, Grid
from jaxpomdp.model import Model
from jaxpomdp.model.factored.functions import State, factored

# A corridor of 10 x 2 cells, with a room of 3 x 3 on its north side.
_CELLS = [(x, y) for y in range(5) for x in (range(10) if y < 2 else range(5, 8))]
_TAGGED = len(_CELLS)
_MOVES = {"North": (0, 1), "South": (0, -1), "East": (1, 0), "West": (-1, 0)}
_FLEE_CHANCE = 0.4  # along each axis
_CATCH_PRIZE = 10
# The benchmark that published results use has four (robot, target) pairs that break the rule.
_IRREGULAR_FLIGHTS = {
    (19, 19): {9: 1 / 4, 18: 1 / 4, 19: 1 / 2},
    (25, 23): {20: 0.2, 23: 0.6, 25: 0.2},
    (27, 24): {21: 0.2, 23: 0.2, 24: 0.4, 25: 0.2},
    (27, 27): {24: 1 / 6, 26: 1 / 6, 27: 1 / 2, 28: 1 / 6},
}


def tag(*, discount: float = 0.95) -> Model:
    """The robot sees its own cell after each step, or `yes` if it has moved into the target's.

    A move costs 1. A catch pays 10 in the target's cell, costs 10 elsewhere, and is free once the
    target is tagged. Both start anywhere, and neither cell is known before the first action.
    """
    sights = np.array([*(f"o{cell}" for cell in range(_TAGGED)), "yes"])
    return factored(
        states={"robot": _TAGGED, "target": _TAGGED + 1},
        actions=[*_MOVES, "Catch"],
        observations=sights,
        transition=_transition,
        observation=lambda state, action: np.where(
            (state.robot == state.target) & (action != "Catch"), "yes", sights[state.robot]
        ),
        reward=_reward,
        start=lambda state: state.target != _TAGGED,
        discount=discount,
    )


def tag_grid(model: Model) -> Grid | None:
    """The map of a model that is laid out and paid like `tag`, whatever its names."""
    if (model.num_actions, model.num_states) != (len(_MOVES) + 1, _TAGGED * (_TAGGED + 1)):
        return None
    robot, target = np.divmod(np.arange(model.num_states), _TAGGED + 1)
    if ((np.asarray(model.reward)[-1] == _CATCH_PRIZE) != (robot == target)).any():
        return None
    top = _CELLS[-1][1]
    cells = np.array([*((top - y, x) for x, y in _CELLS), OFF_MAP])
    return Grid(cells[robot], cells[target])


def _moved(cells: np.ndarray, step: tuple[int, int]) -> np.ndarray:
    """Walls block a step, and a tagged target stays tagged."""
    index = {cell: at for at, cell in enumerate(_CELLS)}
    reached = [index.get((x + step[0], y + step[1]), at) for (x, y), at in index.items()]
    return np.array([*reached, _TAGGED])[cells]


def _transition(state: State, action: str) -> dict[str, Any]:
    if action == "Catch":
        return {"target": np.where(state.robot == state.target, _TAGGED, state.target)}
    places = np.array([*_CELLS, (0, 0)])
    away = places[state.target] - places[state.robot]  # [..., 2]
    # Level with the robot on an axis, the target takes either way along it.
    flights: list[tuple[Any, Any]] = [
        (_FLEE_CHANCE * (1 + np.sign(away @ step)) / 2, _moved(state.target, step))
        for step in _MOVES.values()
    ]
    flights.append((1 - 2 * _FLEE_CHANCE, state.target))
    for (hunter, target), chances in _IRREGULAR_FLIGHTS.items():
        is_here = (state.robot == hunter) & (state.target == target)
        flights = [(chance * ~is_here, cell) for chance, cell in flights]
        flights += [(chance * is_here, cell) for cell, chance in chances.items()]
    robot = np.where(state.target == _TAGGED, state.robot, _moved(state.robot, _MOVES[action]))
    return {"robot": robot, "target": flights}


def _reward(state: State, action: str) -> np.ndarray | int:
    if action != "Catch":
        return -1
    paid = np.where(state.robot == state.target, _CATCH_PRIZE, -_CATCH_PRIZE)
    return np.where(state.target == _TAGGED, 0, paid)
