"""Helpers for many runs of different lengths held in flat arrays."""

from collections.abc import Iterator

import numpy as np

BATCH = 1 << 19  # items expanded at a time, which bounds the temporary arrays


def expand(begin: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every item of the spans `begin[i] : begin[i] + count[i]`, its i and its position."""
    owner = np.repeat(np.arange(len(count)), count)
    return owner, np.arange(len(owner)) + (begin - (np.cumsum(count) - count))[owner]


def batches(count: np.ndarray) -> Iterator[slice]:
    """Consecutive groups of spans, with about `BATCH` items in each."""
    ends = np.cumsum(np.maximum(count, 1))
    first = 0
    while first < len(count):
        last = int(np.searchsorted(ends, ends[first] + BATCH))
        yield slice(first, last)
        first = last
