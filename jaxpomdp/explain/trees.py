"""A policy's next decisions as a tree."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpomdp.display.phrases import likeliest, named
from jaxpomdp.errors import InputError, require_amount, require_count
from jaxpomdp.explain.inputs import checked_belief
from jaxpomdp.explain.outlook import Outlook, one_fewer
from jaxpomdp.model import Model

MAX_DECISIONS = 20_000
MAX_FLOATS = 1 << 28  # in all of a tree's beliefs


@dataclasses.dataclass(eq=False, repr=False)
class Decision:
    """One decision and those that follow it. Values are in the model's own sense.

    `belief` is [S]. `q_values` are by action and `children` by observation, each with its
    `probability`. `action` is better than `runner_up` by `margin`.
    """

    model: Model
    belief: np.ndarray  # [S]
    steps_left: int | None
    probability: float  # of what was seen on the way here, given the decision before
    action: str | int
    q_values: dict[str | int, float]  # of the allowed actions
    runner_up: str | int | None  # the best other action
    margin: float  # by which `action` is better than that; inf if there is none
    # By observation; with observed states, by (observed state, observation).
    children: dict[Any, "Decision"] = dataclasses.field(default_factory=dict)
    ends: float = 0.0  # the chance of an observation after which the episode is surely over
    hidden: float = 0.0  # the chance of the other observations that have no child

    @property
    def value(self) -> float:
        """The Q-value of `action`: what it earns, or costs, if the policy takes over after it."""
        return self.q_values[self.action]

    def __repr__(self) -> str:
        lines: list[str] = []
        waiting: list[tuple[str, str, Decision | None]] = [("", "", self)]
        while waiting:  # a deep tree would overflow the stack
            lead, indent, decision = waiting.pop()
            lines.append(lead + (decision._summary() if decision else ""))
            for place, (cause, child) in enumerate(decision._branches()[::-1] if decision else ()):
                waiting.append((f"{indent}+- {cause}", indent + ("|  " if place else "   "), child))
        return "\n".join(lines)

    def _branches(self) -> list[tuple[str, "Decision | None"]]:
        branches: list[tuple[str, Decision | None]] = []
        for key, child in self.children.items():
            *place, seen = key if isinstance(key, tuple) else (key,)
            words = [named("observed state", name) for name in place]
            words.append(named("observation", seen))
            branches.append((f"{', '.join(words)} ({child.probability:.3g}) -> ", child))
        if branches:
            rest = ("rarer observations", self.hidden), ("the end", self.ends)
            branches += [(f"{text} ({chance:.3g})", None) for text, chance in rest if chance]
        return branches

    def _summary(self) -> str:
        rival, lead = named("action", self.runner_up), f"{abs(self.margin):.4g}"
        if self.runner_up is None:
            verdict = "the only choice"
        elif self.margin == 0:
            verdict = f"ties with {rival}"
        else:
            verdict = f"{lead} {'better' if self.margin > 0 else 'worse'} than {rival}"
        worth = f"{'cost' if self.model.objective == 'cost' else 'value'} {self.value:.5g}"
        belief = likeliest(self.model.states, self.belief)
        return f"{named('action', self.action)}: {worth}, {verdict} [{belief}]"


def decision_tree(
    model: Model,
    policy: Any,
    belief: Any = None,
    *,
    depth: int = 2,
    steps_left: int | None = None,
    observed: str | int | None = None,
    min_probability: float = 0.0,
    lookahead: bool = True,
) -> Decision:
    """The decision at a belief, and those after up to `depth` observations. Print it to read it.

    Args:
        min_probability: a decision that is less likely to be reached is left out.
        lookahead: take the action with the best `q_values`, and of equals the earliest. If false,
            take the policy's own, as an `Agent` does; a margin can then be negative.

    The other arguments are as for `q_values`.
    """
    ahead = Outlook(model, policy)
    depth, least = (
        require_count("depth", depth, 0),
        require_amount("min_probability", min_probability),
    )
    belief, left = checked_belief(model, belief, observed), ahead.checked_steps(steps_left)
    root = decided(ahead, belief, left, 1.0, lookahead)
    most, count = min(MAX_DECISIONS, MAX_FLOATS // model.num_states), 1
    # A whole level is counted before any of it is decided, which is the slow part.
    level = [(root, 1.0)]
    for reached in range(depth):
        coming = []
        for parent, chance in level:
            for key, probability, posterior in outcomes(ahead, parent):
                if chance * probability < least:
                    parent.hidden += probability
                    continue
                coming.append((parent, key, probability, posterior, chance * probability))
                if (count := count + 1) > most:
                    raise InputError(
                        f"the tree would hold more than {most:,} decisions; "
                        f"give a depth of at most {reached}, or a higher min_probability."
                    )
        level.clear()
        for parent, key, probability, posterior, chance in coming:
            child = decided(ahead, posterior, one_fewer(parent.steps_left), probability, lookahead)
            parent.children[key] = child
            level.append((child, chance))
        if not level:
            break
    for leaf, _ in level:
        leaf.hidden = sum((probability for _, probability, _ in outcomes(ahead, leaf)), 0.0)
    return root


def decided(
    ahead: Outlook, belief: np.ndarray, left: int | None, probability: float, lookahead: bool
) -> Decision:
    model, values = ahead.model, ahead.q_values(belief, left)
    action = int(ahead.earliest_best(values) if lookahead else ahead.vectors(left).action(belief))
    model.structure.require_allowed(model.actions, np.array(action), np.array(belief.argmax()))
    others = np.where(np.arange(len(values)) == action, -np.inf, values)
    runner_up, margin = None, np.inf
    if others.max() > -np.inf:
        runner_up, margin = (
            model.actions[int(ahead.earliest_best(others))],
            values[action] - others.max(),
        )
        margin = 0.0 if abs(margin) <= ahead.tolerance(values[action]) else float(margin)
    name, named = model.actions[action], ahead.named(values)
    return Decision(model, belief, left, probability, name, named, runner_up, margin)


def outcomes(ahead: Outlook, decision: Decision) -> Iterator[tuple[Any, float, np.ndarray]]:
    """What can be seen next with a decision to follow, its chance and its posterior. The rest of
    the chance is added to `decision.ends`."""
    model, left = ahead.model, decision.steps_left
    if left == 1:
        decision.ends = 1.0
        return
    signals, joints = ahead.joint(decision.belief[None], model.actions.index(decision.action), left)
    for signal, joint in zip(signals.tolist(), joints[:, 0], strict=True):
        chance, key = float(joint.sum()), model.observations[signal % model.num_observations]
        if model.terminal is not None and not joint[~model.terminal].any():
            decision.ends += chance
        elif model.observed is None:
            yield key, chance, joint / chance
        else:
            names, labels = model.structure.require_observed()
            yield (names[labels[joint.argmax()]], key), chance, joint / chance
