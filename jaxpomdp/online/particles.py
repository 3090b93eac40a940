"""Beliefs as weighted states. The kernels are written for one episode, and batched by vmap."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import fetch, spread
from jaxpomdp.errors import InputError
from jaxpomdp.model.sampling import DenseSampler
from jaxpomdp.online.generating import Generative
from jaxpomdp.online.randomness import BELOW_ONE, Source, new_seeds, stream
from jaxpomdp.simulation.dice import derive, uniform

_ROUNDS = 16  # of proposals, while few fit
_DESPERATE_ROUNDS = 256  # while none does
_REPLAYED_STEPS, _LEAST_REPLAYS = 1000, 3  # before an observation is given up


class Particles(NamedTuple):
    """A belief as N `states`, a pytree with a leading axis [N], and [N] `weights` summing to 1."""

    states: Any  # a state's pytree, with a leading axis [N]
    weights: Any  # [N] summing to 1


class Event(NamedTuple):
    """One step of each of [B] episodes."""

    action: Any
    observation: Any
    is_seen: Any  # bool


class _Proposals(NamedTuple):
    rounds: jax.Array
    parents: Any
    states: Any
    fits: jax.Array  # [N] summed over the rounds
    evidence: jax.Array  # by the first round


def picker(weights: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """From uniforms to indices that have these weights."""
    sampler = DenseSampler.of(weights[None, None])
    return jax.tree_util.Partial(lambda s, uniforms: s.draw(uniforms, 0, 0), sampler)


def drawing(belief: Particles, steps_left: jax.Array) -> Callable[[jax.Array], Any]:
    """From a seed to one of the states."""

    def draw(pick: Callable, states: Any, seed: jax.Array) -> Any:
        index = pick(uniform(seed))
        return jax.tree.map(lambda leaf: leaf[index], states)

    return jax.tree_util.Partial(draw, picker(belief.weights), belief.states)


def chosen(mask: Any, left: Any, right: Any) -> Any:
    """`where` along the leading axis of two pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), left, right
    )


def _keys(model: Generative, seed: jax.Array, count: int) -> jax.Array:
    return jax.vmap(model.key)(stream(seed, (count,)))


@jax.jit(static_argnames="count")
def _starts(model: Generative, seeds: jax.Array, count: int) -> Particles:
    states = jax.vmap(lambda seed: jax.vmap(model.reset)(_keys(model, seed, count)))(seeds)
    return Particles(states, jnp.full((len(seeds), count), 1 / count, jnp.float32))


def _effective_share(weights: jax.Array) -> jax.Array:
    scaled = weights / jnp.where(weights.any(), weights.max(), 1)
    return scaled.sum() ** 2 / jnp.maximum((scaled**2).sum(), 1) / len(weights)


def _update(
    model: Generative,
    seed: jax.Array,
    belief: Particles,
    event: Event,
    ended_weight: float,
    patience: jax.Array,  # rounds, while nothing fits
) -> tuple[Particles, jax.Array, jax.Array]:
    """The posterior, the evidence, and whether nothing fitted, so that the prediction stands.

    Each particle proposes successors until enough fit, and keeps one in proportion to its fit.
    """
    count = len(belief.weights)

    def propose(now: _Proposals) -> _Proposals:
        seeds, parents = stream(derive(seed, now.rounds + 1), (3,)), now.parents
        if model.reinvigorate is not None:
            parents = jax.vmap(model.reinvigorate)(_keys(model, seeds[0], count), parents)
        step = jax.vmap(model.step, (0, 0, None))
        states, seen, _, ended = step(_keys(model, seeds[1], count), parents, event.action)
        fits = seen == event.observation
        if model.likelihood is not None:
            fits = jax.vmap(model.likelihood, (0, None, None))(states, *event[:2])
        fits = jnp.where(event.is_seen, fits, 1).astype(jnp.float32)
        evidence = jnp.where(now.rounds == 0, (belief.weights * fits).sum(), now.evidence)
        fits *= jnp.where(ended, ended_weight, 1)
        total = now.fits + fits
        is_taken = (uniform(stream(seeds[2], (count,))) * total < fits) | (now.fits == 0)
        states = chosen(is_taken, states, now.states)
        return _Proposals(now.rounds + 1, parents, states, total, evidence)

    def is_thin(now: _Proposals) -> jax.Array:
        share = _effective_share(belief.weights * now.fits)
        return (share < 0.2) & (now.rounds < jnp.where(share > 0, _ROUNDS, patience))

    none = jnp.zeros(count, jnp.float32)
    first = _Proposals(jnp.int32(0), belief.states, belief.states, none, jnp.float32(0))
    last = jax.lax.while_loop(is_thin, propose, first)
    weights = belief.weights * last.fits
    is_lost = ~weights.any()
    weights = jnp.where(is_lost, belief.weights, weights)
    posterior = Particles(last.states, weights / weights.sum())
    return _resampled(derive(seed, 0), posterior), last.evidence, is_lost


