"""The device's side of a solve: a buffer of vectors, and kernels that each compile once.

Values on the device are float32, centred and scaled. They only ever guide choices.
"""

import concurrent.futures
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import contract
from jaxpomdp.backups import assemble, best_vectors, select
from jaxpomdp.model import Model, Sampler, Tables
from jaxpomdp.solvers.episodes import Walkers, walk
from jaxpomdp.solvers.sizes import Sizes

# What a walker does at a step, where it is not told an action by its index.
BY_POLICY, BY_QMDP, BY_TRUE_STATE = -1, -2, -3
WALK_STEPS = 16  # in one call of the walking kernel


class Backed(NamedTuple):
    """The backups at N beliefs."""

    vectors: np.ndarray  # [N, S]
    actions: np.ndarray  # [N]
    links: np.ndarray  # [N, Z] slots of the buffer
    noise: np.ndarray  # [N] a gain in value below this may be float32 rounding


@jax.jit(donate_argnums=0)
def _write(buffer: jax.Array, rows: jax.Array, at: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(buffer, rows, at, 0, allow_negative_indices=False)


@jax.jit
def _back_up(tables: Tables, vectors: jax.Array, count: jax.Array, beliefs: jax.Array) -> tuple:
    actions, links = select(tables, vectors, count, beliefs)
    return assemble(tables, vectors, actions, links), actions, links


@jax.jit
def _walk(
    tables: Tables,
    sampler: Sampler,
    vectors: jax.Array,
    actions: jax.Array,
    count: jax.Array,
    q_values: jax.Array,
    state_actions: jax.Array,
    *walk_inputs: Any,
) -> tuple[Walkers, jax.Array]:
    def choose(walkers: Walkers, cues: jax.Array) -> jax.Array:
        by_policy = actions[best_vectors(walkers.beliefs, vectors, count)]
        by_qmdp = contract("ws,as->wa", walkers.beliefs, q_values).argmax(axis=1).astype(jnp.int32)
        by_state = jnp.where(cues == BY_TRUE_STATE, state_actions[walkers.states], cues)
        return jnp.where(cues == BY_POLICY, by_policy, jnp.where(cues == BY_QMDP, by_qmdp, by_state))

    return walk(tables, sampler, choose, *walk_inputs)


def _padded(rows: np.ndarray, size: int, dtype: np.dtype) -> np.ndarray:
    padded = np.zeros((size, *rows.shape[1:]), dtype)
    padded[: len(rows)] = rows
    return padded


class Device:
    """Takes and returns float64 NumPy arrays in the model's units."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        """Starts the kernels compiling, side by side, and returns without waiting for them."""
        self._began = time.perf_counter()
        self.compile_seconds = 0.0
        self._exact, self._sizes = model.exact, sizes
        self._tables, self._sampler = model.tables(), model.sampler()
        self._dtype = np.dtype(self._tables.start.dtype)
        self._scale = float(np.ptp(self._exact.reward)) or 1.0
        self._offset = 0.0
        # One tile of slack lets the last write run past the last slot.
        buffer = np.zeros((sizes.vectors + sizes.tile, model.num_states), self._dtype)
        self._vectors = jax.device_put(buffer, may_alias=False)
        tile, index = buffer[: sizes.tile], np.int32(0)
        cues = np.zeros((WALK_STEPS, sizes.walkers), np.int32)
        walk_inputs = self._walk_inputs(cues[0, :1], self._exact.reward)
        examples = (
            (_back_up, (self._tables, self._vectors, index, tile)),
            (_walk, (*walk_inputs, *self._first_steps(cues, np.random.default_rng(0)))),
            (_write, (self._vectors, tile, index)),
        )
        threads = concurrent.futures.ThreadPoolExecutor(len(examples))
        self._kernels = [threads.submit(self._compile, f.lower(*inputs)) for f, inputs in examples]
        threads.shutdown(wait=False)

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - self._began
        return compiled

    def is_ready(self, timeout: float) -> bool:
        return not concurrent.futures.wait(self._kernels, timeout).not_done

    def load(self, vectors: np.ndarray) -> None:
        """Fill the buffer from its first slot, centred anew on these [K, S] vectors."""
        exact = self._exact
        self._offset = float((vectors @ exact.start).max())
        self._reward = (exact.reward - (1 - exact.discount) * self._offset) / self._scale
        self._tables = self._tables._replace(reward=jax.device_put(self._reward.astype(self._dtype)))
        self.write(vectors, 0)

    def write(self, vectors: np.ndarray, at: int) -> None:
        """Put [N, S] vectors in the slots from `at` on. Later slots are lost."""
        size, write = self._sizes.tile, self._kernels[2].result()
        scaled = (vectors - self._offset) / self._scale
        for first in range(0, len(vectors), size):
            rows = _padded(scaled[first : first + size], size, self._dtype)
            self._vectors = write(self._vectors, rows, np.int32(at + first))

    def back_up(self, beliefs: np.ndarray, count: int) -> Backed:
        """Back up at most a tile of beliefs against the first `count` slots."""
        tile = _padded(beliefs, self._sizes.tile, self._dtype)
        outputs = self._kernels[0].result()(self._tables, self._vectors, np.int32(count), tile)
        vectors, actions, links = (np.asarray(output)[: len(beliefs)] for output in outputs)
        sizes = np.einsum("ns,ns->n", beliefs, np.abs(vectors) + np.abs(self._reward[actions]))
        noise = 8 * np.finfo(self._dtype).eps * self._scale * sizes
        return Backed(vectors.astype(np.float64) * self._scale + self._offset, actions, links, noise)

    def walk(
        self, cues: np.ndarray, actions: np.ndarray, q_values: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """[T, W, S] beliefs of episodes from the start, steered by [T, W] cues.

        `actions` are those of the slots in use, and `q_values`, [A, S], guide the other cues.
        """
        inputs, kernel = self._walk_inputs(actions, q_values), self._kernels[1].result()
        (steps, episodes), width = cues.shape, self._sizes.walkers
        cues = np.pad(cues, ((0, -steps % WALK_STEPS), (0, -episodes % width))).astype(np.int32)
        groups = []
        for group in np.hsplit(cues, cues.shape[1] // width):
            walkers, stretches = self._first_steps(group, rng)[0], []
            for stretch in np.vsplit(group, len(group) // WALK_STEPS):
                walkers, beliefs = kernel(*inputs, walkers, stretch, self._uniforms(rng))
                stretches.append(beliefs)
            groups.append(np.concatenate(stretches))
        return np.concatenate(groups, axis=1)[:steps, :episodes].astype(np.float64)

    def _walk_inputs(self, actions: np.ndarray, q_values: np.ndarray) -> tuple:
        advantages = (q_values - q_values.max(axis=0)) / self._scale
        guides = (
            _padded(actions, len(self._vectors), np.dtype(np.int32)),
            np.int32(len(actions)),
            advantages.astype(self._dtype),
            q_values.argmax(axis=0).astype(np.int32),
        )
        return self._tables, self._sampler, self._vectors, *guides

    def _first_steps(self, cues: np.ndarray, rng: np.random.Generator) -> tuple:
        start, width = self._exact.start, self._sizes.walkers
        states = rng.choice(len(start), width, p=start).astype(np.int32)
        beliefs = np.tile(start.astype(self._dtype), (width, 1))
        return Walkers(beliefs, states), cues, self._uniforms(rng)

    def _uniforms(self, rng: np.random.Generator) -> np.ndarray:
        return rng.random((WALK_STEPS, 2, self._sizes.walkers), self._dtype)
