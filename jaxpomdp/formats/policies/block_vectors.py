"""Vectors that each cover one observed state, as SARSOP keeps them."""

from typing import Any

import jax
import numpy as np

from jaxpomdp.arrays import Array
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Layout
from jaxpomdp.model.core import Objective
from jaxpomdp.policy.block_graph import BlockGraph
from jaxpomdp.policy.vectors import AlphaVectors, BlockVectors


def by_observed_state(layout: Layout, narrow: np.ndarray, blocks: np.ndarray) -> BlockVectors:
    """From [K, W] vectors, and the [K] blocks of `layout` that they cover."""
    elsewhere = narrow.min() - abs(narrow.min()) - 1  # so that no vector wins outside its block
    no_wide = np.empty((0, layout.num_states))
    return BlockVectors(narrow, blocks, layout.states, np.array(elsewhere), no_wide)


@jax.tree_util.register_pytree_node_class
class ObservedVectors(AlphaVectors):
    """Acts by the best vector of the current observed state: a `BlockGraph` without its links."""

    stored: BlockVectors
    _graph: BlockGraph

    def __init__(self, stored: BlockVectors, actions: Array, objective: Objective) -> None:
        graph = BlockGraph(stored, actions, np.empty((0, 0), np.int32), objective)
        vars(self).update(stored=stored, actions=actions, objective=objective, _graph=graph)

    def tree_flatten(self) -> tuple[tuple, Objective]:
        return (self.stored, self.actions), self.objective

    @classmethod
    def tree_unflatten(cls, objective: Objective, leaves: Any) -> "ObservedVectors":
        stored, actions = leaves
        return cls(stored, actions, objective)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._graph.shape

    @property
    def layout(self) -> Layout:
        return self._graph.layout

    @property
    def by_block(self) -> BlockVectors:
        return self.stored

    @property
    def vectors(self) -> np.ndarray:
        return self._graph.vectors

    def written_out(self, nodes: np.ndarray) -> np.ndarray:
        return self._graph.written_out(nodes)

    def value(self, belief: Any) -> Array:
        return self._graph.value(belief)

    def best(self, belief: Any) -> tuple[Array, Array]:
        return self._graph.best(belief)

    def rescaled(self) -> "ObservedVectors":
        centred, _ = self._graph._centred()
        scale = -centred.narrow.min() or 1
        stored = centred._replace(narrow=centred.narrow / scale, elsewhere=np.array(-2.0))
        return ObservedVectors(stored, self.actions, "reward")

    def _check_vectors(self, model: Model) -> None:
        self._graph._check_vectors(model)


def written_out(policy: AlphaVectors, nodes: slice) -> np.ndarray:
    """Some of a policy's vectors over every state, [N, S], however it stores them."""
    if isinstance(policy, BlockGraph | ObservedVectors):
        return policy.written_out(np.arange(nodes.start, nodes.stop))
    return np.asarray(policy.vectors[nodes], np.float64)


def start_value(model: Model, policy: AlphaVectors) -> float:
    """What the vectors claim from the start, whose observed state is seen before one is chosen."""
    start = np.asarray(model.start)
    if model.observed is None or isinstance(policy, BlockGraph | ObservedVectors):
        return float(policy.value(start))
    layout = Layout.of(model.observed)
    values = np.einsum("kxw,xw->kx", layout.cut(np.asarray(policy.vectors)), layout.cut(start))
    return model.sign * float(values.max(axis=0).sum())
