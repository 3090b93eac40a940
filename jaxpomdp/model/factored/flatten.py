"""From a description of each action, over named variables, to a model's flat tables."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse

from jaxpomdp.model.build import adopt
from jaxpomdp.model.core import Model, Objective
from jaxpomdp.model.factored.space import Points, Space
from jaxpomdp.model.factored.steps import Choice, Step, likelihood
from jaxpomdp.model.factored.variables import with_variables
from jaxpomdp.model.limits import check_sizes

_BATCH = 1 << 20  # outcomes for which a reward is evaluated at a time


class Spaces(NamedTuple):
    states: Space
    observed: Space  # the leading variables of `states`
    actions: Space
    observations: Space

    def check_sizes(self, transitions: int = 0) -> None:
        check_sizes(self.states.size, self.actions.size, self.observations.size, transitions)


class Outcomes(NamedTuple):
    """One action's finished tables, for rewards that depend on what happens."""

    spaces: Spaces
    moves: scipy.sparse.csr_array  # [S, S']
    likelihood: np.ndarray  # [Z, S']

    def mean(self, payment: Callable[[Points, Points, Points], np.ndarray], sees: bool) -> Any:
        """[S] the mean of `payment(before, after, observation)`; the last counts if it `sees`."""
        states, observations = self.spaces.states, self.spaces.observations
        seen = observations.at(np.arange(observations.size if sees else 1)[:, None])
        mean = np.zeros(states.size)
        for sources, targets, chances in self._batches(max(1, _BATCH // seen.flat.size)):
            paid = payment(states.at(sources), states.at(targets), seen)
            if sees:
                paid = (paid * self.likelihood[:, targets]).sum(axis=0)
            mean[sources[0] : sources[-1] + 1] += np.bincount(sources - sources[0], paid * chances)
        return mean

    def _batches(self, length: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        entries = self.moves.tocoo(copy=False)
        for first in range(0, entries.nnz, length):
            part = slice(first, first + length)
            yield entries.row[part], entries.col[part], entries.data[part]


class Description(Protocol):
    """What `flatten` asks of a model, once for each action."""

    spaces: Spaces
    grid: Points  # of the states

    def steps(self, action: int) -> Sequence[Step]:
        """Alternatives whose weights sum to 1 in every state."""

    def sights(self, action: int) -> Sequence[Choice]:
        """The observation variables' distributions, over the grid of next states."""

    def payment(self, action: int, outcomes: Outcomes) -> np.ndarray:
        """The mean reward or cost; broadcasts to the grid."""


def flatten(description: Description, objective: Objective, **settings: Any) -> Model:
    """`settings` go to `jaxpomdp.pomdp`. Tables are sized first, then filled action by action."""
    spaces, grid = description.spaces, description.grid
    num_states, num_actions = spaces.states.size, spaces.actions.size
    plans, entries = [], 0
    for action in range(num_actions):
        plans.append(description.steps(action))
        entries += sum(step.count() for step in plans[-1])
        spaces.check_sizes(entries + (num_actions - action - 1) * num_states)

    chances, targets = np.empty(entries), np.empty(entries, np.int32)
    row_starts = np.zeros(num_actions * num_states + 1, np.int32)
    seen = np.empty((num_actions, spaces.observations.size, num_states))
    paid = np.empty((num_actions, num_states))
    for action in range(num_actions):
        moves = _moves(plans[action], grid)
        plans[action] = ()
        starts = row_starts[action * num_states :][: num_states + 1]
        np.add(moves.indptr[1:], starts[0], out=starts[1:])
        chances[starts[0] : starts[-1]], targets[starts[0] : starts[-1]] = moves.data, moves.indices
        sights = likelihood(spaces.observations, description.sights(action), grid)
        seen[action].reshape(-1, *grid.flat.shape)[...] = sights
        payment = description.payment(action, Outcomes(spaces, moves, seen[action]))
        paid[action].reshape(grid.flat.shape)[...] = payment

    if spaces.observed:
        hidden = num_states // spaces.observed.size
        settings["observed"] = np.arange(spaces.observed.size, dtype=np.int32).repeat(hidden)
        settings["observed_states"] = spaces.observed.labels()
    used = slice(row_starts[-1])  # alternatives that reach the same state have merged
    model = adopt(
        transition=scipy.sparse.csr_array(
            (chances[used], targets[used], row_starts), (num_actions * num_states, num_states)
        ),
        observation=seen.swapaxes(1, 2),
        **{objective: paid},
        states=spaces.states.labels(),
        actions=spaces.actions.labels(),
        observations=spaces.observations.labels(),
        **settings,
    )
    return with_variables(model, spaces.states)


def _moves(steps: Sequence[Step], grid: Points) -> scipy.sparse.csr_array:
    """[S, S'] for one action."""
    size = grid.space.size
    if len(steps) == 1 and steps[0].sources is grid and not steps[0].draws:
        targets = steps[0].targets().flat.reshape(-1)
        rows = (np.ones(size), targets, np.arange(size + 1, dtype=np.int32))
        return scipy.sparse.csr_array(rows, (size, size))
    listed = [step.listed() for step in steps]
    sources = np.concatenate([step.sources.flat for step in listed])
    targets = np.concatenate([step.targets().flat for step in listed])
    chances = np.concatenate([step.weight for step in listed])
    return scipy.sparse.csr_array((chances, (sources, targets)), (size, size))


def start_belief(step: Step) -> np.ndarray:
    """[S], from a step out of one state that sets every variable."""
    listed = step.listed()
    return np.bincount(listed.targets().flat, listed.weight, step.sources.space.size)
