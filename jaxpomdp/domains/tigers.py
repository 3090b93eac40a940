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


def revealing_tiger(*, discount: float = 0.95) -> Model:
    """The tiger, played once. A listen is right with chance 0.8, wrong with 0.15, and with 0.05
    shows the tiger for certain.

    Its priorities ask to end up rich. The rewards are those of `tiger`.
    """
    left, right, eaten, rich = stay = np.eye(4)
    seen = np.zeros((4, 6))
    seen[:2, :4], seen[2:, 4:] = [[0.8, 0.15, 0.05, 0], [0.15, 0.8, 0, 0.05]], np.eye(2)
    return pomdp(
        transition=[stay, [eaten, rich, eaten, rich], [rich, eaten, eaten, rich]],
        observation=[seen] * 3,
        reward=[[-1, -1, 0, 0], [-100, 10, 0, 0], [10, -100, 0, 0]],
        discount=discount,
        start=(left + right) / 2,
        states=["tiger-left", "tiger-right", "eaten", "rich"],
        actions=["listen", "open-left", "open-right"],
        observations=["hear-left", "hear-right", "see-left", "see-right", "see-eaten", "see-rich"],
        priorities=[1, 1, 1, 2],
    )
