"""The episodes that pictures are made of, and the rows of states that they are told by."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from jaxpomdp.almost_sure.verdicts import Verdict
from jaxpomdp.controllers.optimising import Optimised
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model, checks, require_model
from jaxpomdp.model.factored.variables import Variables, variables
from jaxpomdp.model.names import Names
from jaxpomdp.plot.words import named, setting
from jaxpomdp.policy.given import policy_of
from jaxpomdp.simulation import Simulation, simulate
from jaxpomdp.simulation.episodes import Trajectories


class Episode(NamedTuple):
    """Step t holds what was so before acting. Beliefs that were given alone have nothing else."""

    beliefs: np.ndarray  # [T, S]
    states: np.ndarray | None = None  # [T]
    actions: np.ndarray | None = None  # [T]
    observations: np.ndarray | None = None  # [T]


class Rows(NamedTuple):
    """R named sets of states."""

    names: list[str]
    members: scipy.sparse.csr_array  # [R, S] of ones
    remark: str = ""  # says so if rows were left out and not summed up


def policy_in(given: Any) -> Any:
    """The policy of a result that holds one, or else what was given."""
    if isinstance(given, Verdict):
        if given.strategy is None:
            raise InputError(f"the verdict is {given.answer!r}, so it has no strategy to draw.")
        return given.strategy
    return given.controller if isinstance(given, Optimised) else policy_of(given)


def recorded(
    model: Model, run: Any, steps: int | None, usual: int, seed: int, **options: Any
) -> Trajectories:
    """Of a `Simulation`, or of a policy, which by default is run for the `usual` steps."""
    require_model(model)
    steps = None if steps is None else require_count("steps", steps)
    if not isinstance(run, Simulation):
        steps = min(steps or usual, model.horizon or steps or usual)
        run = simulate(seed, model, policy_in(run), steps=steps, trajectories=True, **options)
    if run.trajectories is None:
        raise InputError("this simulation kept no steps; simulate with trajectories=True.")
    record = jax.tree.map(lambda column: column[:, :steps], run.trajectories)
    if record.beliefs is not None:
        checks.require_shape("the run", record.beliefs.shape[2:], (model.num_states,), "state")
    for axis, column in zip(model.axes, (record.states, *record[2:4]), strict=True):
        axis.index(max(int(column.max()), 0))
    return record


def is_array(run: Any) -> bool:
    return isinstance(run, list | tuple) or hasattr(run, "__array__")


def one_episode(
    model: Model, run: Any, episode: int, steps: int | None, usual: int, seed: int
) -> Episode:
    require_model(model)
    if is_array(run):
        beliefs = np.asarray(checks.beliefs(run, model.states))
        if beliefs.ndim != 2 or not len(beliefs):
            raise InputError(f"beliefs must be [step, state], not of shape {beliefs.shape}.")
        return Episode(beliefs[: None if steps is None else require_count("steps", steps)])
    episode = require_count("episode", episode, 0)
    record = recorded(model, run, steps, usual, seed, episodes=episode + 1)
    require_count("episode", episode, 0, len(record.states) - 1)
    if record.beliefs is None:
        raise InputError("this simulation kept no beliefs.")
    length = int((record.states[episode] >= 0).sum())
    if not length:
        raise InputError("this episode was over before its first step; choose another.")
    columns = record.beliefs, record.states, record.actions, record.observations
    return Episode(*(np.asarray(column[episode, :length]) for column in columns))


def rows_for(model: Model, chances: Any, most: int, states: Any, variable: str | None) -> Rows:
    """Those asked for; or at most so many that [T, S] chances, which may be sparse, make likeliest.

    Where there are too many states and they have variables, the rows are the hidden ones' values.
    """
    size = model.num_states
    if states is not None and variable is not None:
        raise InputError("give states or variable, not both.")
    if states is not None:
        listed = np.ravel(model.states.indices(states)).tolist()
        require_count("the number of states", len(listed))
        return Rows([named(model.states, at) for at in listed], _identity(size)[listed])
    factors = model.states.members if isinstance(model.states, Variables) else ()
    if variable is not None:
        factors = variables(model).members
        chosen = [Names("variable", len(factors), tuple(f.name for f in factors)).index(variable)]
    else:
        sizes = np.cumprod([len(factor) for factor in factors])
        seen = 0 if model.observed_states is None else len(model.observed_states)
        chosen = np.flatnonzero(sizes > seen).tolist() * (size > most and len(factors) > 1)
    members, labels = _values(model, chosen) if chosen else (_identity(size), [])
    table = chances @ members.T  # [T, R]
    peaks = table.max(axis=0)
    peaks = np.ravel(peaks.toarray() if scipy.sparse.issparse(peaks) else peaks)
    kept = np.arange(len(peaks))
    if len(peaks) > most:
        kept = np.sort(np.argsort(-peaks, kind="stable")[: min(most - 1, np.count_nonzero(peaks))])
    names = [labels[at] if chosen else named(model.states, at) for at in kept.tolist()]
    if not np.delete(peaks, kept).any():
        return Rows(names, members[kept])
    if len(chosen) > 1:
        return Rows(names, members[kept], f"the likeliest {len(kept)} of {len(peaks):,} values")
    rest = scipy.sparse.csr_array(1 - members[kept].sum(axis=0)[None])
    others = f"the other {len(peaks) - len(kept):,}"
    return Rows([*names, others], scipy.sparse.vstack([members[kept], rest], format="csr"))


def _identity(size: int) -> scipy.sparse.csr_array:
    return scipy.sparse.eye_array(size, format="csr")


def _values(model: Model, chosen: list[int]) -> tuple[scipy.sparse.csr_array, list[str]]:
    """A row for each value of these variables. Among several, one row tells a two-valued one."""
    factors, parts, labels = variables(model).members, [], []
    positions = np.unravel_index(np.arange(model.num_states), [len(factor) for factor in factors])
    for at in chosen:
        factor = factors[at]
        first = int(len(factor) == 2 and len(chosen) > 1)
        parts.append(_identity(len(factor))[positions[at]].T.tocsr()[first:])
        labels += [setting(factor.name, each) for each in factor.values[first:]]
    return scipy.sparse.vstack(parts, format="csr"), labels
