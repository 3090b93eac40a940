"""What `decide` returns, and its rules in words."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from jaxpomdp.almost_sure.revealing import Check
from jaxpomdp.display.summaries import Summarised, Summary
from jaxpomdp.display.text import counted
from jaxpomdp.policy.controller import Controller

_STRONG = "The model is strongly revealing, so its support MDP decides, and that"
RULES = {
    ("safety", "win"): "Some actions keep every support clear of the states to avoid.",
    ("safety", "lose"): "Whatever the strategy, some finite history can enter a state to avoid.",
    ("reach", "win"): "Some actions keep a way to the target open from every possible state.",
    ("reach", "lose"): "No strategy keeps a way to the target open from every possible state.",
    ("constant", "win"): "Every priority that can be reached is even, so every run wins.",
    ("constant", "lose"): "Every priority that can be reached is odd, so every run loses.",
    ("strong", "win"): f"{_STRONG} wins.",
    ("strong", "lose"): f"{_STRONG} loses.",
    ("buchi", "win"): (
        "The objective is Büchi, and some actions keep a way back to its states open from every "
        "possible state."
    ),
    ("buchi", "lose"): (
        "The objective is Büchi, and no strategy keeps a way back to its states open from every "
        "possible state."
    ),
    ("weak", "win"): "The model is weakly revealing, and its support MDP wins.",
    ("weak-012", "lose"): (
        "The model is weakly revealing, its priorities come down to 0, 1 and 2, and its support "
        "MDP loses."
    ),
    ("extension", "lose"): (
        "The revealing extension loses: no strategy wins even if any step may show the state."
    ),
    (
        "candidate",
        "win",
    ): "No theorem applies, but a strategy that was tried passes the certificate.",
    (
        "none",
        "unknown",
    ): "No theorem applies, and no strategy that was tried passes the certificate.",
}
_MEANINGS = {
    "win": "some strategy meets the objective with probability 1",
    "lose": "no strategy meets the objective with probability 1",
    "unknown": "neither a win nor a loss is proved",
}


def check_text(check: Check) -> str:
    """The outcome of a check of revealing, with its reason."""
    word = {True: "yes", False: "no", None: "not established"}[check.holds]
    return f"{word}: {check.reason}" if check.reason else word


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verdict(Summarised):
    """Whether some strategy meets the objective with probability 1.

    Attributes:
        answer: "win" and "lose" are both proved; whatever is not is "unknown".
        rule, step: why, in plain words and as a short name.
        strategy: for a win, a `Controller` that has passed the certificate.
        supports, cap: the size of the support MDP, and the limit that was hit; either may be None.
        strong, weak: the two checks of revealing, each with a `witness` where it fails.
    """

    answer: Literal["win", "lose", "unknown"]
    rule: str  # why, in plain words
    step: str  # a short name for the rule
    supports: int | None  # in the support MDP; None if it hit a cap
    cap: str | None  # the one that left the answer unknown
    strategy: Controller | None  # for a win; it has passed the certificate
    strong: Check
    weak: Check
    _labels: Callable[[], list[str]] | None

    @property
    def strongly_revealing(self) -> bool | None:
        """Whether every move has some chance of revealing where it led; None if a cap was hit."""
        return self.strong.holds

    @property
    def weakly_revealing(self) -> bool | None:
        """Whether every strategy is almost surely sure of the state infinitely often, or None."""
        return self.weak.holds

    @property
    def labels(self) -> list[str] | None:
        """The support that each node of the strategy stands for, as text to draw it with."""
        return self._labels() if self._labels else None

    def _summary(self) -> Summary:
        rows: dict[str, object] = {
            "rule": self.rule,
            "strongly revealing": check_text(self.strong),
            "weakly revealing": check_text(self.weak),
            "supports": None if self.supports is None else f"{self.supports:,}",
            "cap": self.cap,
            "strategy": self.strategy and f"{counted(self.strategy.num_nodes, 'node')}, certified",
        }
        return Summary(f"{self.answer}: {_MEANINGS[self.answer]}", rows)

    def __bool__(self) -> bool:
        raise TypeError("a verdict has three values; compare its answer with 'win'.")
