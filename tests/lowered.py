"""Reading code that was lowered for CUDA, which needs no GPU."""

import math
import re

import jax

_SOURCE = re.compile(r'"([\w.<>]+)"\("[^"]*jaxpomdp/([\w/]+)\.py"')
_HELPERS = "arrays", "model/segments", "sharded"


def for_cuda(function, *arguments, **options):
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    return jitted.trace(*arguments, **options).lower(lowering_platforms=("cuda",))


def operations(lowered, name):
    return [op for op in _inside(lowered.compiler_ir().operation) if op.name == f"stablehlo.{name}"]


def _inside(operation):
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from _inside(inner.operation)


def _source(operation):
    places = _SOURCE.findall(str(operation.location))
    named = (f"{file}:{name.split('.<')[0]}" for name, file in places if file not in _HELPERS)
    return next(named, "unknown")


def rough_products(lowered):
    """Where matrix products of floats would run in TF32 or bfloat16."""
    return {
        _source(op)
        for op in operations(lowered, "dot_general") + operations(lowered, "convolution")
        if _holds_floats(op) and _attribute(op, "precision_config").count("HIGHEST") < 2
    }


def colliding_sums(lowered):
    """Where several floats may be added to one place, which on a GPU is slow and unrepeatable."""
    return {
        _source(op)
        for op in operations(lowered, "scatter")
        if _holds_floats(op)
        and any(inner.name == "stablehlo.add" for inner in _inside(op))
        and _attribute(op, "unique_indices") != "true"
        and _rivals(op) > 1
    }


def _attribute(operation, name):
    return str(operation.attributes[name]) if name in operation.attributes else ""


def _holds_floats(operation):
    return str(operation.results[0].type.element_type).startswith(("f", "bf"))


def _rivals(scatter):
    """The updates of one array. Under vmap, each lane has an array of its own."""
    numbers = _attribute(scatter, "scatter_dimension_numbers")
    found = re.findall(
        r"(?:scatter_indices_batching_dims|index_vector_dim) = (\[.*?\]|\d+)", numbers
    )
    apart = {int(axis) for axis in re.findall(r"\d+", " ".join(found))}
    if "index_vector_dim" not in numbers:  # a 0 is left out
        apart.add(0)
    shape = scatter.operands[1].type.shape
    return math.prod(size for axis, size in enumerate(shape) if axis not in apart)
