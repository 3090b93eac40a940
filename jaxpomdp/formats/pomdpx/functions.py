"""The functions of each section: which variables they set, on which they depend, and how."""

import graphlib
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from jaxpomdp.formats.pomdpx.declarations import Declarations, Role, Symbol
from jaxpomdp.formats.pomdpx.diagrams import read_diagram
from jaxpomdp.formats.pomdpx.document import Document
from jaxpomdp.formats.pomdpx.rules import Rules
from jaxpomdp.formats.pomdpx.tables import read_table
from jaxpomdp.reading import quoted


class Section(NamedTuple):
    tag: str
    sets: Role
    reads: tuple[Role, ...]


START = Section("InitialStateBelief", Role.BEFORE, (Role.BEFORE,))
TRANSITION = Section("StateTransitionFunction", Role.AFTER, (Role.ACTION, Role.BEFORE, Role.AFTER))
OBSERVATION = Section("ObsFunction", Role.OBSERVATION, (Role.ACTION, Role.AFTER))
REWARD = Section("RewardFunction", Role.REWARD, (*TRANSITION.reads, Role.OBSERVATION))
SECTIONS = (START, TRANSITION, OBSERVATION, REWARD)

_READERS = {"TBL": read_table, "DD": read_diagram}


class Function(NamedTuple):
    element: Element
    sets: list[Symbol]
    parents: list[Symbol]
    rules: Rules


def read_section(
    document: Document, declarations: Declarations, section: Section
) -> list[Function]:
    """Its functions, which between them set each of its variables once."""
    holder = document.optional(document.root, section.tag)
    tag = "Func" if section is REWARD else "CondProb"
    functions, done = [], set()
    for element in () if holder is None else document.children(holder, tag):
        functions.append(_function(document, declarations, section, element))
        for symbol in functions[-1].sets:
            if symbol in done:
                raise document.error(element, f"{quoted(symbol.name)} already has a <{tag}>.")
            done.add(symbol)
    for symbol in declarations.with_role(section.sets):
        if symbol not in done:
            message = f"{quoted(symbol.name)} has no <{tag}> in <{section.tag}>."
            raise document.error(symbol.element if holder is None else holder, message)
    return functions


def in_stages(document: Document, functions: Sequence[Function]) -> list[list[Function]]:
    """Grouped so that each function comes after those that set its parents."""
    setter = {symbol: at for at, function in enumerate(functions) for symbol in function.sets}
    sorter = graphlib.TopologicalSorter(
        {
            at: [setter[parent] for parent in function.parents if parent in setter]
            for at, function in enumerate(functions)
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [functions[at] for at in error.args[1]]
        names = " -> ".join(quoted(function.sets[0].name) for function in cycle)
        raise document.error(cycle[0].element, f"its parents form a cycle: {names}.") from None
    stages = []
    while ready := sorter.get_ready():
        stages.append([functions[at] for at in ready])
        sorter.done(*ready)
    return stages


def _function(
    document: Document, declarations: Declarations, section: Section, element: Element
) -> Function:
    def symbols(tag: str, roles: tuple[Role, ...]) -> list[Symbol]:
        holder = document.one(element, tag)
        names = document.words(holder)
        whole = " ".join(names)
        if whole in declarations.symbols:  # a name that stands alone may hold spaces
            names = [whole]
        elif tag == "Parent" and whole.lower() == "null":
            return []
        with document.blaming(holder):
            found = [declarations.find(name) for name in names]
        for symbol in found:
            if symbol.role not in roles:
                wanted = " or ".join(role.value for role in roles)
                fault = f"{quoted(symbol.name)} is {symbol.role.value}"
                raise document.error(holder, f"{fault}, but <{section.tag}> needs {wanted} here.")
        return found

    document.children(element, "Var", "Parent", "Parameter")
    sets, parents = symbols("Var", (section.sets,)), symbols("Parent", section.reads)
    named = [*parents, *sets]
    for symbol in named:
        if named.count(symbol) > 1:
            raise document.error(element, f"{quoted(symbol.name)} repeats in <Var> and <Parent>.")

    parameter = document.one(element, "Parameter")
    document.require_attributes(parameter, ["type"])
    form = parameter.get("type", "TBL").strip()
    if form.upper() not in _READERS:
        raise document.error(parameter, f"the type {quoted(form)} is not supported; use TBL or DD.")
    own = [] if section is REWARD else sets
    listed = _READERS[form.upper()](document, parameter, parents, own)
    columns = [*parents, *own]
    order = sorted(range(len(columns)), key=lambda at: columns[at].role is not Role.ACTION)
    rules = Rules.of([columns[at] for at in order], listed._replace(fields=listed.fields[order]))
    return Function(element, sets, parents, rules)
