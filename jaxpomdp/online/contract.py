"""What a generative model's functions must return, checked once on shapes alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxpomdp.arrays import NOT_TRACEABLE
from jaxpomdp.errors import InputError

_STEP_RESULTS = "(next state, observation, reward, ended)"


class _Wanted(NamedTuple):
    words: str
    kinds: str  # those of NumPy's dtype kinds that are accepted
    dtype: Any
    shape: tuple[int, ...] = ()


_INDEX = _Wanted("one integer", "biu", jnp.int32)
_NUMBER = _Wanted("one number", "biuf", jnp.float32)
_FLAG = _Wanted("one bool", "b", jnp.bool_)


def conformed(
    functions: dict[str, Any], actions: int, make_key: Callable[[jax.Array], jax.Array]
) -> dict[str, Partial]:
    """The same functions by name, with results of exactly the types that the kernels carry."""
    key = jax.eval_shape(make_key, jax.ShapeDtypeStruct((), jnp.uint32))
    index = jax.ShapeDtypeStruct((), jnp.int32)
    first = _traced("reset", functions["reset"], key=key)
    if not jax.tree.leaves(first):
        raise InputError(f"reset must return a state, an array or a pytree of them, not {first}.")
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), first)
    mask = _Wanted(f"{actions} bools, one for each action", "b", jnp.bool_, (actions,))
    signatures: dict[str, tuple[dict[str, Any], _Wanted | None]] = {
        "legal": ({"state": state}, mask),
        "likelihood": ({"state": state, "action": index, "observation": index}, _NUMBER),
        "rollout": ({"key": key, "state": state}, _INDEX),
        "value": ({"state": state}, _NUMBER),
        "reinvigorate": ({"key": key, "state": state}, None),
    }
    results = _traced("step", functions["step"], key=key, state=state, action=index)
    types = {"reset": state, "step": _step_types(results, state)}
    for name, (arguments, wanted) in signatures.items():
        if functions.get(name) is not None:
            result, what = _traced(name, functions[name], **arguments), f"{name}'s result"
            types[name] = _array(what, result, wanted) if wanted else _state(what, result, state)
    return {name: _casting(functions[name], wanted) for name, wanted in types.items()}


def _traced(name: str, function: Any, **arguments: Any) -> Any:
    signature = f"{name}({', '.join(arguments)})"
    if not callable(function):
        raise InputError(f"{name} must be a function, {signature}, not {type(function).__name__}.")
    try:
        return jax.eval_shape(lambda *given: function(*given), *arguments.values())
    except NOT_TRACEABLE as error:
        raise InputError(
            f"{signature} is traced by JAX, so it must use jax.numpy: jnp.where in place of if, "
            "and JAX arrays for what it indexes."
        ) from error
    except TypeError as error:
        raise InputError(f"{signature} failed: {error}") from error


def _step_types(results: Any, state: Any) -> tuple:
    if not isinstance(results, tuple | list) or len(results) != 4:
        count = len(results) if isinstance(results, tuple | list) else 1
        raise InputError(f"step must return 4 things, {_STEP_RESULTS}, not {count}.")
    return (
        _state("step's next state, its first result,", results[0], state),
        _array("step's observation, its second result,", results[1], _INDEX),
        _array("step's reward, its third result,", results[2], _NUMBER),
        _array("step's ended, its fourth result,", results[3], _FLAG),
    )


def _array(what: str, given: Any, wanted: _Wanted) -> jax.ShapeDtypeStruct:
    is_array = isinstance(given, jax.ShapeDtypeStruct)
    if not (is_array and given.shape == wanted.shape and _kind(given) in wanted.kinds):
        shown = _described(given) if is_array else type(given).__name__
        raise InputError(f"{what} must be {wanted.words}, not {shown}.")
    return jax.ShapeDtypeStruct(wanted.shape, wanted.dtype)


def _state(what: str, given: Any, state: Any) -> Any:
    found: Any = jax.tree.structure(given)
    expected = jax.tree.structure(state)
    if found != expected:
        raise InputError(f"{what} must be built like reset's state, {expected}, not {found}.")
    leaves = jax.tree.leaves_with_path(given)
    for (path, leaf), first in zip(leaves, jax.tree.leaves(state), strict=True):
        lossless = {"f": "biuf", "i": "biu", "u": "biu"}.get(_kind(first), _kind(first))
        if leaf.shape != first.shape or _kind(leaf) not in lossless:
            place = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise InputError(
                f"{what} has {_described(leaf)}{place}, where reset's has {_described(first)}."
            )
    return state


def _kind(array: Any) -> str:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return "k"
    return "f" if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.kind


def _described(array: Any) -> str:
    return f"{array.dtype} of shape {array.shape}"


def _casting(function: Any, types: Any) -> Partial:
    """A `Partial`'s arrays stay arguments of the compiled code, rather than constants in it."""
    leaves, structure = jax.tree.flatten(types)

    def cast(inner: Partial, *arguments: Any) -> Any:
        results = zip(jax.tree.leaves(inner(*arguments)), leaves, strict=True)
        typed = [x if _kind(to) == "k" else jnp.asarray(x).astype(to.dtype) for x, to in results]
        return jax.tree.unflatten(structure, typed)

    return Partial(cast, function if isinstance(function, Partial) else Partial(function))
