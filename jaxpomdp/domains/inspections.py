"""Whether to pay for a test before deciding on a repair."""

import numpy as np

from jaxpomdp.errors import require_amount
from jaxpomdp.model import Model, pomdp


def inspection(fee: float = 0.0) -> Model:
    """A device is healthy with probability 0.6, and there are two decisions to make about it.

    Running it costs 9 if it is faulty and repairing it costs 3; either ends the problem. A test
    costs `fee`, and reads positive for 80% of healthy devices and 20% of faulty ones. A device
    that is still undecided at the horizon is repaired.
    """
    fee = require_amount("fee", fee)
    finish, coin = [[0, 0, 1]] * 3, np.full((3, 2), 0.5)
    return pomdp(
        transition=[finish, finish, np.eye(3)],
        observation=[coin, coin, [[0.8, 0.2], [0.2, 0.8], [0.5, 0.5]]],
        cost=[[0, 9, 0], [3, 3, 0], [fee, fee, 0]],
        discount=1.0,
        horizon=2,
        terminal_value=[3, 3, 0],
        start=[0.6, 0.4, 0],
        states=["healthy", "faulty", "done"],
        actions=["run", "repair", "test"],
        observations=["positive", "negative"],
        terminal=["done"],
    )
