"""A leaf value for RockSample: what a simple policy earns from what the rover knows.

The policy passes the rocks in a fixed order and then leaves. It skips a rock, samples it unseen, or
checks it on the spot first, whichever is best. The value is the best over a few orders, which a
short local search picks for the layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.domains.rock_sample import PRIZE

_ORDERS = 8
_SITUATIONS, _MUTANTS, _GENERATIONS = 48, 32, 240
_SEARCH_WORK = 200_000_000  # products, so that many rocks get fewer generations


class _Tours(NamedTuple):
    """For R orders of K rocks. The place in the order comes first."""

    rocks: Any  # [K, R]
    reach: Any  # [K, K, R] the discount on the way to a place, from each earlier one; else 0
    leaving: Any  # [K, R] the value of leaving from there

    @classmethod
    def of(cls, orders: np.ndarray, places: np.ndarray, size: int, discount: float) -> "_Tours":
        """From [K, R] orders and the rocks' [2, K] coordinates."""
        x, y = places[:, orders]
        distances = abs(x[:, None] - x) + abs(y[:, None] - y)
        is_earlier = np.tri(len(orders), k=-1)[..., None]
        return cls(orders, is_earlier * discount**distances, PRIZE * discount ** (size - 1 - x))


def _visit(chance: Any, onward: Any, discount: float) -> Any:
    """The value of arriving at a rock, given that of going on from it."""
    unseen = PRIZE * (2 * chance - 1) + discount * onward
    checked = discount * (onward + chance * (PRIZE - (1 - discount) * onward))
    return _larger(unseen, checked)


def _larger(left: Any, right: Any) -> Any:
    """`maximum`, in NumPy or JAX, without its care for NaN, which triples the work."""
    return left.__array_namespace__().where(left > right, left, right)


def tour_value(size: int, cells: np.ndarray, discount: float) -> Callable[..., jax.Array]:
    """A function of the rover's x and y, and of the [K] chances that the rocks are good."""
    places = np.stack(divmod(cells, size))
    tours = _Tours.of(_good_orders(places, size, discount), places, size, discount)
    lines = np.arange(size)[:, None, None]
    across, along = (np.float32(discount ** abs(lines - line[tours.rocks])) for line in places)
    leaving = np.float32(PRIZE * discount ** np.arange(size)[::-1])

    def value(x: jax.Array, y: jax.Array, chances: jax.Array) -> jax.Array:
        ordered, reach = chances[tours.rocks], jnp.asarray(tours.reach, jnp.float32)
        approach = jnp.asarray(across)[x] * jnp.asarray(along)[y]

        def back(count: jax.Array, values: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            (onward, best), place = values, len(cells) - 1 - count
            worth = _visit(ordered[place], onward[place], discount)
            return _larger(onward, reach[place] * worth), _larger(best, approach[place] * worth)

        first = jnp.asarray(tours.leaving, jnp.float32), jnp.full(_ORDERS, jnp.asarray(leaving)[x])
        return jax.lax.fori_loop(0, len(cells), back, first)[1].max()

    return value


def _good_orders(places: np.ndarray, size: int, discount: float) -> np.ndarray:
    """[K, R] orders, such that one of them does well in each of some random situations."""
    rng, count = np.random.default_rng(0), places.shape[1]
    starts = rng.integers(size, size=(2, _SITUATIONS))
    starts[:, ::3] = [[0], [size // 2]]
    chances = rng.choice([0, 0.5, 0.5, 0.95], (count, _SITUATIONS))
    approach = discount ** abs(places[..., None] - starts[:, None]).sum(axis=0)  # [K, M]

    def values(orders: np.ndarray) -> np.ndarray:
        """[R, M]"""
        tours = _Tours.of(orders, places, size, discount)
        onward, best = tours.leaving[..., None].repeat(_SITUATIONS, axis=2), 0
        for place in reversed(range(count)):
            worth = _visit(chances[orders[place]], onward[place], discount)
            onward = np.maximum(onward[:place], tours.reach[place, :place, :, None] * worth)
            best = np.maximum(best, approach[orders[place]] * worth)
        return np.asarray(best)

    orders = np.column_stack([_nearest_first(places, size, rng) for _ in range(_ORDERS)])
    held = values(orders)
    for generation in range(
        min(_GENERATIONS, 2 * _SEARCH_WORK // (_MUTANTS * _SITUATIONS * count**2))
    ):
        slot = generation % _ORDERS
        mutants = _mutants(orders[:, slot], rng)
        tried = values(mutants)
        # The small second term keeps an order improving while it is best nowhere.
        scores = np.maximum(tried, np.delete(held, slot, axis=0).max(axis=0)) + 0.05 * tried
        winner = scores.mean(axis=1).argmax()
        orders[:, slot], held[slot] = mutants[:, winner], tried[winner]
    return orders.astype(np.int32)


def _nearest_first(places: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """One order, with a random liking for the rocks in the west."""
    costs = rng.random() * places[0] + rng.random(places.shape[1])
    here, order = np.array([0, size // 2]), []
    for _ in costs:
        order.append((costs + abs(places.T - here).sum(axis=1)).argmin())
        costs[order[-1]], here = np.inf, places[:, order[-1]]
    return np.array(order)


def _mutants(order: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[K, C]: the order itself, and copies with one stretch reversed or rotated."""
    at = np.arange(len(order))[:, None]
    first, last = np.sort(rng.integers(len(order), size=(2, _MUTANTS)), axis=0)
    last[0] = first[0]
    rotated = first + (at - first + rng.integers(-3, 4, _MUTANTS)) % (last - first + 1)
    moved = np.where(rng.random(_MUTANTS) < 0.4, first + last - at, rotated)
    return order[np.where((at >= first) & (at <= last), moved, at)]
