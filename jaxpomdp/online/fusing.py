"""Compiling a loop of small operations into one native function.

XLA's CPU runtime dispatches each operation by itself, which takes longer than a step of a search
does. It compiles tiny loops whole, and marks them with an attribute; here that mark is put on a
larger one. Other devices and versions may ignore it, and only lose speed.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

# What XLA hands to its runtime or to a library cannot be part of such a function. Listing what can
# is the safe way round.
_PLAIN = frozenset(
    """
    abs acos acosh add and asin asinh atan atan2 atanh bitcast_convert_type broadcast_in_dim cbrt
    ceil clamp closed_call clz concatenate cond convert_element_type copy cos cosh custom_jvp_call
    custom_vjp_call digamma div dynamic_slice dynamic_update_slice eq erf erf_inv erfc exp exp2
    expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min
    mul ne neg nextafter not or pad population_count pow random_bits random_fold_in random_seed
    random_split random_unwrap random_wrap rem reshape rev round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh tile transpose unstack while xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    """
    argmax argmin cummax cummin cumprod cumsum dot_general reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor
    """.split()  # noqa: SIM905
)
_LARGEST_REDUCTION = 1024  # entries


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, under a trace."""
    called = jax.jit(function)
    results, structure = jax.tree.flatten(called(*arguments))
    jaxpr = called.trace(*arguments).jaxpr.jaxpr
    if jax.default_backend() == "cpu" and all(map(_is_small, _equations(jaxpr))):
        # The mark goes to the operation that made the value, which is the call.
        results[0] = set_xla_metadata(results[0], xla_cpu_small_call="true", inlineable="false")
    return structure.unflatten(results)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)


def _is_small(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if name.startswith("scatter"):  # at a single place, it becomes a plain write
        return math.prod(shapes[1][:-1]) == 1
    if name in _REDUCTIONS:
        return max(map(math.prod, shapes)) <= _LARGEST_REDUCTION
    return name in _PLAIN
