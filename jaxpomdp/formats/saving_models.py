"""`save_model`: a model as a file that other solvers read."""

import os

from jaxpomdp.errors import InputError, file_error
from jaxpomdp.formats.extensions import MODELS, path_name, require_extension
from jaxpomdp.formats.pomdp.writer import holds_labels, pomdp_text
from jaxpomdp.formats.pomdpx.writer import pomdpx_text
from jaxpomdp.formats.text import NEGATED_COSTS
from jaxpomdp.formats.unrolling import unrolled
from jaxpomdp.formats.writing import write_texts
from jaxpomdp.model import Model, require_model

_WRITERS = {".pomdp": pomdp_text, ".pomdpx": pomdpx_text}


def save_model(path: str | os.PathLike[str], model: Model) -> list[str]:
    """Write `model` as .pomdp or POMDPX, by the extension, and gzipped if .gz follows that.

    The file's optimal value at its start is the model's, negated for costs. What the format cannot
    hold is folded in, or raises `InputError`; an existing file survives any failure.

    Returns:
        A note on each thing that was folded in or renamed. The file begins with them too.
    """
    name = path_name(path)
    require_model(model)
    writer = _WRITERS[require_extension(name, MODELS)]
    notes = [NEGATED_COSTS] if model.objective == "cost" else []
    labels = "priorities" if model.priorities is not None else "atoms" if model.atoms else None
    if writer is pomdp_text and holds_labels(model):
        notes.append(f"The {labels} are written as lines that pomdp-solve and SARSOP do not read.")
    else:
        if labels:
            notes.append(
                f"The {labels} are left out: only a .pomdp file holds them, "
                "for a model with no horizon and no observed states."
            )
        model = _endless(name, model, notes)
    write_texts({name: writer(model, notes)})
    return notes


def _endless(path: str, model: Model, notes: list[str]) -> Model:
    """With a discount and no horizon, and rewards that keep a solver from forbidden actions."""
    remedy = "set one with --discount or model.replace(discount=...), or set a horizon"
    if model.discount is None:
        raise file_error(path, f"the format needs a discount, and the model has none; {remedy}.")
    if model.horizon is not None:
        try:
            model = unrolled(model, model.horizon, notes)
        except InputError as error:
            raise file_error(
                path, f"the format has no horizon, and once unrolled, {error}"
            ) from None
    if model.allowed is not None and not model.allowed.all():
        if model.exact.discount == 1:
            raise file_error(
                path, f"a penalty can stand for `allowed` only at a discount below 1; {remedy}."
            )
        notes.append(
            "Where an action is not allowed, it stays put and pays a penalty "
            "that is never worth paying at this discount."
        )
    return model
