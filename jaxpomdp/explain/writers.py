"""Controllers as Graphviz DOT, and as JSON by name. The JSON format is in docs/explaining.md."""

import functools
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxpomdp.errors import InputError, printable, require_amount, require_type
from jaxpomdp.explain.captions import Arrows, arrows_of, captions
from jaxpomdp.explain.diagrams import Choice, Diagram, Edge
from jaxpomdp.model import Model, Names, require_model
from jaxpomdp.policy.controller import Controller

# Graphviz reads backslash sequences and HTML entities inside a quoted label.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
RARE = 0.005  # a drawing leaves out a random controller's less likely choices
_LINE = 60  # characters in one line of a label
_DOT_HEAD = """digraph policy {
  rankdir=LR;
  node [shape=box, style=rounded, fontname=Helvetica];
  edge [fontname=Helvetica, fontsize=11];
  start [shape=point];"""


def to_dot(
    model: Model, controller: Controller, *, labels: Any = None, min_probability: float = RARE
) -> str:
    """A controller as Graphviz DOT, without the nodes and edges that the start cannot reach.

    Args:
        labels: text to add to nodes: a list of one for each, or {node: text}.
        min_probability: less likely actions and successors are left out too.
    """
    least = require_amount("min_probability", min_probability)
    return dot(checked_diagram(model, controller, least), labels)


def to_json(model: Model, controller: Controller, *, labels: Any = None) -> str:
    """A controller as JSON by name, which can be run without the model from its start."""
    return named_json(checked_diagram(model, controller, 0.0), labels)


def checked_diagram(model: Model, controller: Controller, least: float) -> Diagram:
    require_model(model)
    source = "a Controller (for any other policy, use the methods of what jp.compact returns)"
    require_type("controller", controller, Controller, source)
    return Diagram.of_controller(model, controller, least)


def checked_labels(given: Any, count: int) -> dict[int, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        if not is_list or len(given := dict(enumerate(given))) != count:
            raise InputError(f"labels must be {{node: text}}, or list all {count} nodes' texts.")
    nodes = Names("node", count)
    return {nodes.index(node): str(text) for node, text in given.items() if text is not None}


def dot(diagram: Diagram, labels: Any) -> str:
    model, texts = diagram.model, checked_labels(labels, diagram.num_nodes)
    quoted = functools.cache(_quoted)
    lines, has_end = [_DOT_HEAD], False

    def draw(source: str, arrows: Arrows) -> Iterator[str]:
        for target, causes in arrows.items():
            label = f" [label={quoted(*causes)}]" if any(causes) else ""
            yield f"  {source} -> {'end' if target is None else f'n{target}'}{label};"

    lines += draw("start", arrows_of(model, diagram.starts, "", _name))
    for node, choices in diagram.nodes.items():
        title, arrows = captions(model, choices, _name)
        note = map(printable, texts[node].splitlines()) if node in texts else ()
        lines.append(f"  n{node} [label={quoted(*title, *note)}];")
        lines += draw(f"n{node}", arrows)
        has_end |= None in arrows
    return "\n".join([*lines, *["  end [shape=plaintext];"] * has_end, "}\n"])


def _name(names: Names, index: int) -> str:
    return printable(str(names[index]))


def _quoted(*lines: str) -> str:
    wrapped = (
        part
        for line in lines
        for part in (textwrap.wrap(line, _LINE) if len(line) > _LINE else [line])
    )
    return '"' + "\\n".join(part.translate(_DOT_ESCAPES) for part in wrapped) + '"'


def named_json(diagram: Diagram, labels: Any, value: float | None = None) -> str:
    model, texts = diagram.model, checked_labels(labels, diagram.num_nodes)
    observations, seen = (
        list(map(str, model.observations)),
        list(map(str, model.observed_states or ())),
    )

    def nested(edges: list[Edge]) -> Any:
        """By observed state, observation and, if it is drawn at random, target."""
        root: dict[Any, Any] = {"": {}}
        for observed, observation, target, chance in edges:
            name = None if target is None else f"n{target}"
            table, key = root, ""
            if observed is not None:
                table, key = table.setdefault(key, {}), seen[observed]
            if observation is not None:
                table, key = table.setdefault(key, {}), observations[observation]
            if diagram.is_random and name:
                table.setdefault(key, {})[name] = chance
            else:
                table[key] = name
        return root[""]

    def option(action: int, choice: Choice) -> dict[str, Any]:
        chance = {"probability": choice.chance} if diagram.is_random else {}
        return {"action": model.actions[action], **chance, "next": nested(choice.edges)}

    def entry(node: int, choices: dict[int, Choice]) -> dict[str, Any]:
        options = [option(*item) for item in choices.items()]
        label = {"label": texts[node]} if node in texts else {}
        return label | ({"choices": options} if diagram.is_random else options[0])

    head: dict[str, Any] = {
        "jaxpomdp_controller_version": 1,
        "stochastic": diagram.is_random,
        "observed_states": model.observed is not None,
    }
    if value is not None:
        head |= {"objective": model.objective, "value": value}
    if diagram.is_random and (allowed := model.structure.allowed_in) is not None:
        head["allowed"] = {
            place: [model.actions[action] for action in column.nonzero()[0]]
            for place, column in zip(seen, allowed.T, strict=True)
        }
    head["start"] = nested(diagram.starts)
    # One line for each node, where `indent` would give each edge its own.
    fields = "".join(f'  "{key}": {json.dumps(field)},\n' for key, field in head.items())
    nodes = ",\n".join(
        f'    "n{node}": {json.dumps(entry(node, choices))}'
        for node, choices in diagram.nodes.items()
    )
    return f'{{\n{fields}  "nodes": {{\n{nodes}\n  }}\n}}\n'
