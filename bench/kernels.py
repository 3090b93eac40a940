"""Time the kernels against their NumPy oracles, and against the device's own product and copy.

python bench/kernels.py [MODEL]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from processes import print_table

import jaxpomdp as jp
from jaxpomdp import reference

ORACLE_BELIEFS = 128  # an oracle takes one belief at a time, so a sample gives its rate
COLUMNS = {
    "kernel": "",
    "beliefs": ",",
    "ms": ",.1f",
    "times the oracle": ",.1f",
    "error": ".0e",
    "of a product's rate": ".0%",
    "of a copy's rate": ".0%",
}


def seconds(function: Callable[[], Any]) -> float:
    """The median of warm calls: at least three, and a second's worth."""
    jax.block_until_ready(function())
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        began = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@functools.cache
def product_rate() -> float:
    """Multiply-adds a second in a square float32 product at full precision, at its best size."""
    product = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    sizes = (1024, 2048) if jax.default_backend() == "cpu" else (4096, 8192)
    matrices = (jax.random.normal(jax.random.key(0), (size, size)) for size in sizes)
    return max(len(m) ** 3 / seconds(jax.tree_util.Partial(product, m)) for m in matrices)


@functools.cache
def copy_rate() -> float:
    """Bytes read and written a second, for an array far larger than any cache."""
    array = jax.random.normal(
        jax.random.key(0), (1 << (25 if jax.default_backend() == "cpu" else 28),)
    )
    return 2 * array.nbytes / seconds(jax.tree_util.Partial(jax.jit(jnp.negative), array))


def time_kernels(model: jp.Model, count: int, vectors: int) -> list[dict[str, Any]]:
    """Only the multiply-adds and bytes that a kernel cannot do without count towards its rates."""
    dense = reference.Dense(
        model.dense_transition(), model.observation, model.reward, model.discount, model.start
    )
    beliefs = jp.sample_beliefs(jax.random.key(0), model, count)
    policy = jp.pbvi(model, jp.sample_beliefs(jax.random.key(1), model, vectors), iterations=10)
    rng = np.random.default_rng(0)
    actions = rng.integers(model.num_actions, size=count)
    observations = np.asarray(jp.observation_probabilities(model, beliefs, actions)).argmax(axis=1)
    alphas, sample = np.float64(policy.vectors), np.float64(beliefs[:ORACLE_BELIEFS])
    # Each: the kernel, the oracle at one belief, and what of the kernel's output to compare.
    kernels: dict[str, tuple[Callable, Callable, Callable]] = {
        "update": (
            lambda m, b, a, o, _: jp.update(m, b, a, o)[0],
            lambda i: reference.update(dense, sample[i], actions[i], observations[i])[0],
            lambda found: found,
        ),
        "successors": (
            lambda m, b, *_: jp.successors(m, b)[0],
            lambda i: reference.successors(dense, sample[i])[0],
            lambda found: found,
        ),
        "backup": (
            lambda m, b, a, o, p: jp.backup(m, p, b).vectors,
            lambda i: reference.backup(dense, alphas, sample[i])[0] @ sample[i],
            lambda found: (found * sample).sum(axis=1),
        ),
    }
    moves = count * model.num_states**2
    useful = {
        "update": moves,
        "successors": moves * model.num_actions,
        "backup": count * model.observation.size * vectors,  # every successor against every vector
    }
    inputs, rows = jax.device_put((model, beliefs, actions, observations, policy)), []
    for name, (kernel, oracle, compared) in kernels.items():
        compiled = jax.tree_util.Partial(jax.jit(kernel), *inputs)
        on_sample = jax.tree_util.Partial(lambda f: [f(i) for i in range(len(sample))], oracle)
        ours, theirs = seconds(compiled), seconds(on_sample) * count / len(sample)
        found = compiled()
        rows.append(
            {
                "kernel": name,
                "beliefs": count,
                "ms": 1e3 * ours,
                "times the oracle": theirs / ours,
                "error": float(
                    np.abs(compared(np.asarray(found[: len(sample)])) - on_sample()).max()
                ),
                "of a product's rate": useful[name] / ours / product_rate(),
                "of a copy's rate": (beliefs.nbytes + found.nbytes) / ours / copy_rate(),
            }
        )
        del found
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="random:92,5,17", help="a file or a built-in")
    parser.add_argument("--beliefs", type=int, nargs="+", default=[1024, 4096, 16384, 65536])
    parser.add_argument("--vectors", type=int, default=1024)
    arguments = parser.parse_args()
    model = jp.load(arguments.model, discounted=True)
    print(f"{model}\n{arguments.vectors} vectors, on {jax.devices()[0].device_kind}")
    print(f"product: {product_rate():.3g} multiply-adds/s; copy: {copy_rate():.3g} bytes/s\n")
    rows = [row for n in arguments.beliefs for row in time_kernels(model, n, arguments.vectors)]
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
