"""Fixed points of discounted backups on the host, and what any iterate proves about them."""

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_MEMORY = 8  # past steps that Anderson acceleration combines
_MOST_REMEMBERED = 1 << 24  # numbers in those steps
_NOISE = 16 * np.finfo(np.float64).eps


class Iterate(NamedTuple):
    """`image` is the backup of `point`."""

    point: np.ndarray
    image: np.ndarray
    least: float  # of image - point
    most: float

    def interval(self, discount: float, rounding: float = 0.0) -> tuple[float, float]:
        """The range of (fixed point - image), for a monotone backup that discounts constants."""
        low, high = discount * self.least - rounding, discount * self.most + rounding
        return low / (1 - discount), high / (1 - discount)


def iterates(
    backup: Callable[[np.ndarray], np.ndarray], point: np.ndarray, tolerance: float
) -> Iterator[Iterate]:
    """Anderson-accelerated iteration, until no residual exceeds `tolerance` or float64 noise.

    Extrapolation can stray on a backup with a max. It then gives way, for a growing number of
    steps, to plain iteration from the best point so far, which always contracts.
    """
    depth = int(np.clip(_MOST_REMEMBERED // point.size, 1, _MEMORY))
    residual_steps, image_steps = np.empty((2, depth, point.size))
    gram = np.zeros((depth, depth))
    best_size, best_image = np.inf, point
    previous: tuple[np.ndarray, np.ndarray] | None = None
    stored = misses = plain_steps = failures = 0
    while True:
        image = backup(point)
        residual = (image - point).ravel()
        current = Iterate(point, image, float(residual.min()), float(residual.max()))
        yield current
        size = max(current.most, -current.least)
        if size <= max(tolerance, _NOISE * np.abs(image).max()):
            return
        if size < best_size:
            best_size, best_image, misses = size, image, 0
        else:
            misses += 1
        if misses > 2 * _MEMORY:
            if previous is None:  # plain steps stall only at the limit of float64
                return
            failures += 1
            image, previous, stored, misses, plain_steps = best_image, None, 0, 0, 4 << failures
        if plain_steps:
            point, plain_steps = image, plain_steps - 1
            continue
        point = image
        if previous is not None:
            slot, stored = stored % depth, stored + 1
            used = min(stored, depth)
            residual_steps[slot], image_steps[slot] = (
                residual - previous[0],
                (image - previous[1]).ravel(),
            )
            gram[slot, :used] = gram[:used, slot] = residual_steps[:used] @ residual_steps[slot]
            ridge = np.diag(1e-12 * gram.diagonal()[:used] + 1e-14 * size**2 + 1e-300)
            weights = np.linalg.solve(gram[:used, :used] + ridge, residual_steps[:used] @ residual)
            point = image - (weights @ image_steps[:used]).reshape(image.shape)
        previous = residual, image


def last(steps: Iterator[Iterate]) -> Iterate:
    return collections.deque(steps, maxlen=1)[0]
