"""Inspecting and maintaining a bridge that wears out."""

import numpy as np

from jaxpomdp.model import Model, pomdp

# Rows are the states: sound, worn, cracked and failed.
_AGEING = np.array([[0.9, 0.1, 0, 0], [0, 0.8, 0.2, 0], [0, 0, 0.75, 0.25], [0, 0, 0, 1]])
_PATCHING = np.array([[1, 0, 0, 0], [0.9, 0.1, 0, 0], [0, 0.3, 0.6, 0.1], [0, 0, 0, 1]])
_REBUILDING = np.array([[1, 0, 0, 0]] * 4)
_YEARLY_COST = np.array([0, 0, 5, 300])

# Columns are the observations: nothing, good, fair, poor and collapse.
_COLLAPSE = [0, 0, 0, 0, 1]
_UNSEEN = [[1, 0, 0, 0, 0]] * 3 + [_COLLAPSE]
_BY_EYE = [[0, 0.75, 0.2, 0.05, 0], [0, 0.3, 0.5, 0.2, 0], [0, 0.1, 0.35, 0.55, 0], _COLLAPSE]
_BY_SCAN = [[0, 0.97, 0.03, 0, 0], [0, 0.04, 0.93, 0.03, 0], [0, 0, 0.04, 0.96, 0], _COLLAPSE]


def bridge(*, discount: float = 0.9) -> Model:
    """A new bridge goes from sound to worn, cracked and failed. Only a failure shows by itself.

    Each year its owner waits, takes a cheap look, pays for an accurate scan, patches it, which
    mends wear but seldom a crack, or rebuilds it. A year costs 5 more if it is cracked, and 300
    more if it has failed.
    """
    choices = {  # the price, what it does, and what it shows
        "wait": (0, _AGEING, _UNSEEN),
        "look": (1, _AGEING, _BY_EYE),
        "scan": (8, _AGEING, _BY_SCAN),
        "patch": (50, _PATCHING, _UNSEEN),
        "rebuild": (150, _REBUILDING, _UNSEEN),
    }
    prices, transition, observation = zip(*choices.values(), strict=True)
    return pomdp(
        transition=transition,
        observation=observation,
        cost=np.add.outer(prices, _YEARLY_COST),
        discount=discount,
        start="sound",
        states=["sound", "worn", "cracked", "failed"],
        actions=list(choices),
        observations=["nothing", "good", "fair", "poor", "collapse"],
    )
