"""POMCP's simulations (Silver and Veness, 2010), written for one tree.

A wave is one simulation, or several in flight: each walks down the same tree, then all add their
leaves, and back up level by level.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.online import fusing
from jaxpomdp.online.generating import Generative
from jaxpomdp.online.randomness import stream
from jaxpomdp.online.tree import LEVELS, Slot, Tree, find, with_leaves
from jaxpomdp.simulation.dice import derive, uniform

_FIRST = 1e30  # a score above any value
_LARGEST = 2**31 - 1


class Style(NamedTuple):
    """The choices that are compiled in."""

    width: int
    backs_up_best: bool
    axes: tuple[str, ...] = ()  # the named axes of enclosing vmaps
    pools_lanes: bool = False  # a GPU is slow, and not repeatable, where lanes add to one place

    @property
    def is_scalar(self) -> bool:
        return self.width == 1 and not self.axes

    def apart(self, function: Callable[[], Any]) -> Any:
        return fusing.apart(function) if self.is_scalar else function()


class Tuning(NamedTuple):
    """The exploration constant is `fixed` + `relative` x the returns' standard deviation."""

    fixed: Any
    relative: Any
    growth: Any  # of sqrt(visits), beside UCB's logarithm: a neglected subtree looks too poor
    doubt: Any  # the visits that a node's guess counts for, against each action's value
    depth: Any
    steps_left: Any


class Path(NamedTuple):
    """What a walk met at each of [LEVELS]."""

    nodes: jax.Array
    actions: jax.Array
    rewards: jax.Array
    worths: jax.Array
    visits: jax.Array  # of all actions
    choices: jax.Array  # the number of legal actions


class Progress(NamedTuple):
    state: Any
    legal: jax.Array  # [A]
    ended: jax.Array
    steps: jax.Array
    gain: jax.Array  # discounted, so far
    weight: jax.Array  # of the next reward


class Walk(NamedTuple):
    progress: Progress
    is_descending: jax.Array
    node: jax.Array  # that the last action was taken at
    observation: jax.Array
    slot: Slot


def run(
    tree: Tree,
    model: Generative,
    draw: Callable[[jax.Array], Any],  # a root state, from a seed
    seed: jax.Array,
    waves: jax.Array,
    tuning: Tuning,
    style: Style,
) -> Tree:
    def wave(number: jax.Array, tree: Tree) -> Tree:
        def simulate(seed: jax.Array, style: Style) -> tuple[Walk, Path, jax.Array]:
            walk, path = _descend(
                model, tree, derive(seed, 0), draw(derive(seed, 1)), tuning, style
            )
            return walk, path, _estimate(model, derive(seed, 2), walk.progress, tuning)

        if style.width == 1:
            walk, path, guess = simulate(derive(seed, number), style)
        else:
            inner = style._replace(axes=(*style.axes, "lanes"))
            lanes = jax.vmap(lambda seed: simulate(seed, inner), axis_name="lanes")
            walk, path, guess = lanes(stream(derive(seed, number), (style.width,)))
        end = walk.progress
        is_new = (walk.slot.child == 0) & ~end.ended & (end.steps < tuning.steps_left)
        tree = with_leaves(tree, is_new, walk.slot, walk.node, walk.observation, guess, style.apart)
        tree = _back_up(tree, path, end.steps, guess, model.discount, tuning, style)
        return tree._replace(spread=tree.spread.including(end.gain + end.weight * guess))

    return jax.lax.fori_loop(0, waves, wave, tree)


def _most(counts: jax.Array, style: Style) -> jax.Array:
    """Over all lanes and trees. Under vmap, a loop whose lanes end apart copies all it carries."""
    most = counts.astype(jnp.int32).max()
    return jax.lax.pmax(most, style.axes) if style.axes else most


def _rows(style: Style, nodes: jax.Array, *columns: jax.Array) -> list[jax.Array]:
    return style.apart(lambda: [column[nodes] for column in columns])


def _moved(
    model: Generative, seed: jax.Array, now: Progress, action: jax.Array
) -> tuple[Progress, jax.Array, jax.Array]:
    """One step on, with its observation and reward."""
    state, observation, reward, ended, legal = model.outcome(seed, now.state, action)
    gain, weight = now.gain + now.weight * reward, now.weight * model.discount
    return Progress(state, legal, ended, now.steps + 1, gain, weight), observation, reward


