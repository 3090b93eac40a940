"""Deterministic parity automata."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Names
from jaxpomdp.model.structure import MAX_PRIORITY

MAX_PROPOSITIONS = 20
MAX_TRANSITIONS = 1 << 25  # states x letters


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """It accepts when the largest priority that recurs is even. Made by `automaton` or `read_hoa`.

    With Q states and P propositions, `transitions` is [Q, 2^P] and `priorities` [Q].

    Bit i of a letter says whether proposition i holds.
    """

    propositions: tuple[str, ...]  # [P]
    transitions: np.ndarray  # [Q, 2^P]
    priorities: np.ndarray  # [Q]
    start: int
    states: tuple[Hashable, ...]  # [Q] names

    def __repr__(self) -> str:
        return f"Automaton(states={len(self.states)}, propositions={self.propositions})"


def require_size(states: int, propositions: int) -> None:
    require_count("the number of propositions", propositions, 0, MAX_PROPOSITIONS)
    require_count("the automaton's states x letters", states << propositions, 0, MAX_TRANSITIONS)


def automaton(
    propositions: Sequence[str],
    step: Callable[[Any, frozenset[str]], Hashable],
    *,
    priorities: Mapping[Any, int],
    start: Hashable,
) -> Automaton:
    """A deterministic parity automaton, from a function.

    Args:
        step: a state and the set of propositions that hold -> the next state.
        priorities: of every state. A run is accepted if the largest that recurs is even.
    """
    if not (
        isinstance(propositions, Sequence) and isinstance(priorities, Mapping) and callable(step)
    ):
        raise InputError("an automaton takes a list of names, a function, and {state: priority}.")
    names = Names.of("proposition", len(propositions), propositions).labels or ()
    require_size(len(priorities), len(names))
    numbers = {state: number for number, state in enumerate(priorities)}

    def number(state: Any, source: str) -> int:
        if not isinstance(state, Hashable) or state not in numbers:
            raise InputError(f"{source} {state!r}, which is not among the states in priorities.")
        return numbers[state]

    first = number(start, "start is")
    transitions = np.empty((len(numbers), 1 << len(names)), np.int32)
    for letter, column in enumerate(transitions.T):
        holding = frozenset(name for bit, name in enumerate(names) if letter >> bit & 1)
        column[:] = [number(step(state, holding), "step returned") for state in numbers]
    ranks = [require_count("a priority", rank, 0, MAX_PRIORITY) for rank in priorities.values()]
    return Automaton(names, transitions, np.array(ranks, np.int64), first, tuple(numbers))


def losing_priority(others: np.ndarray) -> int:
    """For a sink that rejects. One already in use adds no level, which could hide a verdict."""
    odd = others[others % 2 == 1]
    return int(odd.min()) if odd.size else 1


def from_edges(
    propositions: Sequence[str], targets: np.ndarray, priorities: np.ndarray, start: int
) -> Automaton:
    """From [Q, 2^P] targets and priorities of edges. A target of -1 rejects.

    Unless each state's edges agree, a state is split by the priority with which it is entered.
    """
    is_missing, count = targets < 0, len(targets)
    names: list[Hashable] = list(range(count))
    sink = losing_priority(priorities[~is_missing])
    highest = priorities.max(axis=1, where=~is_missing, initial=0)
    highest[is_missing.all(axis=1)] = sink
    if is_missing.any():
        targets = np.pad(
            np.where(is_missing, count, targets), ((0, 1), (0, 0)), constant_values=count
        )
        priorities = np.where(is_missing, highest[:, None], priorities)
        priorities = np.pad(priorities, ((0, 1), (0, 0)), constant_values=sink)
        names.append("rejected")
    if (priorities == priorities[:, :1]).all():
        return Automaton(tuple(propositions), targets, priorities[:, 0], start, tuple(names))
    levels = int(priorities.max()) + 1
    entries = targets.astype(np.int64) * levels + priorities
    entries[targets == count] = count * levels + sink
    into_start = entries[targets == start]  # its first priority counts for nothing
    first = into_start.min() if into_start.size else start * levels + priorities.min()
    kinds = np.union1d(entries, [first])
    require_size(len(kinds), len(propositions))
    states, ranks = np.divmod(kinds, levels)
    split = tuple(f"{names[state]}/{rank}" for state, rank in zip(states, ranks, strict=True))
    transitions = kinds.searchsorted(entries).astype(np.int32)[states]
    return Automaton(tuple(propositions), transitions, ranks, int(kinds.searchsorted(first)), split)
