"""Dealing episodes out to processes, and in each one to batches that its devices can hold."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import (
    device_count,
    failing_together,
    from_each,
    is_out_of_memory,
    one_per_process,
    own_devices,
)
from jaxpomdp.errors import InputError
from jaxpomdp.simulation.dice import Dice
from jaxpomdp.simulation.outcomes import Outcomes


def run_episodes(
    run: Callable[[Dice, int], Outcomes],
    entropy: int,
    episodes: int,
    mesh: Mesh | None,
    most: int,
    mapping: Callable[[Callable, list], Iterable] = map,
) -> Outcomes:
    """Every episode's outcome, on every process. Processes meet only at the start and the end.

    Args:
        run: takes a batch's dice and size to its end, on this process's own devices.
        most: episodes in a batch, for each device. It is halved whenever memory runs out.
    """
    hosts = one_per_process(mesh)
    if hosts is None:
        return _in_batches(run, entropy, np.arange(episodes), device_count(mesh), most, mapping)
    settings = from_each(hosts, np.array([entropy, episodes]))
    if (settings != settings[0]).any():
        raise InputError("every process must simulate with the same key and as many episodes.")
    share = -(-episodes // hosts.size)
    numbers = np.minimum(jax.process_index() * share + np.arange(share), episodes - 1)
    with failing_together(hosts):
        own = _in_batches(run, entropy, numbers, len(own_devices(mesh)), most, mapping)
    return jax.tree.map(lambda column: np.concatenate(from_each(hosts, column))[:episodes], own)


def _in_batches(
    run: Callable[[Dice, int], Outcomes],
    entropy: int,
    numbers: np.ndarray,
    devices: int,
    most: int,
    mapping: Callable[[Callable, list], Iterable],
) -> Outcomes:
    parts: list[Outcomes] = []
    done = 0
    while done < len(numbers):
        # Batches are equal, to compile once. Spare places repeat the last episode.
        count = -(-(len(numbers) - done) // (most * devices))
        each = -(-(len(numbers) - done) // (count * devices))
        size = each * devices

        def batch(first: int, size: int = size) -> Outcomes:
            own = numbers.take(np.arange(first, first + size), mode="clip")
            return run(Dice.of(entropy, own), size)

        try:
            for part in mapping(batch, list(range(done, len(numbers), size))):
                parts.append(part)
                done += size
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if each == 1:
                raise MemoryError("the device has no room for even one episode.") from error
            most = each // 2

    def joined(*columns: Any) -> np.ndarray:
        return (np.concatenate(columns) if columns[1:] else columns[0])[: len(numbers)]

    return jax.tree.map(joined, *parts)


def fitting_in(free: int, bytes_each: int, most: int) -> int:
    """How many episodes take at most half of the free memory, from 1 to `most`. It is a power of
    two, so that a small change of the free memory compiles nothing."""
    return min(most, 1 << max(0, (free // (2 * bytes_each)).bit_length() - 1))