def _descend(
    model: Generative, tree: Tree, seed: jax.Array, state: Any, tuning: Tuning, style: Style
) -> tuple[Walk, Path]:
    exploration = tuning.fixed + tuning.relative * jnp.sqrt(tree.spread.peak)
    deepest = jnp.minimum(tuning.depth, LEVELS)
    rivals = (style.width - 1) / (tree.totals[0] + 1)  # in flight, for each past visit

    def step(carry: tuple[jax.Array, Walk, Path]) -> tuple[jax.Array, Walk, Path]:
        level, before, path = carry
        node, legal = before.slot.child, before.progress.legal
        visits, values, total, worth = _rows(
            style, node, tree.visits, tree.values, tree.totals, tree.worths
        )
        chance = derive(seed, 2 * level)
        if style.width > 1:  # lanes cannot see each other's choices, so each imagines its own
            imagined = visits + uniform(stream(chance, legal.shape)) * rivals * total
        else:
            imagined = visits
        urge = _rough_log(total + 1) + tuning.growth * jnp.sqrt(total)
        bonuses = exploration * jnp.sqrt(urge / imagined)
        # No action starves, even if the returns so far have had no spread.
        is_starved = (4 * len(legal) * imagined**2 <= total) | (visits == 0)
        scores = jnp.where(is_starved, _FIRST, values - tree.spread.mean + bonuses)
        action = _highest(_ranks(scores), legal, chance)
        progress, observation, reward = _moved(
            model, derive(seed, 2 * level + 1), before.progress, action
        )
        slot = find(tree, node, action, observation)
        goes_on = ~progress.ended & (slot.child > 0) & (progress.steps < deepest)
        after = Walk(progress, goes_on, node, observation, slot)
        if style.axes:
            after = jax.tree.map(lambda a, b: jnp.where(before.is_descending, a, b), after, before)
        met = Path(node, action, reward, worth, total, legal.sum(dtype=jnp.int32))
        path = jax.tree.map(
            lambda column, entry: jax.lax.dynamic_update_index_in_dim(column, entry, level, 0),
            path,
            met,
        )
        return level + 1, after, path

    legal, zero = model.legal_in(state), jnp.int32(0)
    progress = Progress(state, legal, ~legal.any(), zero, jnp.float32(0), jnp.float32(1))
    walk = Walk(progress, legal.any(), zero, zero, Slot(zero, zero, zero))
    whole, real = jnp.zeros(LEVELS, jnp.int32), jnp.zeros(LEVELS, jnp.float32)
    return jax.lax.while_loop(
        lambda carry: _most(carry[1].is_descending, style) > 0,
        step,
        (zero, walk, Path(whole, whole, real, real, real, whole)),
    )[1:]


def _rough_log(number: jax.Array) -> jax.Array:
    """To within 0.06, read off a float's own bits. Every step of a walk waits for this."""
    return (_bits(number) - _bits(jnp.float32(1))) * (math.log(2) / 2**23)


