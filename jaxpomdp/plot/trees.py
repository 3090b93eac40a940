"""A policy's next decisions as a tree."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxpomdp.errors import require_count
from jaxpomdp.explain.trees import Decision, decision_tree
from jaxpomdp.model import Model
from jaxpomdp.plot import boxes
from jaxpomdp.plot.boxes import Arrow, Box
from jaxpomdp.plot.graphs import MAX_NODES
from jaxpomdp.plot.slices import has_several_places, likeliest_observed, outcome_name
from jaxpomdp.plot.words import named

_RARE = 0.002  # the chance of reaching a decision that is not worth working out
_BRANCHES = 4
_LIKELY = 0.1  # for a state to be named
_LONGEST = 4  # decisions in a row that fit across a page


def tree(
    model: Model,
    policy: Any,
    belief: Any = None,
    *,
    depth: int = 2,
    max_nodes: int = 15,
    steps_left: int | None = None,
    observed: str | int | None = None,
    lookahead: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each decision's action, value and likeliest states, and each observation's chance.

    The likeliest `max_nodes` decisions are drawn, and the other branches are summed up. A start
    that spans observed states is taken in the likeliest. All else is as for
    `jaxpomdp.explain.decision_tree`.
    """
    most = require_count("max_nodes", max_nodes, most=MAX_NODES)
    depth = min(require_count("depth", depth, 0), most - 1)
    observed = likeliest_observed(model, observed) if belief is None else observed
    options: dict[str, Any] = {
        "steps_left": steps_left,
        "observed": observed,
        "lookahead": lookahead,
    }
    root = decision_tree(model, policy, belief, depth=depth, min_probability=_RARE, **options)
    levels = _likeliest(root, most)
    numbers = {decision: number for number, decision in enumerate(levels)}
    nodes, arrows = [*map(_box, levels)], []
    for decision, source in numbers.items():
        has_places, rest = has_several_places(decision.children), decision.hidden
        for key, child in decision.children.items():
            if child in numbers:
                label = f"{outcome_name(model, key, has_places)}\n{child.probability:.3g}"
                arrows.append(Arrow(source, numbers[child], label, 0.6 + 1.4 * child.probability))
            else:
                rest += child.probability
        if not numbers.keys().isdisjoint(decision.children.values()):
            for words, chance in ("other observations", rest), ("the end", decision.ends):
                if chance > 0:
                    arrows.append(Arrow(source, len(nodes), f"{chance:.3g}", 0.6))
                    nodes.append(Box([], [words]))
    heading = "" if root.steps_left is None else f"steps left: {root.steps_left}"
    if model.observed_states is not None and model.observed is not None:
        place = named(model.observed_states, int(model.observed[root.belief.argmax()]))
        heading = ", ".join(filter(None, [f"from {place}", heading]))
    return boxes.draw(nodes, arrows, heading, max(levels.values()) < _LONGEST, ax)


def _likeliest(root: Decision, most: int) -> dict[Decision, int]:
    """The decisions to draw, each after its parent, with their depths."""
    levels: dict[Decision, int] = {}
    waiting = [(1.0, 0, root)]
    while waiting and len(levels) < most:
        waiting.sort(key=lambda entry: (-entry[0], entry[1]))
        chance, level, decision = waiting.pop(0)
        levels[decision] = level
        children = sorted(decision.children.values(), key=lambda child: -child.probability)
        shown = children[: _BRANCHES + (len(children) == _BRANCHES + 1)]
        waiting += [(chance * child.probability, level + 1, child) for child in shown]
    return levels


def _box(decision: Decision) -> Box:
    model, belief = decision.model, decision.belief
    action = model.actions.index(decision.action)
    likeliest = np.argsort(-belief, kind="stable")[: 1 if np.count_nonzero(belief) == 2 else 2]
    states = [
        f"{named(model.states, state)}: {belief[state]:.3g}"
        for state in likeliest.tolist()
        if belief[state] >= _LIKELY
    ]
    worth = f"{'cost' if model.objective == 'cost' else 'value'} {decision.value:.4g}"
    notes = [worth, *(states or [f"{np.count_nonzero(belief):,} possible states"])]
    return Box([named(model.actions, action)], notes, action)
