"""`decide`: the steps of the procedure, in order."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxpomdp.almost_sure import buchi, certificate
from jaxpomdp.almost_sure.arena import LOST, WON, Arena
from jaxpomdp.almost_sure.candidates import small_winner
from jaxpomdp.almost_sure.caps import LINKS, PAIRS, SUPPORTS, CapExceeded, Caps
from jaxpomdp.almost_sure.goals import Goal, goal_of
from jaxpomdp.almost_sure.mdp import MDP, Region, normalised
from jaxpomdp.almost_sure.revealing import Check, extension, strong_check, weak_check
from jaxpomdp.almost_sure.strategies import choices_of, lifted, random_play
from jaxpomdp.almost_sure.supports import Explorer, SupportMDP
from jaxpomdp.almost_sure.verdicts import RULES, Verdict
from jaxpomdp.model import Model
from jaxpomdp.policy.controller import Controller

# What is only reported gets this share of `max_pairs`, and so many links a pair.
_REPORTING_SHARE, _REPORTING_LINKS = 10, 10


def decide(
    model: Model,
    *,
    reach: Any = None,
    avoid: Any = None,
    buchi: Any = None,
    cobuchi: Any = None,
    priorities: Any = None,
    automaton: Any = None,
    labels: Mapping[str, Any] | None = None,
    atoms: Mapping[str, Any] | None = None,
    max_supports: int = SUPPORTS,
    max_pairs: int = PAIRS,
    max_links: int = LINKS,
) -> Verdict:
    """Can some strategy meet an objective with probability 1? "win", "lose" or "unknown".

    Safety, reachability and Büchi are always decided, unless a cap is hit. A win comes with a
    controller that has passed the certificate. States are names, indices or an [S] mask.

    Args:
        reach: visit one of these states.
        avoid: never visit these; with `reach`, not before that. It goes with any other objective.
        buchi: visit these infinitely often.
        cobuchi: visit these only finitely often. It may go with `buchi`.
        priorities: [S] or {priority: states}; the largest that recurs must be even. With no
            objective, the model's own.
        automaton: a deterministic parity automaton that must accept: a HOA file, such text, or
            an `almost_sure.Automaton`.
        labels, atoms: {proposition: states} and {proposition: observations}, for the automaton.
            By default a proposition is an atom of the model, or a state's or observation's name.
        max_supports, max_pairs, max_links: caps on a support MDP, on the check for weak revealing,
            and on the links of any one graph.
    """
    caps = Caps.of(max_supports, max_pairs, max_links)
    sets = {"reach": reach, "avoid": avoid, "buchi": buchi, "cobuchi": cobuchi}
    goal = goal_of(
        model, **sets, priorities=priorities, automaton=automaton, labels=labels, atoms=atoms
    )
    game = Game(model, goal, caps)
    try:
        step, answer, strategy, supports = game.play()
        rule = RULES[step, answer]
    except CapExceeded as error:
        game.hit.append(error)
        step, answer, strategy, supports, rule = "cap", "unknown", None, None, "Nothing is decided."
    hit = game.hit[-1] if game.hit and answer == "unknown" else None
    graph = game.built
    judged = game if goal.kind == "parity" else Game(model, Goal.empty(model), caps)
    return Verdict(
        answer,
        rule if hit is None else f"{rule} A cap was hit: {hit}",
        step,
        None if graph is None else len(graph),
        None if hit is None else hit.cap,
        strategy,
        judged.strong,
        judged.reported_weak(),
        None if graph is None or supports is None else _labeller(graph, supports),
    )


def _labeller(graph: SupportMDP, nodes: np.ndarray) -> Any:
    none = graph.targets[:0].copy()  # so that a verdict does not keep the links alive
    bare = dataclasses.replace(
        graph, owners=none, actions=none, bounds=none, targets=none, labels=none
    )
    return functools.partial(_labels, bare, nodes)


def _labels(graph: SupportMDP, nodes: np.ndarray) -> list[str]:
    return ["{" + ", ".join(map(str, graph.support(node))) + "}" for node in nodes.tolist()]


class _Outcome(NamedTuple):
    step: str
    answer: Literal["win", "lose", "unknown"]
    strategy: Controller | None = None
    supports: np.ndarray | None = None  # of the strategy's nodes


class Game:
    """A model and an objective, with each graph built when it is first needed."""

    def __init__(self, model: Model, goal: Goal, caps: Caps) -> None:
        self.model, self.goal, self.caps = model, goal, caps
        self.hit: list[CapExceeded] = []
        self.built: SupportMDP | None = None
        self._weak: Check | None = None

    @functools.cached_property
    def arena(self) -> Arena:
        return Arena.of(self.model, self.goal, self.caps)

    @functools.cached_property
    def explorer(self) -> Explorer:
        return Explorer(self.arena, prunes=self.goal.kind != "parity")

    def graph(self, caps: Caps | None = None) -> SupportMDP:
        if self.built is None:
            self.built = self.explorer.graph(caps or self.caps)
        return self.built

    @functools.cached_property
    def strong(self) -> Check:
        try:
            return strong_check(self.arena)
        except CapExceeded as error:
            return Check.capped(error)

    def weak(self, caps: Caps) -> Check:
        if self.strong.holds is not False:
            return self.strong
        try:
            self._weak = weak_check(self.graph(caps), self.explorer, caps)
        except CapExceeded as error:
            self._weak = Check.capped(error)
        return self._weak

    def _brief(self) -> Caps:
        pairs = -(-self.caps.pairs // _REPORTING_SHARE)
        spent = 0 if self.built is None else max(len(self.built.members), len(self.built.targets))
        links = min(self.caps.links, spent + _REPORTING_LINKS * pairs)
        return self.caps._replace(pairs=pairs, links=links)

    def reported_weak(self) -> Check:
        if self._weak is not None:
            return self._weak
        check = self.weak(self._brief())
        if check.holds is None and self.strong.holds is not None:
            reason = "the verdict does not need this check, and a brief try did not settle it."
            return dataclasses.replace(check, reason=reason)
        return check

    def play(self) -> _Outcome:
        if self.goal.kind == "safety":
            graph = self.graph()
            return self._by_region("safety", graph.avoid(graph.highest(self.arena.is_end(LOST))))
        if self.goal.kind == "reach":
            return self._by_pairs("reach", self.arena.is_end(WON))
        ranks = normalised(self.arena.priorities)
        if ranks.min() == ranks.max():
            with self._skipped_at_cap():
                self.graph(self._brief())  # to report its size
            if ranks[0]:
                return _Outcome("constant", "lose")
            return self._proven(_Outcome("constant", "win", random_play(self.model)))
        graph = self.graph()
        if not self.strong and (ranks.min(), ranks.max()) == (1, 2):
            return self._by_pairs("buchi", ranks == 2)
        region = graph.parity(graph.highest(ranks))
        if self.strong:
            return self._by_region("strong", region)
        wins = region.winning[graph.starts].all()
        if wins or ranks.max() <= 2:
            if weak := self.weak(self.caps):
                return self._by_region("weak" if wins else "weak-012", region)
            if weak.cap:
                self.hit.append(CapExceeded(weak.reason, weak.cap))
        guesses = [choices_of(graph, region.actions)] if wins else []
        if wins:  # wander without losing, and rest once every possible state is good
            haven, resting = graph.staying(graph.highest(ranks) == 0)
            guesses.append(np.where(haven[graph.owners], resting, graph.staying(region.winning)[1]))
        with self._skipped_at_cap():
            extended, priorities = extension(self.explorer, ranks, self.caps)
            hopeful = extended.parity(priorities)
            if not hopeful.winning[graph.starts].all():
                return _Outcome("extension", "lose")
            guesses += _guesses(graph, extended, hopeful)
        for outcome in self._candidates(guesses):
            with self._skipped_at_cap():
                if self._passes(outcome):
                    return outcome
        return _Outcome("none", "unknown")

    @contextlib.contextmanager
    def _skipped_at_cap(self) -> Iterator[None]:
        try:
            yield
        except CapExceeded as error:
            self.hit.append(error.with_traceback(None))

    def _candidates(self, guesses: list[np.ndarray]) -> Iterator[_Outcome]:
        for chosen in guesses:
            with self._skipped_at_cap():
                yield _Outcome("candidate", "win", *lifted(self.graph(), chosen, self.caps))
        yield _Outcome("candidate", "win", random_play(self.model))
        with self._skipped_at_cap():
            if (small := small_winner(self.model, self.goal, self.caps)) is not None:
                yield _Outcome("candidate", "win", small)

    def _by_region(self, step: str, region: Region) -> _Outcome:
        graph = self.graph()
        wins = region.winning[graph.starts].all()
        return self._by_choices(step, choices_of(graph, region.actions) if wins else None)

    def _by_pairs(self, step: str, goal: np.ndarray) -> _Outcome:
        return self._by_choices(step, buchi.winning_choices(self.graph(), goal))

    def _by_choices(self, step: str, chosen: np.ndarray | None) -> _Outcome:
        if chosen is None:
            return _Outcome(step, "lose")
        return self._proven(_Outcome(step, "win", *lifted(self.graph(), chosen, self.caps)))

    def _passes(self, outcome: _Outcome) -> bool:
        assert outcome.strategy is not None
        return certificate.passes(self.model, self.goal, outcome.strategy, self.caps)

    def _proven(self, outcome: _Outcome) -> _Outcome:
        if not self._passes(outcome):
            raise RuntimeError(
                f"the strategy of step {outcome.step!r} fails its certificate: a bug in jaxpomdp."
            )
        return outcome


def _guesses(graph: SupportMDP, extended: MDP, hopeful: Region) -> list[np.ndarray]:
    """What wins the extension, and all that does not lose it. Both are only candidates."""
    harmless = extended.staying(hopeful.winning)[1]
    return [choices_of(graph, hopeful.actions), harmless[: len(graph.owners)]]
