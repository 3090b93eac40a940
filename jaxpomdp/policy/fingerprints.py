"""Telling whether a saved policy was made for a model.

A hash would tie a policy to the last bit of a sum, which differs between machines.
"""

import numpy as np

from jaxpomdp.errors import InputError
from jaxpomdp.model import Exact, Model

_TABLES = ("transitions", "observation probabilities", "rewards", "rewards")
_SAME_WITHIN = 1e-6  # wide enough for a model that has been through float32


def _waves(count: int) -> np.ndarray:
    return np.cos(np.arange(1.0, count + 1) ** 2)


def _of_values(rows: np.ndarray) -> list[list[tuple[float, float]]]:
    """Also compressed, or one huge penalty would hide a change to any other value."""
    waves = _waves(rows.shape[1])
    return [
        [(row @ waves, float(np.linalg.norm(row))) for row in table]
        for table in (rows, map(np.arcsinh, rows))
    ]


def fingerprint(exact: Exact) -> np.ndarray:
    """[4, A, 2]: for each table and action, one fixed projection of it and its Euclidean norm."""
    _, observations, states = exact.likelihood.shape
    waves = _waves(states + observations)
    rows, columns, seen = waves[:states], np.sin(np.arange(1.0, states + 1) ** 2), waves[states:]
    return np.array(
        [
            [(rows @ (move @ columns), np.linalg.norm(move.data)) for move in exact.moves],
            [(seen @ table @ rows, np.linalg.norm(table)) for table in exact.likelihood],
            *_of_values(exact.reward),
        ]
    )


def identity(model: Model) -> dict[str, np.ndarray]:
    """What every policy file holds of its model."""
    exact = model.at(0).exact
    return {
        "objective": np.array(model.objective),
        "discount": np.array(exact.discount),
        "fingerprint": fingerprint(exact),
    }


def later_identity(model: Model) -> dict[str, np.ndarray]:
    """The fingerprints of the steps after the first, if they differ, and of the terminal value."""
    later = np.empty((0, 4, model.num_actions, 2))
    if model.is_staged:
        later = np.stack([fingerprint(stage.exact) for stage in model.stages])
        later = later[list(model.schedule[1:])]
    final = np.array(_of_values(np.asarray(model.final_reward, np.float64)[None]))
    return {"later_fingerprints": later, "terminal_fingerprint": final[:, 0]}


def another_model(difference: str) -> InputError:
    return InputError(f"the policy was made for another model: {difference}.")


def _differences(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return np.argwhere(~(np.abs(ours - theirs) <= _SAME_WITHIN * ours[..., 1:]))[:1]


def require_same_model(stored: dict[str, np.ndarray], model: Model) -> None:
    ours, theirs = identity(model), stored["fingerprint"]
    if theirs.shape[1] != model.num_actions:
        raise another_model(f"it has {theirs.shape[1]} actions, not {model.num_actions}")
    if stored["objective"] != model.objective or theirs.shape != ours["fingerprint"].shape:
        raise another_model(f"it has no {model.objective}s")
    if "terminal_fingerprint" not in stored:
        model.require_one_stage()
    for table, action, _ in _differences(ours["fingerprint"], theirs):
        raise another_model(f"the {_TABLES[table]} of {model.actions.describe(int(action))} differ")
    if not np.isclose(stored["discount"], ours["discount"], rtol=0, atol=1e-7, equal_nan=True):
        raise another_model(f"its discount is {float(stored['discount'])}, not {model.discount}")
    if "terminal_fingerprint" in stored:
        _require_same_later(stored, model, theirs)


def _require_same_later(stored: dict[str, np.ndarray], model: Model, first: np.ndarray) -> None:
    ours, final = later_identity(model).values()
    theirs = stored["later_fingerprints"]
    if final.shape != stored["terminal_fingerprint"].shape or len(
        _differences(final, stored["terminal_fingerprint"])
    ):
        raise another_model("its terminal values differ")
    if theirs.shape[1:] != first.shape or (len(ours) and len(theirs) not in (0, len(ours))):
        raise another_model("it has tables for another number of steps")
    ours, theirs = (steps if len(steps) else first[None] for steps in (ours, theirs))
    for step, table, *_ in _differences(ours, theirs):
        raise another_model(f"the {_TABLES[table]} of step {step + 1} differ")
