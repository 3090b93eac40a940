"""Policy graphs as .npz files. The format is in docs/policies.md."""

import os
import tokenize
import zipfile
import zlib

import numpy as np

from jaxpomdp.errors import InputError, file_error
from jaxpomdp.model import Exact, Model, require_model
from jaxpomdp.policy.graph import PolicyGraph, require_graph
from jaxpomdp.saving import replacing

FORMAT_VERSION = 1
MAX_BYTES = 16 << 30  # once unpacked
_KINDS = {
    "vectors": "f",
    "actions": "i",
    "links": "i",
    "objective": "U",
    "discount": "f",
    "fingerprint": "f",
}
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
            [(reward @ rows, np.linalg.norm(reward)) for reward in np.arcsinh(exact.reward)],
        ]
    )


def save_policy(path: str | os.PathLike[str], model: Model, policy: PolicyGraph) -> None:
    """Write `policy` to exactly `path`, atomically: an existing file survives any failure."""
    require_graph(model, policy)
    with replacing(path) as file:
        np.savez(
            file,
            jaxpomdp_policy_version=FORMAT_VERSION,
            vectors=np.asarray(policy.vectors, np.float64),
            actions=np.asarray(policy.actions, np.int32),
            links=np.asarray(policy.links, np.int32),
            objective=model.objective,
            discount=model.exact.discount,
            fingerprint=fingerprint(model.exact),
        )


def load_policy(path: str | os.PathLike[str], model: Model) -> PolicyGraph:
    """The policy at `path`, provided that it was made for `model`. Only the start may differ."""
    require_model(model)
    try:
        stored = _read(path)
        _require_same_model(stored, model)
        policy = PolicyGraph(
            stored["vectors"], stored["actions"], stored["links"], objective=model.objective
        )
        policy.check_fits(model)
    except InputError as error:
        raise file_error(path, error) from None
    return policy


def _read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    not_a_policy = InputError("this is not a jaxpomdp policy file, or it is damaged.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB.")

            def array(name: str) -> np.ndarray:
                with archive.open(f"{name}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            version = array("jaxpomdp_policy_version").item()
            if version != FORMAT_VERSION:
                raise InputError(f"its format is version {version!r}; upgrade jaxpomdp to read it.")
            stored = {name: array(name) for name in _KINDS}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except (KeyError, MemoryError, *_DAMAGE):
        raise not_a_policy from None
    kinds = {name: array.dtype.kind for name, array in stored.items()}
    if kinds != _KINDS or [array.ndim for array in stored.values()] != [2, 1, 2, 0, 0, 3]:
        raise not_a_policy
    return stored


def _require_same_model(stored: dict[str, np.ndarray], model: Model) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(f"the policy was made for another model: {difference}.")

    ours, theirs = fingerprint(model.exact), stored["fingerprint"]
    sizes = stored["vectors"].shape[1], theirs.shape[1], stored["links"].shape[1]
    for size, names in zip(sizes, model.axes, strict=True):
        if size != len(names):
            raise refuse(f"it has {size} {names.kind}s, not {len(names)}")
    if stored["objective"] != model.objective or theirs.shape != ours.shape:
        raise refuse(f"it has no {model.objective}s")
    differs = ~(np.abs(ours - theirs) <= _SAME_WITHIN * ours[..., 1:])
    for table, action, _ in np.argwhere(differs)[:1]:
        raise refuse(f"the {_TABLES[table]} of {model.actions.describe(int(action))} differ")
    if not abs((discount := float(stored["discount"])) - model.exact.discount) <= 1e-7:
        raise refuse(f"its discount is {discount}, not {model.discount}")
