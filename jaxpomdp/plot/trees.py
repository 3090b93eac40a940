"""A policy's next decisions as a tree."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxpomdp.display.text import counted
from jaxpomdp.errors import require_count
from jaxpomdp.explain.captions import with_chance
from jaxpomdp.explain.trees import Decision, decision_tree
from jaxpomdp.model import Model
from jaxpomdp.model.factored.variables import Variables
from jaxpomdp.plot import boxes
from jaxpomdp.plot.boxes import Arrow, Box
from jaxpomdp.plot.graphs import MAX_NODES
from jaxpomdp.plot.slices import has_several_places, likeliest_observed, outcome_name
from jaxpomdp.plot.words import named, setting, worth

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
    max_nodes: int = 12,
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
    parents = {child: parent for parent in levels for child in parent.children.values()}
    nodes, arrows = [_box(decision, parents.get(decision)) for decision in levels], []
    for decision, source in numbers.items():
        has_places, rest = has_several_places(decision.children), decision.hidden
        has_choice = len(decision.children) > 1 or decision.hidden + decision.ends > 0
        for key, child in decision.children.items():
            if child in numbers:
                label = f"{outcome_name(model, key, has_places)}\n{child.probability:.3g}"
                label = label if has_choice else ""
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


def _box(decision: Decision, parent: Decision | None) -> Box:
    model, belief = decision.model, decision.belief
    action = model.actions.index(decision.action)
    likeliest = np.argsort(-belief, kind="stable")[: 1 if np.count_nonzero(belief) == 2 else 2]
    notes = [
        with_chance(named(model.states, state), round(belief[state], 12))
        for state in likeliest.tolist()
        if belief[state] >= _LIKELY
    ]
    if parent and isinstance(model.states, Variables) and len(model.states.members) > 1:
        notes = _news(model.states, parent.belief, belief)
    notes = notes or [counted(int(np.count_nonzero(belief)), "possible state")]
    value = f"{worth(model.objective)} {decision.value:.4g}"
    return Box([named(model.actions, action)], [value, *notes], action)


def _news(states: Variables, before: np.ndarray, after: np.ndarray) -> list[str]:
    """The likeliest value of the two variables whose chances have changed most."""
    marginals = states.marginals(np.stack([before, after]))
    changes = {name: np.abs(new - old).sum() for name, (old, new) in marginals.items()}
    news = []
    for name in sorted(changes, key=lambda name: -changes[name])[:2]:
        if changes[name] > _RARE:
            chances = marginals[name][1]
            value = states.values[name][int(chances.argmax())]
            news.append(with_chance(setting(name, value), round(float(chances.max()), 12)))
    return news
