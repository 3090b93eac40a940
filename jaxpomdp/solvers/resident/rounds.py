"""One round of the search, as one program for the devices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpomdp.devices import AXIS
from jaxpomdp.solvers.resident.cores import Demand, next_core
from jaxpomdp.solvers.resident.inputs import Advice, Beliefs, EpisodeDraws, Problem, TrialDraws
from jaxpomdp.solvers.resident.lower import Graph, Offer, backed_up, grown, worth
from jaxpomdp.solvers.resident.plans import Plan
from jaxpomdp.solvers.resident.upper import Keys, Points, bounds_at, tightened
from jaxpomdp.solvers.resident.walks import Episodes, episodes_walked, trials_walked


class Kept(NamedTuple):
    """What every device holds from one round to the next."""

    core: Graph
    demand: Demand
    points: Points


class Outcome(NamedTuple):
    graph: Graph  # the last core, and the layers built on it
    roots: jax.Array  # [K] the nodes of `graph` that matter most
    values: jax.Array  # [3, O] at the opening's points: of `graph`, of the new core, and above


def _round(
    plan: Plan,
    problem: Problem,
    advice: Advice,
    kept: Kept,
    episodes: Episodes,
    draws: tuple[EpisodeDraws, TrialDraws],
) -> tuple[Kept, Episodes, Outcome]:
    core, demand, points = kept
    keys = Keys.of(problem, points)
    episodes, walked = episodes_walked(plan, problem, advice, core, episodes, draws[0])
    tried = trials_walked(plan, problem, advice, core, points, keys, draws[1])
    points, keys = tightened(plan, problem, points, keys, tried)
    layers = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), walked, tried)
    graph, chances = backed_up(plan, problem, advice, core, layers)
    core, demand, roots = next_core(plan, problem, advice, graph, demand, layers, chances)
    opening = problem.opening
    values = [
        worth(each, Offer.whole(problem, advice, each).best(plan, opening), opening)
        for each in (graph, core)
    ]
    values.append(bounds_at(problem, points, keys, opening).values + problem.rounding)
    return Kept(core, demand, points), episodes, Outcome(graph, roots, jnp.stack(values))


def traced(plan: Plan, mesh: Mesh) -> Any:
    """The round under jit, with each device taking its share of the episodes and trials."""
    whole, by_lane, by_step = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)
    inputs, outputs = (whole, whole, whole, by_lane, by_step), (whole, by_lane, whole)
    one = functools.partial(_round, plan)
    mapped = jax.shard_map(one, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    return jax.jit(mapped, in_shardings=tuple(NamedSharding(mesh, spec) for spec in inputs))


@jax.jit(static_argnames="plan")
def resized(kept: Kept, plan: Plan) -> Kept:
    """With empty slots added, for a larger plan."""
    return Kept(*map(grown, kept, (plan.nodes, plan.nodes, plan.points)))


def idle_episodes(plan: Plan, width: int) -> Episodes:
    count = plan.episodes
    beliefs = Beliefs(np.zeros(count, np.int32), np.zeros((count, width)))
    return Episodes(beliefs, np.zeros(count, np.int64), np.zeros(count, bool))
