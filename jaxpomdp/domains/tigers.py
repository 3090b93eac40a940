"""The tiger problem."""

import numpy as np

from jaxpomdp.model import Model, pomdp


def tiger(*, discount: float = 0.95) -> Model:
    """A tiger is behind one of two doors. Listening costs 1 and is right 85% of the time.

    Opening its door costs 100 and the other pays 10; then the tiger is placed anew.
    """
    sides = ["tiger-left", "tiger-right"]
    coin = np.full((2, 2), 0.5)
    return pomdp(
        transition=[np.eye(2), coin, coin],
        observation=[[[0.85, 0.15], [0.15, 0.85]], coin, coin],
        reward=[[-1, -1], [-100, 10], [10, -100]],
        discount=discount,
        states=sides,
        actions=["listen", "open-left", "open-right"],
        observations=sides,
    )
