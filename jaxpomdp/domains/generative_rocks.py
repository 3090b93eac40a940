"""RockSample as a simulator, for any size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.domains import rock_sample
from jaxpomdp.domains.rock_sample import MOVES, PENALTY, PRIZE
from jaxpomdp.domains.rock_tours import tour_value
from jaxpomdp.errors import require_count
from jaxpomdp.online.generating import Generative, generative

_MAX_SIZE, _MAX_ROCKS = 2000, 500


class Rover(NamedTuple):
    x: jax.Array
    y: jax.Array
    good: jax.Array  # [ceil(K / 32)] uint32, a bit for each rock
    chances: Any  # [K] that each rock is good, given the checks so far; None if not informed


def generative_rocksample(
    size: int,
    rocks: int,
    seed: int | None = None,
    *,
    discount: float = 0.95,
    informed: bool = True,
    fatal: bool = True,
) -> Generative:
    """The problem of `rocksample`, with the same layouts, actions and observations.

    Args:
        informed: the state also holds what the rover knows of each rock. That gives the model a
            leaf value, exact reinvigoration, and legal actions that leave out the pointless ones.
        fatal: whether a wall, or sampling bare ground, ends the episode besides costing 100.
    """
    size = require_count("the grid's size", size, most=_MAX_SIZE)
    rocks = require_count("the number of rocks", rocks, most=min(size * size, _MAX_ROCKS))
    cells = np.array(rock_sample.rock_cells(size, rocks, seed))
    words, sample, every = -(-rocks // 32), len(MOVES) + rocks, np.arange(rocks, dtype=np.int32)
    rock_at = np.full(size * size, -1, np.int32)
    rock_at[cells] = every
    accuracies = rock_sample.accuracy(size, rocks, np.hypot(*np.indices((size, size))))
    by_action = np.zeros((sample + 1, 4), np.int32)  # the move, and the rock that is checked
    by_action[: len(MOVES), :2] = list(MOVES.values())
    by_action[len(MOVES) : sample, 2:] = np.column_stack(divmod(cells, size))

    def at(table: np.ndarray, *index: Any) -> jax.Array:
        return jnp.asarray(table).at[index].get(wrap_negative_indices=False)

    def is_good(rover: Rover, rock: jax.Array) -> jax.Array:
        return rover.good[rock >> 5] >> (rock & 31).astype(jnp.uint32) & 1 == 1

    def says_good(rover: Rover, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The chance of it, and a check's accuracy. Other actions always say so."""
        x, y = at(by_action[:, 2], action), at(by_action[:, 3], action)
        right = at(accuracies.astype(np.float32), abs(rover.x - x), abs(rover.y - y))
        rock = jnp.clip(action - len(MOVES), 0, rocks - 1)
        chance = jnp.where(is_good(rover, rock), right, 1 - right)
        return jnp.where((action >= len(MOVES)) & (action < sample), chance, 1), right

    def reset(key: jax.Array) -> Rover:
        chances = jnp.full(rocks, 0.5, jnp.float32) if informed else None
        bits = jax.random.bits(key, (words,), jnp.uint32)
        return Rover(jnp.int32(0), jnp.int32(size // 2), bits, chances)

    def step(key: jax.Array, rover: Rover, action: jax.Array) -> tuple[Any, ...]:
        x, y = rover.x + at(by_action[:, 0], action), rover.y + at(by_action[:, 1], action)
        leaves, here = x == size, at(rock_at, rover.x * size + rover.y)
        takes, rock = (action == sample) & (here >= 0), jnp.maximum(here, 0)
        blunders = (x < 0) | (y < 0) | (y == size) | ((action == sample) & (here < 0))
        reward = jnp.where(takes, jnp.where(is_good(rover, rock), PRIZE, -PRIZE), 0)
        reward = jnp.where(leaves, PRIZE, jnp.where(blunders, -PENALTY, reward))
        taken = takes.astype(jnp.uint32) << (rock & 31).astype(jnp.uint32)
        good = rover.good & ~jnp.where(jnp.arange(words) == rock >> 5, taken, 0)
        chance, right = says_good(rover, action)
        is_bad, chances = jax.random.uniform(key, dtype=jnp.float32) >= chance, rover.chances
        if informed:
            fit = jnp.where(is_bad, 1 - right, right)
            evidence = chances * fit + (1 - chances) * (1 - fit)
            checked = jnp.where(evidence > 0, chances * fit / evidence, fit)
            chances = jnp.where(every == action - len(MOVES), checked, chances)
            chances = jnp.where(takes & (every == rock), 0, chances)
        after = Rover(jnp.clip(x, 0, size - 1), jnp.clip(y, 0, size - 1), good, chances)
        return after, is_bad, reward, leaves | (blunders & fatal)

    def likelihood(rover: Rover, action: jax.Array, observation: jax.Array) -> jax.Array:
        chance = says_good(rover, action)[0]
        return jnp.where(observation == 0, chance, 1 - chance)

    def legal(rover: Rover) -> jax.Array:
        x, y = rover.x + by_action[: len(MOVES), 0], rover.y + by_action[: len(MOVES), 1]
        here = at(rock_at, rover.x * size + rover.y)
        moves, checks = (x >= 0) & (y >= 0) & (y < size), (rover.chances > 0) & (rover.chances < 1)
        return jnp.concatenate([moves, checks, ((here >= 0) & (rover.chances[here] > 0))[None]])

    def reinvigorate(key: jax.Array, rover: Rover) -> Rover:
        drawn = jax.random.uniform(key, (rocks,), jnp.float32) < rover.chances
        bits = drawn.astype(jnp.uint32) << (every & 31).astype(np.uint32)
        by_word = bits[None] if words == 1 else jnp.pad(bits, (0, -rocks % 32)).reshape(-1, 32)
        return rover._replace(good=by_word.sum(axis=1, dtype=jnp.uint32))

    model = generative(
        reset,
        step,
        actions=rock_sample.action_names(rocks),
        observations=rock_sample.OBSERVATIONS,
        discount=discount,
        likelihood=None if informed else likelihood,
    )
    if not informed:
        return model
    value = tour_value(size, cells, model.discount)
    return model.replace(
        legal=legal, reinvigorate=reinvigorate, value=lambda r: value(r.x, r.y, r.chances)
    )
