"""The policy graph of a model that has several blocks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, best_by_label, best_on_host, contract, is_traced
from jaxpomdp.errors import InputError
from jaxpomdp.model import Model, Names, checks
from jaxpomdp.model.blocks import Layout, Points
from jaxpomdp.model.core import Objective, sign_of
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.vectors import require_sensible


class BlockVectors(NamedTuple):
    """K vectors that each cover one block, then M that cover every state."""

    narrow: Array  # [K, W]
    blocks: Array  # [K]
    states: Array  # [X, W] those of each block, and -1 in spare places
    elsewhere: Array  # [] a narrow vector's value outside its block: the least of any policy
    wide: Array  # [M, S]; none where the blocks are the observed states


@jax.tree_util.register_pytree_node_class
class BlockGraph(PolicyGraph):
    """Stores each vector for its own block alone. `vectors` is written out only if it is read."""

    stored: BlockVectors

    def __init__(
        self, stored: BlockVectors, actions: Array, links: Array, objective: Objective
    ) -> None:
        vars(self).update(stored=stored, actions=actions, links=links, objective=objective)

    def tree_flatten(self) -> tuple[tuple, Objective]:
        return (self.stored, self.actions, self.links), self.objective

    @classmethod
    def tree_unflatten(cls, objective: Objective, leaves: Any) -> "BlockGraph":
        stored, actions, links = leaves
        return cls(stored, actions, links, objective)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.actions), self.stored.wide.shape[1]

    @property
    def sees_block(self) -> bool:
        return len(self.stored.wide) == 0

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(np.asarray(self.stored.states), self.shape[1])

    @property
    def narrow(self) -> Array:
        return self.stored.narrow

    @property
    def homes(self) -> np.ndarray:
        return np.asarray(self.stored.blocks)

    def only(self, nodes: np.ndarray) -> "BlockGraph":
        narrow, blocks, states, elsewhere, wide = self.stored
        inside, rest = nodes[nodes < len(narrow)], nodes[nodes >= len(narrow)] - len(narrow)
        stored = BlockVectors(narrow[inside], blocks[inside], states, elsewhere, wide[rest])
        graph = BlockGraph(stored, self.actions[nodes], self.links[nodes], self.objective)
        vars(graph)["layout"] = self.layout
        return graph

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        return self.written_out(np.arange(len(self.actions)))

    def written_out(self, nodes: np.ndarray) -> np.ndarray:
        """The [N, S] vectors of some nodes."""
        narrow, blocks, _, elsewhere, wide = map(np.asarray, self.stored)
        inside = np.minimum(nodes, len(narrow) - 1)
        vectors = self.layout.spread(Points(blocks[inside], narrow[inside]), float(elsewhere))
        vectors[nodes > inside] = wide[nodes[nodes > inside] - len(narrow)]
        return vectors

    def value(self, belief: Any) -> Array:
        """As for any graph. A belief that spans observed states gets the mean of their values."""
        return sign_of(self.objective) * self._choose(belief)[0]

    def best(self, belief: Any) -> tuple[Array, Array]:
        values, nodes, spans = self._choose(belief)
        if self.sees_block and not is_traced(spans) and spans.any():
            raise InputError(
                "this belief spans several observed states, and the action depends on which one "
                "is seen; give the belief after seeing it."
            )
        return values, nodes

    def _choose(self, belief: Any) -> tuple[Array, Array, Array]:
        """Values, best nodes, and whether each belief spans blocks."""
        beliefs = checks.beliefs(belief, Names("state", self.shape[1]))
        on_host = isinstance(beliefs, np.ndarray) and isinstance(self.stored.narrow, np.ndarray)
        choose: Any = self._choose_on_host if on_host else _choose_on_device
        flat = beliefs.reshape(-1, self.shape[1])
        chosen = choose(flat) if on_host else choose(flat, *self._centred())
        values, nodes, spans = (array.reshape(beliefs.shape[:-1])[()] for array in chosen)
        return values, nodes, spans

    def _centred(self) -> tuple[BlockVectors, Array]:
        """Values near 0, which float32 can still tell apart, and what was taken off them."""
        narrow, blocks, states, elsewhere, wide = self.stored
        centre = narrow.max()
        return BlockVectors(
            narrow - centre, blocks, states, elsewhere - centre, wide - centre
        ), centre

    def _choose_on_host(self, beliefs: np.ndarray) -> tuple[np.ndarray, ...]:
        narrow, blocks, _, elsewhere, wide = map(np.asarray, self.stored)
        owners, pieces = self.layout.pieces(beliefs)
        scores, winners = best_by_label(pieces.weights, pieces.blocks, narrow, blocks)
        spans = np.bincount(owners, minlength=len(beliefs)) > 1
        if self.sees_block:
            firsts = owners.searchsorted(np.arange(len(beliefs)))
            return np.bincount(owners, scores, len(beliefs)), winners[firsts], spans
        values, nodes = best_on_host(beliefs, wide)
        nodes += len(narrow)
        scores += elsewhere * np.maximum(
            beliefs.sum(axis=1)[owners] - pieces.weights.sum(axis=1), 0
        )
        np.maximum.at(values, owners, scores)
        wins = scores == values[owners]
        nodes[owners[wins]] = winners[wins]
        return values, nodes, spans

    def _check_vectors(self, model: Model) -> None:
        narrow, blocks, states, elsewhere, wide = map(np.asarray, self.stored)
        count = len(self.actions) - len(wide)
        checks.require_shape("the policy", self.shape[1:], (model.num_states,), "state")
        checks.require_shape("the policy", narrow.shape, (count, states.shape[1]), "node, place")
        checks.require_shape("the policy's blocks", blocks.shape, (count,), "node")
        Names("block", len(states)).indices(blocks)
        members = np.asarray(model.states.indices(states[states != -1]))
        is_bare = (states < 0).all(axis=1).any() or len(np.unique(blocks)) < len(states)
        if is_bare or np.bincount(members).max() > 1:
            raise InputError("the policy's blocks overlap, or one has no state or no node.")
        for vectors in narrow, elsewhere, wide:
            require_sensible(vectors)
        observed = model.observed
        if self.sees_block != (observed is not None) or not (
            observed is None or np.array_equal(states, Layout.of(observed).states)
        ):
            raise InputError("the policy was made for a model with other observed states.")


@jax.jit
def _choose_on_device(
    beliefs: jax.Array, stored: BlockVectors, centre: jax.Array
) -> tuple[jax.Array, ...]:
    parts = jnp.where(stored.states >= 0, beliefs[:, stored.states], 0).swapaxes(0, 1)  # [X, N, W]
    masses = parts.sum(axis=2)
    scores = jax.lax.map(
        lambda node: contract("nw,w->n", parts[node[0]], node[1]), (stored.blocks, stored.narrow)
    )  # [K, N]
    spans = (masses > 0).sum(axis=0) > 1
    if len(stored.wide) == 0:
        values = jax.ops.segment_max(scores, stored.blocks, len(parts)).sum(axis=0)
        is_inside = stored.blocks[:, None] == masses.argmax(axis=0)
        return values + centre, jnp.where(is_inside, scores, -jnp.inf).argmax(axis=0), spans
    outside = beliefs.sum(axis=1) - masses
    scores += stored.elsewhere * jnp.where(outside > 1e-6, outside, 0)[stored.blocks]
    scores = jnp.concatenate([scores, contract("ms,ns->mn", stored.wide, beliefs)])
    return scores.max(axis=0) + centre, scores.argmax(axis=0), spans
