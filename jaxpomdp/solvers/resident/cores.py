"""Cutting a round's graph down to the closed core that the next round builds on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpomdp.arrays import Array, take
from jaxpomdp.backups import TRACE_OF_DOUBT
from jaxpomdp.implicit import iterated
from jaxpomdp.model.segments import summed
from jaxpomdp.solvers.resident.inputs import Advice, Beliefs, Problem
from jaxpomdp.solvers.resident.lower import EMPTY, Graph, Offer
from jaxpomdp.solvers.resident.plans import ACCELERATIONS, PASSES, Plan

_DEMAND_KEPT = 0.5  # from one round to the next
_START_SHARE = 0.05  # of the demand
_FLOW, _FLOW_STEPS = 0.6, 12  # the share of a node's demand that its links get, and for how many


class Demand(NamedTuple):
    """For each node of the core."""

    beliefs: Array  # [K, W] the weighted sum of those at which it was the best
    chances: Array  # [K, R] of its branches there


def next_core(
    plan: Plan,
    problem: Problem,
    advice: Advice,
    graph: Graph,  # the last core and the layers on it
    demand: Demand,  # for that core
    layers: Beliefs,  # [L, n]
    chances: jax.Array,  # [L x N, R]
) -> tuple[Graph, Demand, jax.Array]:
    """The nodes that matter most, closed and evaluated; their demand; their places in `graph`."""
    offer, count = Offer.whole(problem, advice, graph), len(graph.blocks)
    earlier = plan.own(_DEMAND_KEPT * demand.beliefs)
    askers = Beliefs(
        jnp.concatenate([plan.own(graph.blocks[: plan.nodes]), layers.blocks]),
        jnp.concatenate([earlier, layers.weights], dtype=jnp.float32),
    )
    winners = jax.lax.map(lambda tile: offer.best(plan, tile), askers)
    wanted = plan.summed(summed(askers.weights.sum(axis=-1).ravel(), winners.ravel(), count))
    at_start = (_START_SHARE * wanted.sum() * problem.opening_weights).astype(jnp.float32)
    wanted += summed(at_start, offer.best(plan, problem.opening), count)
    chances = jnp.concatenate([demand.chances, chances], dtype=jnp.float32)
    kept = plan.agreed(_foremost(plan, problem, graph, wanted, chances))

    def add(total: jax.Array, tile: tuple) -> tuple[jax.Array, None]:
        is_winner = (kept[:, None] == tile[0]).astype(jnp.float32)
        return total + jnp.matmul(is_winner, tile[1], precision=plan.precision), None

    # A node that is kept for its links alone goes by the belief that it was made at.
    made_at = _own_beliefs(plan, demand, layers, kept)
    beliefs = plan.summed(jax.lax.scan(add, 1e-6 * made_at, (winners, askers.weights))[0])
    core, chances = _relinked(plan, problem, advice, graph, kept, beliefs)
    return _evaluated(problem, core), Demand(beliefs, chances), kept


def _foremost(
    plan: Plan, problem: Problem, graph: Graph, wanted: jax.Array, chances: jax.Array
) -> jax.Array:
    """[K] the nodes with most demand, once that has flowed along the links. Each block has one."""

    def passed_on(_: jax.Array, flow: jax.Array) -> jax.Array:
        leaving = (_FLOW * flow[:, None] * chances).ravel()
        return wanted + summed(leaving, graph.links.ravel(), len(wanted))

    flow = jax.lax.fori_loop(0, _FLOW_STEPS, passed_on, wanted)
    flow = jnp.where(graph.blocks == EMPTY, -jnp.inf, flow)
    homes = jnp.arange(len(problem.ceiling))[:, None]
    leaders = jnp.where(graph.blocks == homes, flow, -jnp.inf).argmax(axis=1)
    flow = flow.at[leaders].set(jnp.inf, unique_indices=True)
    return (-flow).argsort()[: plan.nodes].astype(jnp.int32)


def _own_beliefs(plan: Plan, demand: Demand, layers: Beliefs, kept: jax.Array) -> jax.Array:
    """[K, W] for the nodes that this device made or has a share of, and 0 for the others."""
    numbers = plan.own(jnp.arange(plan.nodes + plan.steps * plan.lanes)).ravel()
    old = Beliefs(kept, demand.beliefs).cleaned().weights
    rows = jnp.concatenate([plan.own(old), layers.weights], dtype=jnp.float32)
    own_lanes = plan.lanes // plan.devices
    places = kept // plan.lanes * own_lanes + kept % own_lanes
    is_own = take(numbers, places) == kept
    return jnp.where(is_own[:, None], take(rows.reshape(len(numbers), -1), places), 0)


def _relinked(
    plan: Plan, problem: Problem, advice: Advice, graph: Graph, kept: jax.Array, beliefs: jax.Array
) -> tuple[Graph, jax.Array]:
    """The kept nodes, with each lost link pointed at the best of them; and their chances."""
    core = Graph(*(take(column, kept) for column in graph))
    places = jnp.full(len(graph.blocks), EMPTY, jnp.int32)
    places = places.at[kept].set(jnp.arange(plan.nodes, dtype=jnp.int32), unique_indices=True)
    core = core._replace(links=take(places, core.links))
    offer = Offer.whole(problem, advice, core)

    def relink(nodes: jax.Array) -> tuple[jax.Array, jax.Array]:
        blocks, actions, links = (take(column, nodes) for column in core[1:])
        at = Beliefs(jnp.maximum(blocks, 0), take(beliefs, nodes).astype(float)).cleaned()
        after = Beliefs(
            *problem.tables.successors(at.blocks, at.weights, actions[:, None], TRACE_OF_DOUBT)
        )
        links = jnp.where(links == EMPTY, offer.best(plan, after)[:, 0], links)
        return links, after.weights.sum(axis=-1)[:, 0]

    links, chances = plan.whole(jax.lax.map(relink, plan.own(jnp.arange(plan.nodes))))
    return core._replace(links=links), chances


def _evaluated(problem: Problem, core: Graph) -> Graph:
    """With vectors near the nodes' values, and none above its backup."""
    tables, blocks = problem.tables, jnp.maximum(core.blocks, 0)
    counts = take(tables.is_real, blocks) & (core.blocks != EMPTY)[:, None]

    def back_up(vectors: jax.Array) -> jax.Array:
        return jnp.where(counts, tables.back_up(vectors, blocks, core.actions, core.links), 0)

    def passes(vectors: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, PASSES, lambda _, last: back_up(last), vectors)

    vectors = iterated(passes, jnp.asarray(core.vectors), ACCELERATIONS)
    excess = (vectors - back_up(vectors)).max(where=counts, initial=-jnp.inf)
    return core._replace(vectors=jnp.where(counts, vectors - excess / (1 - tables.discount), 0))
