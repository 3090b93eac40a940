"""The decision diagram of a DD parameter, as one rule for each path to a number other than 0."""

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from jaxpomdp.formats.pomdp.tokens import ANY
from jaxpomdp.formats.pomdpx.declarations import Role, Symbol
from jaxpomdp.formats.pomdpx.document import Document
from jaxpomdp.formats.pomdpx.rules import RuleList
from jaxpomdp.model.limits import check_entries
from jaxpomdp.reading import quoted

_PARTS = ("Node", "Terminal", "SubDAG")


class _Paths(NamedTuple):
    fields: np.ndarray  # [V, N]
    numbers: np.ndarray  # [N]


def read_diagram(
    document: Document, parameter: Element, parents: Sequence[Symbol], own: Sequence[Symbol]
) -> RuleList:
    """Fields are in the order of `parents`, then `own`. A reward has no variable of its own."""
    document.children(parameter, "DAG", "SubDAGTemplate")
    root = document.one(parameter, "DAG")
    try:
        paths = _Diagram(document, parameter, [*parents, *own], bool(own)).below(root)
    except RecursionError:
        raise document.error(root, "it is nested too deeply.") from None
    return RuleList(*paths, np.zeros(len(paths.numbers), int), [root])


class _Diagram:
    def __init__(
        self, document: Document, parameter: Element, symbols: list[Symbol], probabilities: bool
    ) -> None:
        self._document, self._symbols, self._probabilities = document, symbols, probabilities
        self._templates: dict[str, Element] = {}
        for template in parameter.iterfind("SubDAGTemplate"):
            name = document.attribute(template, "id")
            if self._templates.setdefault(name, template) is not template:
                raise document.error(template, f"the id {quoted(name)} repeats.")
        self._expanded: dict[str, _Paths | None] = {}  # None while a template is being expanded

    def below(self, holder: Element) -> _Paths:
        """The paths of the one part that a DAG, an edge or a template holds."""
        document = self._document
        document.children(holder, *_PARTS)
        part = document.one(holder, *_PARTS)
        if part.tag == "Terminal":
            (number,) = document.numbers([part], [[document.word(part)]], self._probabilities)
            return self._constant(number, count=int(number != 0))
        return self._node(part) if part.tag == "Node" else self._shorthand(part)

    def _constant(self, number: float, count: int = 1) -> _Paths:
        return _Paths(np.full((len(self._symbols), count), ANY, np.int32), np.full(count, number))

    def _node(self, node: Element) -> _Paths:
        column = self._column(node)
        branches: dict[int, _Paths] = {}
        size = 0
        for edge in self._document.children(node, "Edge"):
            position = self._position(edge, column)
            if position in branches:
                raise self._document.error(edge, f"the value {quoted(edge.attrib['val'])} repeats.")
            fields, numbers = self.below(edge)
            # A template may test this variable again.
            possible = (fields[column] == ANY) | (fields[column] == position)
            branches[position] = _Paths(fields[:, possible], numbers[possible])
            branches[position].fields[column] = position
            size += branches[position].fields.size
            with self._document.blaming(node):
                check_entries("diagram's", size)
        all_fields, all_numbers = zip(self._constant(0, count=0), *branches.values(), strict=True)
        return _Paths(np.hstack(all_fields), np.hstack(all_numbers))

    def _shorthand(self, part: Element) -> _Paths:
        written = self._document.attribute(part, "type")
        match written.lower():
            case "template":
                return self._template(part)
            case "uniform":
                return self._constant(1 / len(self._symbols[self._column(part)]))
            case "deterministic":
                column, paths = self._column(part), self._constant(1.0)
                paths.fields[column] = self._position(part, column)
                return paths
            case "persistent":
                return self._persistent(part)
        raise self._document.error(
            part,
            f"unknown type {quoted(written)}; "
            "choose from deterministic, persistent, uniform and template.",
        )

    def _persistent(self, part: Element) -> _Paths:
        after = self._symbols[self._column(part)]
        columns = [
            at for at, symbol in enumerate(self._symbols) if symbol.variable is after.variable
        ]
        if after.role is not Role.AFTER or len(columns) != 2:
            message = "'persistent' needs a vnameCurr whose vnamePrev is in <Parent>."
            raise self._document.error(part, message)
        paths = self._constant(1.0, count=len(after))
        paths.fields[columns] = np.arange(len(after))
        return paths

    def _template(self, use: Element) -> _Paths:
        name = self._document.attribute(use, "idref")
        if name not in self._templates:
            raise self._document.error(use, f"no <SubDAGTemplate> has the id {quoted(name)}.")
        if name not in self._expanded:
            self._expanded[name] = None
            self._expanded[name] = self.below(self._templates[name])
        paths = self._expanded[name]
        if paths is None:
            raise self._document.error(use, f"the template {quoted(name)} contains itself.")
        return paths

    def _column(self, element: Element) -> int:
        name = self._document.attribute(element, "var")
        for column, symbol in enumerate(self._symbols):
            if symbol.name == name:
                return column
        raise self._document.error(element, f"{quoted(name)} is not in <Parent> or <Var>.")

    def _position(self, element: Element, column: int) -> int:
        word = self._document.attribute(element, "val")
        with self._document.blaming(element):
            return self._symbols[column].position(word)
