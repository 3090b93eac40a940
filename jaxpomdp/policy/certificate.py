"""What a policy graph is guaranteed to earn, in float64 on the host."""

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.model import Exact, Model
from jaxpomdp.model.exact import by_action
from jaxpomdp.policy.graph import PolicyGraph, require_graph


def backup_through(exact: Exact, vectors: np.ndarray, action: int, links: np.ndarray) -> np.ndarray:
    """The value of one action followed by each row of [N, Z] links: [N, S]."""
    future = np.empty((len(links), vectors.shape[1]))
    for batch in batches(len(links), exact.likelihood[action].size, 1 << 16):
        np.einsum("nzs,zs->ns", vectors[links[batch]], exact.likelihood[action], out=future[batch])
    return exact.reward[action] + exact.discount * exact.pull(future, action)


def overstatement(
    exact: Exact, vectors: np.ndarray, actions: np.ndarray, links: np.ndarray
) -> float:
    """The most by which any vector can exceed its node's true value. It may be negative.

    If no vector exceeds its own backup by more than e, induction gives e / (1 - discount).
    """
    excess = max(
        (vectors[nodes] - backup_through(exact, vectors, action, links[nodes])).max()
        for action, nodes in by_action(actions)
    )
    return float((excess + exact.rounding(vectors)) / (1 - exact.discount))


def certified(
    model: Model, vectors: np.ndarray, actions: np.ndarray, links: np.ndarray
) -> tuple[PolicyGraph, float]:
    """The graph with its vectors shifted to true lower bounds, and the reward it guarantees."""
    exact = model.exact
    vectors = vectors - overstatement(exact, vectors, actions, links)
    # Leaves room for `verify` to round differently, so that it never reports less than this.
    margin = exact.rounding(vectors) / (1 - exact.discount)
    policy = PolicyGraph(
        vectors, actions.astype(np.int32), links.astype(np.int32), objective=model.objective
    )
    return policy, float((vectors @ exact.start).max() - margin)


def verify(model: Model, policy: PolicyGraph) -> float:
    """The least reward that `policy` earns from the model's start, or the most that it costs.

    Recomputed in float64, rounding included. The policy's vectors are only a guess: wrong ones
    weaken the guarantee and cannot make it false.
    """
    require_graph(model, policy)
    model.require_discounted()
    vectors = np.asarray(policy.vectors, dtype=np.float64)
    excess = overstatement(
        model.exact, vectors, np.asarray(policy.actions), np.asarray(policy.links)
    )
    return model.sign * float((vectors @ model.exact.start).max() - excess)
