"""`simulate`: its settings, the host loop over batches of episodes, and its result."""

import dataclasses
import functools
import math
from collections.abc import Set
from typing import Any

import jax
import numpy as np

from jaxpomdp.arrays import batches, is_traced
from jaxpomdp.belief import Sighting, given_observed
from jaxpomdp.errors import InputError, require_count
from jaxpomdp.model import Model, require_model
from jaxpomdp.policy.agent import decision_rule
from jaxpomdp.policy.graph import PolicyGraph
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.simulation.episodes import Episodes, Links, Trajectories, World, advance

MAX_EPISODES = 100_000_000
MAX_STEPS = 100_000_000
MAX_RECORDED = 1_000_000_000  # numbers in the trajectories
_TAIL = 1e-6  # the share of the discounted weight that the default length leaves out
_STRETCH = 32  # steps in one call of the kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """Discounted returns, as rewards or costs like the model's."""

    mean: float
    stderr: float  # NaN for a single episode
    steps: int  # the most in an episode
    surprises: int  # observations that the assumed model ruled out
    returns: np.ndarray = dataclasses.field(repr=False)  # [E]
    lengths: np.ndarray = dataclasses.field(repr=False)  # [E]
    trajectories: Trajectories | None = dataclasses.field(repr=False)


def simulate(
    key: jax.Array | int,
    model: Model,
    policy: Any,
    *,
    episodes: int = 1000,
    steps: int | None = None,
    stop_at: Any = (),
    true_model: Model | None = None,
    trajectories: bool = False,
) -> Simulation:
    """Run `episodes` independent episodes. The same key, or seed, gives the same result.

    Args:
        policy: a `PolicyGraph`, whose links are followed; anything with `action(belief)`; or a
            JAX function from an [S] belief to an action index or to [A] probabilities.
        steps: by default the horizon, or enough to leave out a millionth of the discounted weight.
        stop_at: a state, or several, whose arrival ends an episode, as a terminal state's does.
        true_model: the world's start, moves, observations, rewards and discount, where they are
            not those of `model`, which the policy's belief goes on assuming.
        trajectories: also return every step.
    """
    world = model if true_model is None else true_model
    _require_same_axes(model, world)
    episodes, steps = require_count("episodes", episodes, most=MAX_EPISODES), _steps(world, steps)
    if trajectories and episodes * steps * (model.num_states + 4) > MAX_RECORDED:
        raise InputError(
            f"the trajectories would hold more than {MAX_RECORDED:,} numbers; "
            "ask for fewer episodes or steps."
        )
    stops = np.zeros(model.num_states, bool)
    stops[model.states.indices(list(stop_at) if isinstance(stop_at, Set) else stop_at)] = True
    if world.terminal is not None:
        stops |= world.terminal
    runner = _Runner(model, world, policy, stops, steps, trajectories, _generator(key))
    floats = 4 * _STRETCH + (model.exact.reward.size if runner.tracks_beliefs else 0)
    count = len(list(batches(episodes, floats, 1 << 22)))
    parts = [runner.run(-(-episodes // count)) for _ in range(count)]  # equal, to compile once
    returns, lengths, surprises, records = jax.tree.map(
        lambda *p: np.concatenate(p)[:episodes], *parts
    )
    stderr = float(returns.std(ddof=1)) / math.sqrt(episodes) if episodes > 1 else math.nan
    return Simulation(
        float(returns.mean()), stderr, steps, int(surprises.sum()), returns, lengths, records
    )


def _require_same_axes(model: Model, world: Model) -> None:
    require_model(model)
    require_model(world, "true_model")
    for assumed, true in zip(model.axes, world.axes, strict=True):
        if len(assumed) != len(true):
            raise InputError(f"true_model needs as many {true.kind}s as model.")
        for name in assumed.positions.keys() & true.positions.keys():
            if assumed.index(name) != true.index(name):
                raise InputError(f"true_model must list its {true.kind}s in model's order.")
    if not (
        model.observed is None
        or world.observed is None
        or np.array_equal(model.observed, world.observed)
    ):
        raise InputError("true_model must give each state the same observed state as model.")


def _generator(key: Any) -> np.random.Generator:
    """NumPy supplies the uniforms: on a CPU it is quicker than JAX, and needs no compiling."""
    if is_traced(key):
        raise InputError("simulate batches its own episodes; call it outside jit and vmap.")
    if isinstance(key, jax.Array) and key.dtype != np.int32:
        return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    return np.random.default_rng(require_count("the key or seed", key, 0))


def _steps(world: Model, steps: int | None) -> int:
    if world.discount is None:
        world.require_discounted()
    if steps is not None:
        return require_count("steps", steps, most=world.horizon or MAX_STEPS)
    if world.horizon is not None:
        return world.horizon
    if world.exact.discount == 1:
        raise InputError("discount 1 without a horizon gives episodes no length; set steps.")
    enough = math.ceil(math.log(_TAIL) / math.log(max(world.exact.discount, _TAIL)))
    return require_count("the steps that this discount needs", enough, most=MAX_STEPS)


class _Runner:
    def __init__(
        self,
        model: Model,
        world: Model,
        policy: Any,
        stops: np.ndarray,
        steps: int,
        records: bool,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._true, self._stops = model, world, stops
        self._steps, self._records, self._rng = steps, records, rng
        self._dtype = np.dtype(jax.numpy.result_type(float))
        masks = [mask for mask in (model.allowed, world.allowed) if mask is not None]
        allowed = functools.reduce(np.logical_and, masks) if masks else None
        self._world = World(world.sampler(), *jax.device_put((stops, model.observed, allowed)))
        rule = decision_rule(model, policy)
        self._graph = policy if isinstance(policy, PolicyGraph) else None
        self._first_nodes: dict[int, int] = {}  # by observed state
        if isinstance(policy, PolicyGraph):
            offsets = None if model.colours is None else model.colours * model.num_observations
            links = policy.actions.astype(np.int32), policy.links.astype(np.int32), offsets
            runnable: Any = Links(*jax.device_put(links))
        elif isinstance(policy, AlphaVectors):
            runnable = jax.device_put(jax.tree_util.Partial(AlphaVectors.action, policy.rescaled()))
        else:
            # A new function, traced anew: what the rule reads may have changed since the last call.
            runnable = jax.tree_util.Partial(lambda belief: rule(belief))
        self._policy = runnable
        self.tracks_beliefs = self._graph is None or records or world is not model

    def _starts(self, states: np.ndarray) -> np.ndarray:
        """[N, S] what the agent believes on finding itself in each of [N] states."""
        start, observed = self._model.exact.start, self._model.observed
        if observed is None:
            return np.broadcast_to(start, (len(states), len(start)))
        return given_observed(start, Sighting(observed, observed[states]))

    def _nodes(self, graph: PolicyGraph, states: np.ndarray) -> np.ndarray:
        """[E] first nodes. Observed states take turns, since each one's start is [S]."""
        observed = self._model.observed
        labels = np.zeros_like(states) if observed is None else observed[states]
        distinct, examples, inverse = np.unique(labels, return_index=True, return_inverse=True)
        for label, state in zip(distinct.tolist(), states[examples], strict=True):
            if label not in self._first_nodes:
                self._first_nodes[label] = int(graph.best(self._starts(state[None])[0])[1])
        return np.array([self._first_nodes[label] for label in distinct.tolist()], np.int32)[
            inverse
        ]

    def _require_lawful(self, episodes: Episodes) -> None:
        if np.asarray(episodes.misfires).any():
            raise InputError(
                f"the policy returned an action outside 0 to {self._model.num_actions - 1}, "
                "or probabilities that do not sum to 1."
            )
        actions, states = np.asarray(episodes.forbidden), np.asarray(episodes.states)
        for model in self._model, self._true:
            model.structure.require_allowed(
                model.actions, actions[actions >= 0], states[actions >= 0]
            )

    def run(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, Trajectories | None]:
        """The returns, lengths, surprises and trajectories of `count` episodes."""
        exact, zeros = self._true.exact, np.zeros(count, np.int32)
        tables = self._model.stated_tables() if self.tracks_beliefs else None
        states = self._rng.choice(len(exact.start), count, p=exact.start).astype(np.int32)
        episodes: Any = Episodes(
            states,
            None if self._graph is None else self._nodes(self._graph, states),
            self._starts(states).astype(self._dtype, order="C") if self.tracks_beliefs else None,
            lengths=zeros,
            surprises=zeros,
            misfires=zeros > 0,
            forbidden=zeros - 1,
        )
        returns, stretches = np.zeros(count), []
        uniforms = self._uniforms(count)
        for first in range(0, self._steps, _STRETCH):
            advanced = advance(
                self._world, tables, self._policy, episodes, uniforms, self._steps, self._records
            )
            uniforms = self._uniforms(count)  # drawn while the device works
            episodes, steps = advanced[0], jax.device_get(advanced[1])
            self._require_lawful(episodes)
            times = np.arange(first, first + _STRETCH)
            is_real = times[:, None] < np.asarray(episodes.lengths)
            cells = steps.actions * len(exact.start) + steps.states
            rewards = exact.reward.take(cells, mode="clip") * (self._true.sign * is_real)
            returns += np.einsum("t,te->e", exact.discount**times, rewards)
            if self._records:
                stretches.append(
                    Trajectories(
                        steps.states, steps.beliefs, steps.actions, steps.observations, rewards
                    )
                )
            elif not is_real[-1].any():
                break
        episodes = jax.device_get(episodes)
        lengths = episodes.lengths
        if self._true.terminal_value is not None:
            final = np.asarray(self._true.terminal_value)[episodes.states]
            returns += (lengths == self._true.horizon) * exact.discount**lengths * final
        return (
            returns,
            lengths,
            episodes.surprises,
            self._joined(stretches, lengths) if stretches else None,
        )

    def _uniforms(self, count: int) -> np.ndarray:
        return self._rng.random((_STRETCH, 3 if self._graph is None else 2, count), self._dtype)

    def _joined(self, stretches: list, lengths: np.ndarray) -> Trajectories:
        joined = jax.tree.map(
            lambda *p: np.concatenate(p)[: self._steps].swapaxes(0, 1), *stretches
        )
        for column in joined:
            column[np.arange(self._steps) >= lengths[:, None]] = -(column.dtype.kind == "i")
        return joined
