"""The `plot` command. Matplotlib and JAX are imported only once it runs."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import jaxpomdp as jp
from jaxpomdp.cli.commands import horizon_for
from jaxpomdp.cli.output import Result
from jaxpomdp.errors import InputError, file_error, printable, require_extra
from jaxpomdp.formats.extensions import MODELS, POLICIES, extension, require_extension
from jaxpomdp.saving import is_same_file, replacing, require_writable

_OF_POLICIES = "value", "simplex", "beliefs", "probabilities", "graph", "tree", "returns"
_OF_TRACES = "bounds", "gap"
_FORMATS = ".png", ".svg", ".pdf"
_DOTS_PER_INCH = 120
_TRACE_FILES = "what solve --json printed, or a benchmark's CSV, as the only file"


def add_flags(add: Callable[..., Any]) -> None:
    add("policy", metavar="POLICY", nargs="?", help=f"without it, MODEL is {_TRACE_FILES}")
    add("-o", "--output", metavar="FILE", required=True, help="a .png, .svg or .pdf")
    kinds = f"{', '.join(_OF_POLICIES)}; of a trace, bounds or gap; default: one that suits"
    add("--kind", type=str.lower, choices=_OF_POLICIES + _OF_TRACES, metavar="K", help=kinds)
    add("--states", metavar="S,S", help="the corners of value or simplex; or the rows or lines")
    add("--variable", metavar="NAME", help="beliefs, probabilities: one state variable")
    add("--observed", metavar="X", help="value, simplex, tree: the observed state")
    add("--steps-left", type=int, metavar="N", help="value, simplex, tree: with a horizon")
    add("--steps", type=int, metavar="T", help="beliefs, probabilities, returns")
    add("--episodes", type=int, metavar="N", help="probabilities, returns")
    add("--seed", type=int, metavar="N", help="of the episodes")
    add("--depth", type=int, metavar="N", help="tree: default 2")
    add("--max-nodes", type=int, metavar="N", help="graph, tree")


def plot(source: str, policy: str | None, output: str, kind: str | None, **flags: Any) -> Result:
    """Draw a policy; or the bounds over time of a saved solve or a benchmark."""
    ending = require_extension(output, _FORMATS)
    require_writable(output)
    if any(is_same_file(path, output) for path in filter(None, [source, policy])):
        raise file_error(output, "the picture would overwrite what it is made from.")
    require_extra("plot", "plotting")
    importlib.import_module("matplotlib").use("agg")  # no window, whatever the desktop
    from matplotlib import pyplot

    given = {name: value for name, value in flags.items() if value is not None}
    try:
        if policy is None:
            kind = _draw_trace(source, kind or "bounds", given)
        else:
            kind = _draw_policy(source, policy, kind, given)
        with replacing(output) as file:
            pyplot.gcf().savefig(file, format=ending[1:], dpi=_DOTS_PER_INCH, bbox_inches="tight")
    finally:
        pyplot.close()
    return Result({"output": output, "kind": kind}, text=f"wrote {printable(output)} ({kind})")


def _draw_trace(source: str, kind: str, flags: dict[str, Any]) -> str:
    from jaxpomdp.plot.traces import saved

    is_built_in = not os.path.isfile(source) and jp.domains.is_built_in(source)
    if kind not in _OF_TRACES or is_built_in or extension(source) in MODELS + POLICIES:
        raise InputError(f"give a MODEL and a POLICY; or, for bounds or gap, {_TRACE_FILES}.")
    _refuse_others(flags, (), kind)
    results = saved(source)
    draw: Callable = jp.plot.bounds
    if isinstance(results, jp.Benchmark) or (isinstance(results, dict) and "runs" in results):
        draw = jp.plot.benchmark
    elif isinstance(results, list) and results and isinstance(results[0], dict):
        draw = jp.plot.race
    try:
        draw(results, gap=kind == "gap")
    except InputError as error:
        raise file_error(source, error) from None
    return kind


def _draw_policy(source: str, path: str, kind: str | None, flags: dict[str, Any]) -> str:
    if kind in _OF_TRACES:
        raise InputError(f"a policy holds no trace; for --kind {kind}, give {_TRACE_FILES}.")
    horizon = horizon_for(path, flags.pop("horizon", None))
    model = jp.load(source, discount=flags.pop("discount", None), horizon=horizon)
    policy = jp.import_policy(path, model)
    corners: list[Any] = []
    if "observed" in flags and model.observed_states is not None:
        flags["observed"] = _member(model.observed_states, flags["observed"])
    if "states" in flags:
        flags["states"] = [_member(model.states, word) for word in flags["states"].split(",")]
    kind = kind or _suitable_kind(model, policy, len(flags.get("states", ())))
    if kind in ("value", "simplex") and "states" in flags:
        states = flags.pop("states")
        if kind == "value" and len(states) != 2:
            raise InputError(f"--kind value takes two --states, not {len(states)}.")
        corners = states if kind == "value" else [states]
    draw = getattr(jp.plot, kind)
    _refuse_others(flags, inspect.signature(draw).parameters, kind)
    draw(model, policy, *corners, **flags)
    return kind


def _member(names: Any, word: str) -> str | int:
    """A name, or else an index."""
    word = word if word in names.positions else word.strip()
    return int(word) if word.isdecimal() and word not in names.positions else word


def _suitable_kind(model: "jp.Model", policy: Any, states_given: int) -> str:
    from jaxpomdp.plot.slices import live_states

    if not states_given and jp.domains.grid_of(model) is not None:
        return "beliefs"
    if not isinstance(policy, jp.Controller) and (states_given or model.observed is None):
        count = states_given or len(live_states(model))
        if count in (2, 3):
            return "value" if count == 2 else "simplex"
    return "probabilities" if states_given else "graph"


def _refuse_others(flags: dict[str, Any], known: Any, kind: str) -> None:
    for name in flags:
        if name not in known:
            raise InputError(f"--{name.replace('_', '-')} does not apply to --kind {kind}.")
