"""A stochastic finite-state controller's value and occupancy, from its written-out chain."""

from typing import NamedTuple

import numpy as np

from jaxpomdp.reference.beliefs import Dense


class Machine(NamedTuple):
    """A controller in which every choice is a distribution."""

    actions: np.ndarray  # [K, S, A] chances, which depend on the state only by what is allowed
    successors: np.ndarray  # [K, A, Z, K]
    start: np.ndarray  # [K, S] the chance of each first node, given the state


def chain(model: Dense, machine: Machine) -> np.ndarray:
    """[K x S, K x S] the chances of one step."""
    tables = machine.actions, model.transition, model.observation, machine.successors
    moves = np.einsum("ksa,ast,atz,kazn->ksnt", *tables, optimize="greedy")
    return moves.reshape(machine.start.size, -1)


def occupancy(model: Dense, machine: Machine) -> np.ndarray:
    """[K, S, A] discounted decisions over an infinite horizon."""
    first = (machine.start * model.start).ravel()
    visits = np.linalg.solve(np.eye(len(first)) - model.discount * chain(model, machine).T, first)
    return visits.reshape(*machine.start.shape, 1) * machine.actions


def value(model: Dense, machine: Machine) -> float:
    """The expected discounted reward from the model's start."""
    return float((occupancy(model, machine) * model.reward.T).sum())


def finite_run(steps: list[Dense], machine: Machine, final: np.ndarray) -> tuple[float, np.ndarray]:
    """The value and [K, S, A] occupancy of one decision in each model, and then [S] `final`."""
    now, total, decisions = machine.start * steps[0].start, 0.0, np.zeros(machine.actions.shape)
    for model in steps:
        taken = now[..., None] * machine.actions
        total, decisions = total + (taken * model.reward.T).sum(), decisions + taken
        now = model.discount * (now.ravel() @ chain(model, machine)).reshape(now.shape)
    return float(total + (now * final).sum()), decisions
