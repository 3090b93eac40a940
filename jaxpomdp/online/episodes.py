"""Simulating a planner: batches of episodes in lock step, and on a CPU a thread for each core."""

import functools
import os
import threading
from collections.abc import Callable, Set
from typing import Any

import jax
import numpy as np

from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model
from jaxpomdp.online.generating import Generative, require_any_model
from jaxpomdp.online.searcher import Problem, Searcher, in_threads
from jaxpomdp.online.settings import Settings
from jaxpomdp.online.worlds import GenerativeWorlds, TabularWorlds, resets
from jaxpomdp.simulation import Simulation, Trajectories
from jaxpomdp.simulation.runs import (
    MAX_EPISODES,
    episode_steps,
    generator,
    require_recordable,
    require_same_axes,
    stopping_states,
)


def simulate(
    key: jax.Array | int,
    model: Any,
    settings: Settings,
    prepare: Callable[[], Problem],
    episodes: int,
    steps: int | None,
    stop_at: Any,
    true_model: Any,
    records: bool,
) -> Simulation:
    true = model if true_model is None else true_model
    require_any_model(model)
    rng, episodes = generator(key), require_count("episodes", episodes, most=MAX_EPISODES)
    batch = settings.lock_step(model.num_actions, episodes)
    stop_at = list(stop_at) if isinstance(stop_at, Set) else stop_at
    if isinstance(model, Model):
        begin, numbers = _tabular(model, true, batch, stop_at), model.num_states
    else:
        begin = _generative(model, true, (batch, settings.particles), stop_at)
        state = jax.eval_shape(resets, true, np.zeros(1, np.uint32))[0]
        numbers = sum(leaf.size for leaf in jax.tree.leaves(state))
    steps = episode_steps(true, steps)
    if records:
        require_recordable(episodes, steps, numbers)
    problem, given_up, entropy = prepare(), threading.Event(), int(rng.integers(1 << 63))

    def run(number: int) -> tuple:
        # The world has its own stream, so that planners can be compared on the same episodes.
        for_world, for_search = np.random.default_rng([entropy, number]).spawn(2)
        searcher = Searcher(problem, settings, for_search, batch)
        return _run(begin(for_world), searcher, model.horizon, true, steps, records, given_up)

    count = -(-episodes // batch)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = (cores or 1) // settings.trees if jax.default_backend() == "cpu" else 1
    try:
        parts = in_threads(run, range(count), max(1, min(workers, count)))
    finally:
        given_up.set()
    return Simulation.of(parts, episodes, steps)


def _tabular(model: Model, true: Model, batch: int, stop_at: Any) -> Callable:
    require_same_axes(model, true)
    true.require_one_stage()
    stops = stopping_states(model, true, stop_at)
    return functools.partial(TabularWorlds, model, true, count=batch, stops=stops)


def _generative(model: Generative, true: Any, shape: tuple[int, int], stop_at: Any) -> Callable:
    if not isinstance(true, Generative) or true.num_actions != model.num_actions:
        raise InputError("true_model must be generative, like model, with as many actions.")
    if np.size(stop_at):
        raise InputError("stop_at needs a tabular model; let step end the episode.")
    return functools.partial(GenerativeWorlds, model, true, shape=shape)


def _run(
    worlds: GenerativeWorlds | TabularWorlds,
    searcher: Searcher,
    horizon: int | None,
    true: Any,
    steps: int,
    records: bool,
    given_up: threading.Event,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Trajectories | None]:
    """The [B] returns, lengths and surprises of one batch, and its trajectories."""
    count, rows = len(worlds.ended), []
    discount = 1.0 if true.discount is None else float(true.discount)
    returns, (lengths, surprises) = np.zeros(count), np.zeros((2, count), np.int32)
    for time in range(steps):
        is_live = ~worlds.ended
        if time and (given_up.is_set() or not is_live.any()):
            break
        before: tuple[Any, Any] = worlds.states, worlds.exact_beliefs
        actions = searcher.decide(worlds.beliefs, worlds.legal(), horizon and horizon - time).action
        step = worlds.step(actions)
        if time + 1 < steps and not worlds.ended.all():
            searcher.advance(actions, step.edges)
        returns += np.where(is_live, discount**time * step.rewards, 0)
        lengths += is_live
        surprises += step.surprises & is_live
        if records:
            rows.append(Trajectories(*before, actions, step.observations, step.rewards))
    if steps == true.horizon:
        returns += np.where(lengths == steps, discount**steps * worlds.final_rewards(), 0)

    def joined(*by_step: Any) -> np.ndarray:
        column = np.zeros((count, steps, *by_step[0].shape[1:]), by_step[0].dtype)
        column[:, : len(by_step)] = np.stack(by_step, axis=1)
        column[np.arange(steps) >= lengths[:, None]] = -(column.dtype.kind == "i")
        return column

    return returns, lengths, surprises, jax.tree.map(joined, *rows) if records else None