def _bits(floats: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(floats, jnp.int32)


def _ranks(scores: jax.Array) -> jax.Array:
    """Integers in the order of these floats."""
    bits = _bits(scores)
    return bits ^ ((bits >> 31) & _LARGEST)


def _highest(ranks: jax.Array, legal: jax.Array, seed: jax.Array) -> jax.Array:
    """The legal action of the highest rank, with near ties broken at random.

    Each rank ends in its scrambled index. Unlike argmax, one maximum takes no branches.
    """
    mask = (1 << (len(ranks) - 1).bit_length()) - 1
    scrambler = (seed & mask).astype(jnp.int32)
    tagged = ranks & ~mask | jnp.arange(len(ranks), dtype=jnp.int32) ^ scrambler
    return jnp.where(legal, tagged, ~_LARGEST | scrambler).max() & mask ^ scrambler


def _estimate(model: Generative, seed: jax.Array, leaf: Progress, tuning: Tuning) -> jax.Array:
    """The return from a leaf on."""

    def step(now: Progress) -> Progress:
        action = _rollout_action(model, derive(seed, 2 * now.steps), now)
        return _moved(model, derive(seed, 2 * now.steps + 1), now, action)[0]

    end = leaf._replace(gain=jnp.float32(0), weight=jnp.float32(1))
    if model.value is None or model.rollout is not None:
        end = jax.lax.while_loop(lambda now: ~now.ended & (now.steps < tuning.depth), step, end)
    value, final = (
        jnp.float32(0) if function is None else function(end.state)
        for function in (model.value, model.final_reward)
    )
    rest = jnp.where(end.steps < tuning.steps_left, value, final)
    return end.gain + end.weight * jnp.where(end.ended, 0, rest)


def _rollout_action(model: Generative, seed: jax.Array, now: Progress) -> jax.Array:
    count = model.num_actions
    if model.legal is None:
        drawn = jax.lax.rem(seed, jnp.uint32(count)).astype(jnp.int32)  # mulhi fails on a mesh
    else:
        drawn = _highest((stream(seed, (count,)) >> 1).astype(jnp.int32), now.legal, seed)
    if model.rollout is None:
        return drawn
    chosen = model.rollout(model.key(derive(seed, count)), now.state)
    return jnp.where((chosen >= 0) & (chosen < count) & now.legal[chosen], chosen, drawn)


def _back_up(
    tree: Tree,
    path: Path,
    lengths: jax.Array,
    guesses: jax.Array,
    discount: float,
    tuning: Tuning,
    style: Style,
) -> Tree:
    """An action's value is the mean of what is passed up to it: a simulation's return, or, for a
    backup of the best, whatever brings the child's visits x worth up to date."""

    def step(carry: tuple[jax.Array, Tree, jax.Array]) -> tuple[jax.Array, Tree, jax.Array]:
        level, tree, below = carry[0] - 1, carry[1], carry[2]
        met, is_on = jax.tree.map(lambda column: column[..., level], path), level < lengths
        nodes = jnp.where(is_on, met.nodes, len(tree.parents))
        cells, passed = (nodes, met.actions), met.rewards + discount * below

        def counted() -> dict[str, jax.Array]:
            visits = style.apart(lambda: _added(tree.visits, cells, 1, style))
            values = style.apart(
                lambda: _added(
                    tree.values, cells, (passed - tree.values[cells]) / visits[cells], style
                )
            )
            totals = _added(tree.totals, (nodes,), 1, style)
            return {"visits": visits, "values": values, "totals": totals}

        tree = tree._replace(**style.apart(counted))
        if style.backs_up_best:
            visits, values, guess, total = _rows(
                style, nodes, tree.visits, tree.values, tree.guesses, tree.totals
            )
            worths = _worths(visits, values, guess, met.choices, tuning.doubt)
            tree = tree._replace(worths=tree.worths.at[nodes].set(worths, mode="drop"))
            lanes = jnp.maximum(total - met.visits, 1)
            passed = met.worths + (worths - met.worths) * (total + 1) / lanes
        return level, tree, jnp.where(is_on, passed, below)

    # The root's parent is 0. Reading it makes this loop wait for the new leaves; see `apart`.
    start = _most(lengths + tree.parents[0], style), tree, guesses
    return jax.lax.while_loop(lambda carry: carry[0] > 0, step, start)[1]


def _added(column: jax.Array, places: tuple, amounts: Any, style: Style) -> jax.Array:
    """Each lane's amount, added at its place. A place past the end takes none."""
    if style.pools_lanes:  # the first lane at each place brings the sum
        lanes = jnp.arange(style.width, dtype=jnp.int32)
        meets = functools.reduce(jnp.logical_and, (axis[:, None] == axis for axis in places))
        amounts = jnp.where(meets, amounts, 0).sum(axis=1, dtype=column.dtype)
        is_first = ~(meets & (lanes < lanes[:, None])).any(axis=1) & (places[0] < len(column))
        places = jnp.where(is_first, places[0], len(column) + lanes), *places[1:]
    are_apart = style.pools_lanes or style.width == 1
    return column.at[places].add(amounts, mode="drop", unique_indices=are_apart)


def _worths(
    visits: jax.Array, values: jax.Array, guesses: jax.Array, choices: jax.Array, doubt: jax.Array
) -> jax.Array:
    """The best of [..., A] values. Each is drawn toward the node's guess while it has few visits,
    since the best of a few lucky samples is far too high."""
    is_tried = visits > 0
    gains = (values - guesses[..., None]) * visits / (visits + doubt)
    rank = jnp.where(is_tried, _ranks(gains), ~_LARGEST).max(axis=-1)
    rank = jnp.where(is_tried.sum(axis=-1) < choices, jnp.maximum(rank, 0), rank)
    return guesses + jax.lax.bitcast_convert_type(rank ^ ((rank >> 31) & _LARGEST), jnp.float32)
