"""SARSOP's .policy: XML with the vectors of each observed state, over the hidden states there."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.errors import InputError, file_error
from jaxpomdp.formats.policies import lines
from jaxpomdp.formats.policies.block_vectors import ObservedVectors, by_observed_state, written_out
from jaxpomdp.formats.policies.planes import Plane, read_planes
from jaxpomdp.formats.pomdpx.document import Document, is_xml, words
from jaxpomdp.formats.pomdpx.factoring import filled_places
from jaxpomdp.formats.writing import joined, number_words
from jaxpomdp.model import Model
from jaxpomdp.model.blocks import Layout
from jaxpomdp.policy.block_graph import BlockGraph
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.reading import quoted, read_bytes


def _own_layout(model: Model) -> Layout:
    """That of the model's POMDPX file."""
    return Layout.whole(model.num_states) if model.observed is None else Layout.of(model.observed)


def read_sarsop(path: str, model: Model) -> AlphaVectors:
    data = read_bytes(path)
    if is_xml(data):
        layout, planes = _read_xml(Document(data, path), model)
    else:
        planes = read_planes(path, data, model)
        with lines.blaming(path):
            layout = _fitting_layout(model, 1 + max(p.block for p in planes), len(planes[0].vector))
    actions, blocks = np.array([(p.action, p.block) for p in planes], np.int32).T.copy()
    vectors = np.stack([plane.vector for plane in planes])
    if layout.is_whole:
        return AlphaVectors(vectors, actions, objective=model.objective)
    for bare in np.setdiff1d(np.arange(layout.count), blocks)[:1]:
        raise file_error(path, f"the policy has no vector for obsValue {bare}.")
    return ObservedVectors(by_observed_state(layout, vectors, blocks), actions, model.objective)


def _fitting_layout(model: Model, count: int, width: int) -> Layout:
    """A policy for the model's .pomdp file covers all states at once, and fits too."""
    own = _own_layout(model)
    for layout in own, Layout.whole(model.num_states):
        if (count, width) == layout.states.shape:
            return layout
    raise lines.another_model(
        f"it has {count:,} x {width:,} observed and hidden states, "
        f"not {own.count:,} x {own.width:,}"
    )


def _read_xml(document: Document, model: Model) -> tuple[Layout, list[Plane]]:
    def count(element: Element, name: str) -> int:
        with document.blaming(element):
            return lines.whole_number(
                document.attribute(element, name), f"a whole number as {name}"
            )

    root = document.root
    if root.tag != "Policy":
        raise document.error(root, "this XML is not a SARSOP policy, whose root is <Policy>.")
    if root.get("type", "value").strip().lower() != "value":
        raise document.error(root, f"the type {quoted(root.attrib['type'])} is not 'value'.")
    document.children(root, "AlphaVector")
    holder = document.one(root, "AlphaVector")
    elements = document.children(holder, "Vector", "SparseVector")
    blocks, width = count(holder, "numObsValue"), count(holder, "vectorLength")
    with document.blaming(holder):
        layout = _fitting_layout(model, blocks, width)
        lines.require_few(len(elements), width)
        if "numVectors" in holder.attrib and count(holder, "numVectors") != len(elements):
            raise InputError(
                f"numVectors is {count(holder, 'numVectors'):,}, and it holds {len(elements):,}."
            )
        if not elements:
            raise InputError("it holds no vectors.")
    planes = []
    for element in elements:
        with document.blaming(element):
            action = lines.action_index(document.attribute(element, "action"), model.actions)
            if (block := count(element, "obsValue")) >= blocks:
                raise InputError(f"obsValue {block} is out of range 0 to {blocks - 1}.")
            planes.append(Plane(action, block, _vector(document, element, width)))
    return layout, planes


def _vector(document: Document, element: Element, width: int) -> np.ndarray:
    if element.tag == "Vector":
        vector = lines.numbers(document.words(element))
        if len(vector) != width:
            raise InputError(f"it has {len(vector):,} numbers, and vectorLength is {width:,}.")
        return vector
    if words(element):
        raise InputError("it holds only <Entry>.")
    vector = np.zeros(width)
    for entry in document.children(element, "Entry"):
        with document.blaming(entry):
            index, *value = document.words(entry)
            if lines.whole_number(index, "an index") >= width or len(value) != 1:
                raise InputError(f"it takes an index below {width:,}, and one number.")
            vector[int(index)] = lines.numbers(value)[0]
    return vector


def sarsop_text(model: Model, policy: AlphaVectors) -> Iterator[str]:
    layout = _own_layout(model)
    if model.observed is not None and isinstance(policy, BlockGraph | ObservedVectors):
        narrow, blocks = np.asarray(policy.stored.narrow, np.float64), policy.stored.blocks
        lines.require_few(*narrow.shape)
        vectors = (
            np.where(layout.states[blocks[batch]] >= 0, narrow[batch], narrow[batch, :1])
            for batch in batches(*narrow.shape)
        )
        return _text(layout, np.asarray(policy.actions), np.asarray(blocks), vectors)

    # A vector over every state is cut up among the observed states that allow its action.
    actions, places = np.asarray(policy.actions), filled_places(layout)
    lines.require_few(len(actions) * layout.count, layout.width)
    applies = np.ones((len(actions), layout.count), bool)
    if model.allowed is not None:
        applies = model.allowed[:, places[:, 0]][actions]
    for state in places[~applies.any(axis=0), 0][:1]:
        raise InputError(f"no action of the policy is allowed in {model.states.describe(state)}.")
    nodes, blocks = applies.nonzero()
    vectors = (
        written_out(policy, batch)[:, places][applies[batch]]
        for batch in batches(len(actions), places.size)
    )
    return _text(layout, actions[nodes], blocks, vectors)


def _text(
    layout: Layout, actions: np.ndarray, blocks: np.ndarray, vectors: Iterator[np.ndarray]
) -> Iterator[str]:
    """For [K] actions and blocks, whose [K, W] vectors come in batches."""
    yield (
        '<?xml version="1.0" encoding="ISO-8859-1"?>\n<Policy version="0.1" type="value">\n'
        f'<AlphaVector vectorLength="{layout.width}" numObsValue="{layout.count}" '
        f'numVectors="{len(actions)}">\n'
    )
    tags = '<Vector action="' + number_words(actions, '" obsValue="') + number_words(blocks, '">')
    for batch in vectors:
        # SARSOP needs a space after the last number too.
        yield joined([tags[: len(batch)], number_words(batch, " "), "</Vector>\n"])
        tags = tags[len(batch) :]
    yield "</AlphaVector> </Policy>\n"
