"""Backups on the device. A round builds layers of nodes on top of a closed graph."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, pick, take
from jaxpomdp.backups import TRACE_OF_DOUBT, best_in_pages
from jaxpomdp.solvers.resident.inputs import Advice, Beliefs, Problem, either
from jaxpomdp.solvers.resident.plans import Plan

EMPTY = -1  # the block of a slot that holds nothing


class Graph(NamedTuple):
    """No vector exceeds its backup, but for rounding."""

    vectors: Array  # [K, W]
    blocks: Array  # [K]
    actions: Array  # [K]
    links: Array  # [K, R] by branch


class Offer(NamedTuple):
    """Nodes to pick from. Scores only ever guide choices."""

    rows: jax.Array  # [K, W] their vectors, centred and scaled, in float32
    blocks: jax.Array  # [K]
    nodes: jax.Array  # [K]

    @classmethod
    def of(cls, problem: Problem, advice: Advice, graph: Graph, nodes: jax.Array) -> "Offer":
        scaled = (take(graph.vectors, nodes) - advice.centre) / problem.scale
        rows = jnp.clip(scaled, -1e30, 1e30).astype(jnp.float32)
        return cls(rows, take(graph.blocks, nodes), nodes)

    @classmethod
    def whole(cls, problem: Problem, advice: Advice, graph: Graph) -> "Offer":
        return cls.of(problem, advice, graph, jnp.arange(len(graph.blocks), dtype=jnp.int32))

    def best(self, plan: Plan, beliefs: Beliefs) -> jax.Array:
        """The best node in its block for each of [...] beliefs."""
        blocks = beliefs.blocks.ravel()
        queries = beliefs.weights.reshape(len(blocks), -1).astype(jnp.float32)

        def scores(_: jax.Array) -> jax.Array:
            products = jnp.einsum("qw,kw->qk", queries, self.rows, precision=plan.precision)
            return jnp.where(blocks[:, None] == self.blocks, products, -jnp.inf)

        _, places = best_in_pages(scores, 0, len(self.rows), len(self.rows), queries)
        return take(self.nodes, places).reshape(beliefs.blocks.shape)


def worth(graph: Graph, nodes: jax.Array, beliefs: Beliefs) -> jax.Array:
    """The value of [...] nodes, each at its own belief."""
    return (take(graph.vectors, nodes) * beliefs.weights).sum(axis=-1)


class Lookahead(NamedTuple):
    q_values: jax.Array  # [N, A]
    links: jax.Array  # [N, A, R]
    chances: jax.Array  # [N, A, R]

    @classmethod
    def at(
        cls, plan: Plan, problem: Problem, graph: Graph, offer: Offer, beliefs: Beliefs
    ) -> "Lookahead":
        after = Beliefs(*problem.tables.successors(*beliefs, doubt=TRACE_OF_DOUBT))
        links = offer.best(plan, after)
        q_values = problem.tables.q_values(*beliefs, worth(graph, links, after))
        return cls(q_values, links, after.weights.sum(axis=-1))

    @property
    def actions(self) -> jax.Array:
        return self.q_values.argmax(axis=1).astype(jnp.int32)


def backed_up(
    plan: Plan, problem: Problem, advice: Advice, core: Graph, layers: Beliefs
) -> tuple[Graph, jax.Array]:
    """The core, followed by a node for each of [L, N] beliefs; and those nodes' [L x N, R] chances.

    The last layer goes first. Each sees the core, and the best nodes for the layer after it. A node
    that gains nothing is left empty.
    """
    size, lanes = plan.nodes, plan.lanes
    graph = grown(core, size + plan.steps * lanes)
    offer = Offer.of(problem, advice, graph, jnp.arange(size + lanes, dtype=jnp.int32))

    def step(carry: tuple[Graph, Offer], layer: tuple[jax.Array, Beliefs]) -> tuple[Any, Any]:
        (graph, offer), (first, beliefs) = carry, layer
        ahead = Lookahead.at(plan, problem, graph, offer, beliefs)
        actions, holders = ahead.actions, offer.best(plan, beliefs)
        links = pick(ahead.links, actions)
        vectors = problem.tables.back_up(graph.vectors, beliefs.blocks, actions, links)
        gains = ahead.q_values.max(axis=1) - worth(graph, holders, beliefs)
        blocks = jnp.where(gains > 1e-7 * problem.scale, beliefs.blocks, EMPTY)
        new, holders = plan.gathered((Graph(vectors, blocks, actions, links), holders))
        graph = _written(graph, new, first)
        best = either(new.blocks == EMPTY, holders, first + jnp.arange(lanes, dtype=jnp.int32))
        offer = _written(offer, Offer.of(problem, advice, graph, best), size)
        return (graph, offer), pick(ahead.chances, actions)

    firsts = size + lanes * jnp.arange(plan.steps, dtype=jnp.int32)
    (graph, _), chances = jax.lax.scan(step, (graph, offer), (firsts, layers), reverse=True)
    return graph, plan.whole(chances)


def grown(slots: Any, size: int) -> Any:
    """A graph, or any such tuple of columns with `blocks`, with empty slots up to `size`."""

    def pad(name: str, rows: Array) -> jax.Array:
        padding = [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding, constant_values=EMPTY * (name == "blocks"))

    return type(slots)(*map(pad, slots._fields, slots))


def _written(columns: Any, rows: Any, first: jax.Array | int) -> Any:
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(
            old, new, first, 0, allow_negative_indices=False
        ),
        columns,
        rows,
    )