def _resampled(seed: jax.Array, belief: Particles) -> Particles:
    """Systematic resampling, once the weights are worth less than half as many equal ones."""
    count, is_due = len(belief.weights), _effective_share(belief.weights) < 0.5
    own = jnp.arange(count, dtype=jnp.int32)
    places = jnp.minimum((own + uniform(seed)) / count, BELOW_ONE)
    sources = jnp.where(is_due, picker(belief.weights)(places), own)
    states = jax.tree.map(lambda leaf: leaf[sources], belief.states)
    return Particles(states, jnp.where(is_due, 1 / count, belief.weights))


_UPDATE_AXES = None, 0, 0, 0, None, 0
_updates = jax.jit(jax.vmap(_update, _UPDATE_AXES))


@jax.jit
def _legal(model: Generative, beliefs: Particles) -> jax.Array:
    legal = jax.vmap(jax.vmap(model.legal_in))(beliefs.states)
    return (legal | (beliefs.weights == 0)[..., None]).all(axis=1)


class Update(NamedTuple):
    """What one step would do to [B] beliefs."""

    event: Event
    beliefs: Particles
    evidence: np.ndarray  # 0 where no particle had predicted the observation
    is_lost: np.ndarray  # where no way to it was found, so that it counts as missed


class ParticleFilter:
    """The beliefs of [B] episodes, with their history, from which they can be rebuilt."""

    def __init__(
        self,
        model: Generative,
        rng: Source,
        shape: tuple[int, int],  # (B, N)
        origin: Particles | None = None,  # in place of the model's start
        mesh: Mesh | None = None,
    ) -> None:
        self._model, self._rng, self._shape, self._origin = model, rng, shape, origin
        self._mesh = mesh
        self._history: list[Event] = []
        self.beliefs = self._start(rng)

    def _start(self, rng: Source) -> Particles:
        starts, (batch, count) = spread(self._mesh, _starts, (None, 0)), self._shape
        return self._origin or starts(self._model, new_seeds(rng, batch), count=count)

    def legal(self) -> np.ndarray:
        """[B, A] the actions that are legal in every state that has weight."""
        if self._model.legal is None:
            return np.ones((self._shape[0], self._model.num_actions), bool)
        return np.asarray(spread(self._mesh, _legal, (None, 0))(self._model, self.beliefs))

    def after(self, event: Event, is_live: np.ndarray, may_end: bool) -> Update:
        """With `may_end`, particles whose episode ends are kept if nothing else fits."""
        updates, ended_weight = spread(self._mesh, _updates, _UPDATE_AXES), 1e-12 * may_end

        def updated(rng: Source, beliefs: Particles, event: Event, patience: np.ndarray) -> tuple:
            seeds = new_seeds(rng, len(is_live))
            beliefs, *report = updates(self._model, seeds, beliefs, event, ended_weight, patience)
            return beliefs, *fetch(report)

        # Each step and each replay has its own stream, so one episode's trouble changes no other.
        rng = self._rng.spawn(1)[0]
        patience = np.where(is_live, _DESPERATE_ROUNDS, 1)
        beliefs, evidence, is_lost = updated(rng, self.beliefs, event, patience)
        is_lost = is_lost & is_live
        if not np.isfinite(evidence[is_live]).all() or (evidence[is_live] < 0).any():
            raise InputError("likelihood must return a finite number, 0 or more.")
        steps = [*self._history, event] if is_lost.any() else []
        for _ in range(max(_LEAST_REPLAYS, _REPLAYED_STEPS // len(steps)) if steps else 0):
            replay = rng.spawn(1)[0]
            fresh, fits = self._start(replay), is_lost
            for step in steps:
                fresh, _, failed = updated(replay, fresh, step, np.where(fits, _ROUNDS, 1))
                if not (fits := fits & ~failed).any():
                    break
            else:
                beliefs, is_lost = chosen(fits, fresh, beliefs), is_lost & ~fits
                if not is_lost.any():
                    break
        return Update(event._replace(is_seen=event.is_seen & ~is_lost), beliefs, evidence, is_lost)

    def accept(self, update: Update) -> None:
        self._history.append(update.event)
        self.beliefs = update.beliefs
