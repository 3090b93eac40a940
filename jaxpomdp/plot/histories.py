"""Beliefs along an episode, and the chances of states over time."""

from typing import Any

import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxpomdp.domains import Grid, grid_of
from jaxpomdp.model import Model
from jaxpomdp.plot import style
from jaxpomdp.plot.episodes import Episode, is_array, one_episode, recorded, rows_for
from jaxpomdp.plot.maps import Map
from jaxpomdp.plot.words import PLAIN, SMALL, Look, named, width

_STEPS, _STEPS_IN_A_TABLE = 40, 24
_MOST_ROWS, _MOST_LINES = 18, 9
_NAMED_STEPS = 40  # a longer table has no room for each step's action


def beliefs(
    model: Model,
    run: Any,
    *,
    episode: int = 0,
    steps: int | None = None,
    seed: int = 0,
    grid: Any = None,
    states: Any = None,
    variable: str | None = None,
    ax: Any = None,
) -> Any:
    """What the agent believes before each step of one episode, beside the truth.

    On a map this gives an array of panels: up to 8, or one for each of `ax`. Otherwise it gives
    one table of states by steps, with each action and observation.

    Args:
        run: a policy or a `Solution`, which is simulated from `seed`; a `Simulation` that has
            trajectories; or [T, S] beliefs, as from `jaxpomdp.filter`.
        steps: the most to draw. A policy is run for 40 on a map, and for 24 otherwise.
        grid: a `Grid`, or just the agent's places; False for the table. By default the model's own.
        states, variable: the table's rows: these states, or a state variable's values. By default
            the likeliest.
    """
    if grid is None and states is None and variable is None:
        grid = grid_of(model)
    if grid is None or grid is False:
        told = one_episode(model, run, episode, steps, _STEPS_IN_A_TABLE, seed)
        return _draw_table(model, told, states, variable, ax)
    chart = Map(model, grid if isinstance(grid, Grid) else Grid(grid))
    return chart.draw(one_episode(model, run, episode, steps, _STEPS, seed), ax)


def _draw_table(model: Model, told: Episode, states: Any, variable: str | None, ax: Any) -> Axes:
    names, members, remark = rows_for(model, told.beliefs, _MOST_ROWS, states, variable)
    times, events = np.arange(len(told.beliefs)), []
    if told.actions is not None and told.observations is not None and len(times) <= _NAMED_STEPS:
        events = [
            f"{named(model.actions, action)} → {named(model.observations, seen)}"
            for action, seen in zip(told.actions.tolist(), told.observations.tolist(), strict=True)
        ]
    across = min(8.0, 3.2 + 0.45 * len(times))
    down = 1.5 + 0.22 * max(len(names), 4) + max(map(width, events), default=0) / 72
    ax = style.axes_for(ax, (across, down))
    image = ax.imshow(members @ told.beliefs.T, aspect="auto", **style.shading())
    ax.spines[:].set_visible(True)
    ax.set_yticks(range(len(names)), names, fontsize=SMALL, **PLAIN)
    ax.set_ylabel(remark, size=SMALL)
    clock: Any = ax
    if events:
        ax.set_xticks(times, events, rotation=90, fontsize=SMALL - 1, **PLAIN)
        clock = ax.secondary_xaxis("top")
    clock.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    clock.set_xlabel("step" if told.states is None else "step (a dot marks the truth)")
    if told.states is not None:
        rows, columns = members[:, told.states].nonzero()
        size = min(5.0, max(1.0, 300 / len(times)))
        ax.plot(columns, rows, "o", ms=size, mfc="white", mec=style.INK, mew=size / 5, gid="truth")
    style.colour_bar(image, ax, "belief", pad=0.02, aspect=4 + len(names))
    return ax


def probabilities(
    model: Model,
    run: Any,
    *,
    episode: int | None = None,
    episodes: int = 2000,
    steps: int | None = None,
    seed: int = 0,
    states: Any = None,
    variable: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The chance of each state before each step: the share of the episodes that are in it.

    With `episode`, or for [T, S] beliefs, it is one episode's belief instead. A policy is run for
    `episodes` episodes of 40 steps. The other arguments are as for `beliefs`.
    """
    is_belief = episode is not None or is_array(run)
    ended: Any = np.zeros(0)
    if is_belief:
        chances: Any = one_episode(model, run, episode or 0, steps, _STEPS, seed).beliefs
    else:
        visited = recorded(model, run, steps, _STEPS, seed, episodes=episodes, beliefs=False).states
        visited = visited[:, : (visited >= 0).any(axis=0).sum() + 1]
        shares, ended = np.full((visited >= 0).sum(), 1 / len(visited)), (visited < 0).mean(axis=0)
        cells = np.nonzero(visited >= 0)[1], visited[visited >= 0]
        chances = scipy.sparse.csr_array((shares, cells), (len(ended), model.num_states))
    names, members, remark = rows_for(model, chances, _MOST_LINES, states, variable)
    curves = members @ chances.T
    curves = curves if is_belief else curves.toarray()
    if ended.any():
        names, curves = [*names, "episode over"], np.vstack([curves, ended])
    ax, entries = style.axes_for(ax), []
    every = max(1, curves.shape[1] // 8)
    for row, (name, curve) in enumerate(zip(names, curves, strict=True)):
        marks: Look = {"marker": style.MARKERS[row % len(style.MARKERS)], "markersize": 4.5}
        (line,) = ax.plot(curve, markevery=(row % every, every), **marks, **style.stroke(row))
        entries.append((line, name))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="step", ylabel="belief" if is_belief else "share of the episodes")
    ax.set_ylim(-0.02, 1.02)
    style.title(ax, remark)
    style.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), handlelength=3.2)
    return ax
