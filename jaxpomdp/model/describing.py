"""The summary that a model prints."""

from typing import Any

import numpy as np

from jaxpomdp.display.phrases import known, likeliest, listed, number
from jaxpomdp.display.summaries import Summary
from jaxpomdp.display.text import counted
from jaxpomdp.model.names import Names


def describe(model: Any) -> Summary:
    """Of a `Model`. It derives none of the model's views, and reads no transition."""
    parts = [counted(len(names), names.kind) for names in model.axes]
    parts.append("no discount" if model.discount is None else f"discount {number(model.discount)}")
    parts += [] if model.horizon is None else [f"horizon {model.horizon:,}"]
    parts += ["costs"] * (model.objective == "cost")
    # Only `Variables` have members, and they say more than the first few of their combinations.
    members = [f"{each.name} ({len(each):,})" for each in getattr(model.states, "members", ())]
    rows: dict[str, object] = {"variables": listed(members) if members else None}
    rows |= {f"{names.kind}s": _labels(names) for names in model.axes}
    if members:
        rows["states"] = None
    seen, structure = model.observed_states, model.structure
    rows |= {
        "start": _start(model, by_name=not members),
        f"{model.objective}s": _payoffs(model),
        "observed": seen and counted(len(seen), "observed state"),
        "terminal": None if model.terminal is None else counted(model.terminal.sum(), "state"),
        "allowed": None if structure.allowed_in is None else "depends on the observed state",
        "priorities": None if model.priorities is None else number(model.priorities),
        "stages": f"{1 + len(model.later):,} sets of tables" if model.later else None,
        "storage": model.storage,
    }
    return Summary(", ".join(parts), rows)


def _labels(names: Names) -> str | None:
    return listed(names.labels) if names.labels else None


def _start(model: Any, by_name: bool) -> str | None:
    start = known(model.start)
    if start is None or start.shape != (model.num_states,) or start.dtype.kind != "f":
        return None
    possible = start[start != 0]
    is_uniform = len(possible) > 2 and (possible == possible[0]).all()
    if by_name and not is_uniform:
        return likeliest(model.states, start)
    return f"{'uniform' if is_uniform else 'spread'} over {counted(len(possible), 'state')}"


def _payoffs(model: Any) -> str | None:
    """The range of the expected rewards, over all stages."""
    ends = []
    for stage in model, *model.later:
        table = known(stage.reward)
        if table is None or table.dtype.kind != "f":
            return None
        ends += [table.min(), table.max()]
    return number(model.sign * np.array(ends))
