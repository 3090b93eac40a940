"""The device's side of a solve: a buffer of vectors, and a backup kernel that compiles once.

Values on the device are float32, centred and scaled. They only ever guide choices.
"""

import concurrent.futures
import time
from typing import NamedTuple

import jax
import numpy as np

from jaxpomdp.backups import assemble, on_cpu, select
from jaxpomdp.model import Model, Tables
from jaxpomdp.solvers.sizes import Sizes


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


def _quick_compilation() -> dict[str, str | bool] | None:
    """JAX 0.10 compiles for a CPU in half the time with its older emitters, to code as fast."""
    is_available = on_cpu() and jax.__version_info__[:2] == (0, 10)
    return {"xla_cpu_use_fusion_emitters": False} if is_available else None


class Device:
    """Takes and returns float64 NumPy arrays in the model's units."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        """Starts the kernels compiling, and returns without waiting for them."""
        self._began = time.perf_counter()
        self.sizes = sizes
        self.compile_seconds = 0.0
        self._exact, self._tile, self._tables = model.exact, sizes.tile, model.tables()
        self._dtype = np.dtype(self._tables.start.dtype)
        self._scale = float(np.ptp(self._exact.reward)) or 1.0
        self._offset = 0.0
        # One tile of slack lets the last write run past the last slot.
        buffer = np.zeros((sizes.slots + sizes.tile, model.num_states), self._dtype)
        self._vectors = jax.device_put(buffer)
        tile, index = buffer[: sizes.tile], np.int32(0)
        threads = concurrent.futures.ThreadPoolExecutor(2)
        self._back_up = threads.submit(
            self._compile, _back_up.lower(self._tables, self._vectors, index, tile)
        )
        self._write = threads.submit(self._compile, _write.lower(self._vectors, tile, index))
        threads.shutdown(wait=False)

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        compiled = lowered.compile(_quick_compilation())
        self.compile_seconds = time.perf_counter() - self._began
        return compiled

    def is_ready(self, timeout: float) -> bool:
        return not concurrent.futures.wait((self._back_up, self._write), timeout).not_done

    def load(self, vectors: np.ndarray) -> None:
        """Fill the buffer from its first slot, centred anew on these [K, S] vectors."""
        exact = self._exact
        self._offset = float((vectors @ exact.start).max())
        reward = (exact.reward - (1 - exact.discount) * self._offset) / self._scale
        self._reward_sizes = np.abs(reward)
        self._tables = self._tables._replace(reward=jax.device_put(reward.astype(self._dtype)))
        self.write(vectors, 0)

    def write(self, vectors: np.ndarray, at: int) -> None:
        """Put [N, S] vectors in the slots from `at` on. Later slots are lost."""
        write = self._write.result()
        for number, rows in enumerate(self._tiled((vectors - self._offset) / self._scale)):
            self._vectors = write(self._vectors, rows, np.int32(at + number * self._tile))

    def back_up(self, beliefs: np.ndarray, count: int) -> Backed:
        """Back up at most a tile of beliefs against the first `count` slots."""
        (tile,) = self._tiled(beliefs)
        outputs = self._back_up.result()(self._tables, self._vectors, np.int32(count), tile)
        vectors, actions, links = (np.asarray(output)[: len(beliefs)] for output in outputs)
        sizes = np.einsum("ns,ns->n", beliefs, np.abs(vectors) + self._reward_sizes[actions])
        noise = 8 * np.finfo(self._dtype).eps * self._scale * sizes
        return Backed(
            vectors.astype(np.float64) * self._scale + self._offset, actions, links, noise
        )

    def _tiled(self, rows: np.ndarray) -> np.ndarray:
        """[N, S] as whole tiles, padded with zeros."""
        padded = np.zeros((len(rows) + -len(rows) % self._tile, rows.shape[1]), self._dtype)
        padded[: len(rows)] = rows
        return padded.reshape(-1, self._tile, rows.shape[1])
