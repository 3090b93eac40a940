"""Policy graphs as .npz files. The format is in docs/policies.md."""

import os
import tokenize
import zipfile
import zlib
from typing import Any

import numpy as np

from jaxpomdp.errors import InputError, file_error
from jaxpomdp.model import Exact, Model, require_model
from jaxpomdp.policy.block_graph import BlockGraph, BlockVectors
from jaxpomdp.policy.graph import PolicyGraph, require_graph
from jaxpomdp.saving import replacing

MAX_BYTES = 16 << 30  # once unpacked
Forms = dict[str, tuple[str, int]]  # each array's kind and number of axes
_PLAIN: Forms = {
    "vectors": ("f", 2),
    "actions": ("i", 1),
    "links": ("i", 2),
    "objective": ("U", 0),
    "discount": ("f", 0),
    "fingerprint": ("f", 3),
}
_BY_BLOCK = {"blocks": ("i", 1), "states": ("i", 2), "elsewhere": ("f", 0), "wide": ("f", 2)}
_FORMS_BY_VERSION = {1: _PLAIN, 2: _PLAIN | _BY_BLOCK}
_TABLES = ("transitions", "observation probabilities", "rewards", "rewards")
_SAME_WITHIN = 1e-6  # wide enough for a model that has been through float32
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def fingerprint(exact: Exact) -> np.ndarray:
    """[4, A, 2]: for each table and action, one fixed projection of it and its Euclidean norm.

    A hash would tie a policy to the last bit of a sum, which differs between machines.
    """
    _, observations, states = exact.likelihood.shape
    waves = np.cos(np.arange(1.0, states + observations + 1) ** 2)
    rows, columns, seen = waves[:states], np.sin(np.arange(1.0, states + 1) ** 2), waves[states:]
    return np.array(
        [
            [(rows @ (move @ columns), np.linalg.norm(move.data)) for move in exact.moves],
            [(seen @ table @ rows, np.linalg.norm(table)) for table in exact.likelihood],
            [(reward @ rows, np.linalg.norm(reward)) for reward in exact.reward],
            # Compressed, or one huge penalty would hide a change to any other reward.
            [(reward @ rows, np.linalg.norm(reward)) for reward in map(np.arcsinh, exact.reward)],
        ]
    )


def save_policy(path: str | os.PathLike[str], model: Model, policy: PolicyGraph) -> None:
    """Write `policy` to exactly `path`, atomically: an existing file survives any failure."""
    save_with_extras(path, model, policy, {})


def save_with_extras(
    path: str | os.PathLike[str], model: Model, policy: PolicyGraph, extras: dict[str, np.ndarray]
) -> None:
    require_graph(model, policy)
    arrays: dict[str, Any] = policy.stored._asdict() if isinstance(policy, BlockGraph) else {}
    vectors = arrays.pop("narrow") if arrays else policy.vectors
    arrays |= extras
    with replacing(path) as file:
        np.savez(
            file,
            jaxpomdp_policy_version=2 if isinstance(policy, BlockGraph) else 1,
            vectors=np.asarray(vectors, np.float64),
            actions=np.asarray(policy.actions, np.int32),
            links=np.asarray(policy.links, np.int32),
            objective=model.objective,
            discount=model.exact.discount,
            fingerprint=fingerprint(model.exact),
            **arrays,
        )


def load_policy(path: str | os.PathLike[str], model: Model) -> PolicyGraph:
    """The policy at `path`, provided that it was made for `model`. Only the start may differ."""
    return load_with_extras(path, model, {})[0]


def load_with_extras(
    path: str | os.PathLike[str], model: Model, extras: Forms
) -> tuple[PolicyGraph, dict[str, np.ndarray] | None]:
    """Also these further arrays, if the file has any of them."""
    require_model(model)
    try:
        stored = _read(path, extras)
        graph = stored["actions"], stored["links"]
        policy = PolicyGraph(stored["vectors"], *graph, objective=model.objective)
        if "wide" in stored:
            vectors = BlockVectors(stored["vectors"], *(stored[name] for name in _BY_BLOCK))
            policy = BlockGraph(vectors, *graph, model.objective)
        _require_same_model(stored, policy.shape[1], model)
        policy.check_fits(model)
    except InputError as error:
        raise file_error(path, error) from None
    return policy, {name: stored[name] for name in extras if name in stored} or None


def _read(path: str | os.PathLike[str], extras: Forms) -> dict[str, np.ndarray]:
    not_a_policy = InputError("this is not a jaxpomdp policy file, or it is damaged.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")

            def array(name: str) -> np.ndarray:
                with archive.open(f"{name}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            version = array("jaxpomdp_policy_version").item()
            if version not in _FORMS_BY_VERSION:
                raise InputError(f"its format is version {version!r}; upgrade jaxpomdp to read it.")
            has_extras = any(f"{name}.npy" in archive.namelist() for name in extras)
            forms = _FORMS_BY_VERSION[version] | (extras if has_extras else {})
            stored = {name: array(name) for name in forms}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except (KeyError, MemoryError, *_DAMAGE):
        raise not_a_policy from None
    if {name: (array.dtype.kind, array.ndim) for name, array in stored.items()} != forms:
        raise not_a_policy
    return stored


def _require_same_model(stored: dict[str, np.ndarray], states: int, model: Model) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(f"the policy was made for another model: {difference}.")

    ours, theirs = fingerprint(model.exact), stored["fingerprint"]
    for kind, size, wanted in (
        ("states", states, model.num_states),
        ("actions", theirs.shape[1], model.num_actions),
        ("observations", stored["links"].shape[1], model.num_signals),
    ):
        if size != wanted:
            raise refuse(f"it has {size} {kind}, not {wanted}")
    if stored["objective"] != model.objective or theirs.shape != ours.shape:
        raise refuse(f"it has no {model.objective}s")
    differs = ~(np.abs(ours - theirs) <= _SAME_WITHIN * ours[..., 1:])
    for table, action, _ in np.argwhere(differs)[:1]:
        raise refuse(f"the {_TABLES[table]} of {model.actions.describe(int(action))} differ")
    if not abs((discount := float(stored["discount"])) - model.exact.discount) <= 1e-7:
        raise refuse(f"its discount is {discount}, not {model.discount}")
