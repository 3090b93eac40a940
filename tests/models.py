"""Seeded random models, each as a jaxpomdp model and as the oracles' dense tables."""

import numpy as np
from hypothesis import strategies as st

import jaxpomdp as jp
from jaxpomdp import reference

# Few shapes, so that examples share their compiled kernels.
SHAPES = [(2, 3, 2), (3, 5, 4)]


def distributions(rng, shape, zeros=0.4):
    weights = rng.random(shape) * (rng.random(shape) > zeros)
    np.put_along_axis(weights, rng.integers(shape[-1], size=(*shape[:-1], 1)), 1.0, axis=-1)
    return weights / weights.sum(axis=-1, keepdims=True)


def random_dense(seed, shape=(3, 5, 4), discount=0.8):
    """The zeros of the transitions depend on the shape alone, since a new pattern compiles anew."""
    rng = np.random.default_rng(seed)
    actions, states, observations = shape
    pattern = distributions(np.random.default_rng(0), (actions, states, states), zeros=0.8) > 0
    pattern[0, 0] = True  # one full row, for a second bucket
    transition = pattern * (0.05 + rng.random(pattern.shape))
    return reference.Dense(
        transition / transition.sum(axis=-1, keepdims=True),
        distributions(rng, (actions, states, observations)),
        rng.normal(size=(actions, states)),
        discount,
        distributions(rng, (states,)),
    )


def build(dense, storage="auto", objective="reward"):
    """The same problem either way: a cost model gets the negated rewards."""
    tables = dense._asdict()
    reward = tables.pop("reward")
    tables[objective] = reward if objective == "reward" else -reward
    return jp.pomdp(**tables, storage=storage)


def as_dense(model):
    return reference.Dense(
        model.dense_transition(), model.observation, model.reward, model.discount, model.start
    )


@st.composite
def cases(draw, discounts=(0.0, 0.5, 0.9)):
    """A model, its dense tables, and a generator for anything else."""
    seed = draw(st.integers(0, 10_000))
    dense = random_dense(seed, draw(st.sampled_from(SHAPES)), draw(st.sampled_from(discounts)))
    storage = draw(st.sampled_from(["dense", "sparse"]))
    model = build(dense, storage, draw(st.sampled_from(["reward", "cost"])))
    return model, dense, np.random.default_rng(seed + 1)
