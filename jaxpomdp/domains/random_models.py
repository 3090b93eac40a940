"""Seeded random models of any size."""

import numpy as np
import scipy.sparse

from jaxpomdp.errors import require_count
from jaxpomdp.model import Model, pomdp
from jaxpomdp.model.limits import check_entries, check_sizes

_FULL_UP_TO_STATES = 64
_DEFAULT_BRANCHING = 8


def random_pomdp(
    states: int = 8,
    actions: int = 3,
    observations: int = 4,
    seed: int = 0,
    *,
    branching: int | None = None,
    discount: float = 0.95,
) -> Model:
    """Rows drawn uniformly from the simplex, rewards from [-1, 1], and a uniform start.

    A move reaches at most `branching` states: by default all of up to 64 states, else 8.
    """
    states = require_count("states", states)
    actions = require_count("actions", actions)
    observations = require_count("observations", observations)
    if branching is None:
        branching = states if states <= _FULL_UP_TO_STATES else _DEFAULT_BRANCHING
    branching = min(require_count("branching", branching), states)
    check_sizes(states, actions, observations)
    num_rows = actions * states
    check_entries("transition", num_rows * branching)

    rng = np.random.default_rng(require_count("seed", seed, least=0))
    if branching == states:
        targets = np.tile(np.arange(states), num_rows)
    else:
        targets = rng.integers(states, size=num_rows * branching)  # repeats add up
    weights = rng.dirichlet(np.ones(branching), num_rows).ravel()
    row_starts = np.arange(num_rows + 1) * branching
    return pomdp(
        transition=scipy.sparse.csr_array((weights, targets, row_starts), (num_rows, states)),
        observation=rng.dirichlet(np.ones(observations), (actions, states)),
        reward=rng.uniform(-1, 1, (actions, states)),
        discount=discount,
    )
