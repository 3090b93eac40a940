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


class _Rules(NamedTuple):
    """Small tables in place of tests, whose outcomes a CPU could not predict in a rollout."""

    east: np.ndarray  # [N, A, 3] for each x: the next one, the reward, and 1 if that is the end
    north: np.ndarray  # [N, A, 3] the same for y
    ground: np.ndarray  # [N, N, 4] the rock, 1 if there is one, a bad sample's reward, 1 if fatal
    samples: np.ndarray  # [A] 0 or 1
    checked: np.ndarray  # [A] the rock
    is_blind: np.ndarray  # [A] 1.0 for what is no check
    accuracy: np.ndarray  # [N, N] by the distance along each axis

    @classmethod
    def of(cls, size: int, cells: np.ndarray, fatal: bool) -> "_Rules":
        rocks = len(cells)
        moves = np.pad(list(MOVES.values()), [(0, rocks + 1), (0, 0)])

        def along(steps: np.ndarray, has_exit: bool) -> np.ndarray:
            reached = np.arange(size)[:, None] + steps
            leaves = (reached == size) & has_exit
            bumps = ((reached < 0) | (reached == size)) & ~leaves
            columns = reached.clip(0, size - 1), PRIZE * leaves - PENALTY * bumps
            return np.stack([*columns, leaves | bumps & fatal], axis=-1).astype(np.int32)

        ground = np.tile(np.array([0, 0, -PENALTY, fatal], np.int32), (size * size, 1))
        ground[cells] = [[rock, 1, -PRIZE, 0] for rock in range(rocks)]
        checked = np.arange(len(moves), dtype=np.int32) - len(MOVES)
        return cls(
            along(moves[:, 0], True),
            along(moves[:, 1], False),
            ground.reshape(size, size, 4),
            (checked == rocks).astype(np.int32),
            checked.clip(0, rocks - 1),
            ((checked < 0) | (checked == rocks)).astype(np.float32),
            rock_sample.accuracy(size, rocks, np.hypot(*np.indices((size, size)))).astype("f4"),
        )


def _at(table: Any, *index: Any) -> jax.Array:
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
    words, every = -(-rocks // 32), np.arange(rocks, dtype=np.int32)
    rules = _Rules.of(size, cells, fatal)

    def bit(rover: Rover, rock: jax.Array) -> jax.Array:
        return _at(rover.good, rock >> 5) >> (rock & 31).astype(jnp.uint32) & 1

    def says_good(rover: Rover, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The chance of it, and a check's accuracy. Other actions always say so."""
        rock = _at(rules.checked, action)
        across, along = rover.x - _at(cells // size, rock), rover.y - _at(cells % size, rock)
        right = _at(rules.accuracy, abs(across), abs(along))
        chance = 0.5 + (bit(rover, rock).astype(jnp.float32) - 0.5) * (2 * right - 1)
        return jnp.maximum(chance, _at(rules.is_blind, action)), right

    def reset(key: jax.Array) -> Rover:
        chances = jnp.full(rocks, 0.5, jnp.float32) if informed else None
        spare = np.maximum(32 * np.arange(1, words + 1) - rocks, 0).astype(np.uint32)
        bits = jax.random.bits(key, (words,), jnp.uint32) >> spare
        return Rover(jnp.int32(0), jnp.int32(size // 2), bits, chances)

    def step(key: jax.Array, rover: Rover, action: jax.Array) -> tuple[Any, ...]:
        x, paid_east, ends_east = _at(rules.east, rover.x, action)
        y, paid_north, ends_north = _at(rules.north, rover.y, action)
        rock, is_rock, paid_here, ends_here = _at(rules.ground, rover.x, rover.y)
        samples = _at(rules.samples, action)
        found = (samples & is_rock).astype(jnp.uint32) & bit(rover, rock)
        reward = paid_east + paid_north + samples * paid_here + 2 * PRIZE * found.astype(jnp.int32)
        taken = found << (rock & 31).astype(jnp.uint32)
        good = rover.good ^ (taken if words == 1 else taken * (jnp.arange(words) == rock >> 5))
        chance, right = says_good(rover, action)
        is_bad, chances = jax.random.uniform(key, dtype=jnp.float32) >= chance, rover.chances
        if informed:
            fit = jnp.where(is_bad, 1 - right, right)
            evidence = chances * fit + (1 - chances) * (1 - fit)
            checked = jnp.where(evidence > 0, chances * fit / evidence, fit)
            chances = jnp.where(every == action - len(MOVES), checked, chances)
            chances = jnp.where((samples & is_rock == 1) & (every == rock), 0, chances)
        ended = ends_east | ends_north | samples & ends_here
        return Rover(x, y, good, chances), is_bad, reward, ended == 1

    def likelihood(rover: Rover, action: jax.Array, observation: jax.Array) -> jax.Array:
        chance = says_good(rover, action)[0]
        return jnp.where(observation == 0, chance, 1 - chance)

    def legal(rover: Rover) -> jax.Array:
        rock, is_rock, _, _ = _at(rules.ground, rover.x, rover.y)
        moves = _at(rules.east[..., 1] >= 0, rover.x) & _at(rules.north[..., 1] >= 0, rover.y)
        chances = jnp.pad(rover.chances, (len(MOVES), 1), constant_values=0.5)
        samples = (rules.samples == 0) | ((is_rock == 1) & (_at(rover.chances, rock) > 0))
        return moves & (chances > 0) & (chances < 1) & samples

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
