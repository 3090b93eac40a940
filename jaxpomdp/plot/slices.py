"""A line or a triangle of beliefs: its corners, and where observations move a belief on it."""

from typing import Any, NamedTuple

import numpy as np

from jaxpomdp.display.text import counted
from jaxpomdp.errors import InputError, require_type
from jaxpomdp.explain.inputs import checked_belief
from jaxpomdp.explain.outlook import Outlook, one_fewer
from jaxpomdp.explain.switching import checked_corners
from jaxpomdp.explain.trees import Decision, decided, outcomes
from jaxpomdp.model import Model, require_model
from jaxpomdp.model.factored.variables import Variables
from jaxpomdp.plot.words import named, setting, shown, worth

_CANDIDATES = 32  # states that are tried as corners
_MOST_MOVES = 5
_NEAR = 1e-6


class Move(NamedTuple):
    seen: str  # the observation, with its chance
    then: str  # the next action
    weights: np.ndarray  # [N] of the corners
    is_inside: bool  # or else the weights are those of a projection


def live_states(model: Model) -> np.ndarray:
    """Those that are neither terminal nor, like a terminal one, never left and never paid."""
    is_live = np.zeros(model.num_states, bool)
    for stage in model.stages if model.is_staged else [model]:
        for move, reward in zip(stage.exact.moves, np.asarray(stage.reward), strict=True):
            is_live |= (move.diagonal() < 1) | (reward != 0)
    return np.flatnonzero(is_live | (np.asarray(model.final_reward) != 0))


def likeliest_observed(model: Model, observed: str | int | None) -> str | int | None:
    """The observed state that was given, or else the one that the start favours."""
    require_model(model)
    if observed is not None or model.observed is None:
        return observed
    return int(np.bincount(model.observed, model.at(0).exact.start).argmax())


def outcome_name(model: Model, key: Any, is_place_shown: bool) -> str:
    """For a key of `Decision.children`."""
    *place, seen = key if isinstance(key, tuple) else (key,)
    words = [named(model.observations, model.observations.index(seen))]
    if is_place_shown and model.observed_states is not None:
        words.insert(0, named(model.observed_states, model.observed_states.index(place[0])))
    return ", ".join(words)


def has_several_places(keys: Any) -> bool:
    return len({key[0] for key in keys if isinstance(key, tuple)}) > 1


class Slice:
    """The mixtures of N beliefs, under a policy, with so many steps left."""

    def __init__(
        self,
        model: Model,
        policy: Any,
        given: list[Any],  # N corners; None is chosen here
        steps_left: int | None,
        observed: str | int | None,
        lookahead: bool,
    ) -> None:
        self.model, self.ahead, self.lookahead = model, Outlook(model, policy), lookahead
        self.left, self._observed = self.ahead.checked_steps(steps_left), observed
        given = [
            self._certain(each) if isinstance(each, int | np.integer) else each for each in given
        ]
        known = [checked_belief(model, each, observed) for each in given if each is not None]
        chosen = iter(self._chosen(known, len(given) - len(known)))
        given = [self._certain(next(chosen)) if each is None else each for each in given]
        self.corners = checked_corners(model, given, observed)  # [N, S]
        if np.linalg.matrix_rank(self.corners, _NEAR) < len(given):
            raise InputError("the corners must differ, and none may be a mixture of the others.")
        self.is_of_states = bool((self.corners.max(axis=1) == 1).all())

    def _certain(self, state: Any) -> np.ndarray:
        return (np.arange(self.model.num_states) == self.model.states.index(state)).astype(float)

    def _chosen(self, known: list[np.ndarray], count: int) -> list[int]:
        """Live states that are likely at the start and, where possible, call for other actions."""
        if not count:
            return []
        model, states = self.model, live_states(self.model)
        if model.observed_states is not None and model.observed is not None:
            if known:
                place = model.observed[known[0].argmax()]
            elif self._observed is not None:
                place = model.observed_states.index(self._observed)
            else:  # the likeliest at the start of those that have enough live states
                chances = np.bincount(model.observed, model.at(0).exact.start)
                is_large = np.bincount(model.observed[states], minlength=len(chances)) >= count
                place = np.where(is_large, chances, -1).argmax()
            states = states[model.observed[states] == place]
        for belief in known:
            states = states[belief[states] < 1]
        if len(states) < count:
            raise InputError(f"there are too few live states for {len(known) + count} corners.")
        ranked = states[np.argsort(-model.at(0).exact.start[states], kind="stable")][:_CANDIDATES]
        rule = self.ahead.vectors(self.left).action
        taken = {int(rule(belief)) for belief in known}
        fresh: list[int] = []
        for state in ranked.tolist():
            if len(fresh) < count and (action := int(rule(self._certain(state)))) not in taken:
                taken.add(action)
                fresh.append(state)
        return sorted(list(dict.fromkeys([*fresh, *ranked.tolist()]))[:count])

    @property
    def names(self) -> list[str]:
        states = self.model.states
        if isinstance(states, Variables) and len(states.members) > 1 and self.is_of_states:
            values = states.decode(self.corners.argmax(axis=1))
            differing = [name for name, column in values.items() if len(set(column)) > 1]
            return [
                shown(" ".join(setting(name, values[name][at]) for name in differing), 32)
                for at in range(len(self.corners))
            ]
        ordinals = "first", "second", "third"
        return [
            named(self.model.states, int(corner.argmax())) if corner.max() == 1 else f"{nth} belief"
            for corner, nth in zip(self.corners, ordinals, strict=False)
        ]

    @property
    def worth(self) -> str:
        word = worth(self.model.objective)
        return word if self.left is None else f"{word}, {counted(self.left, 'step')} left"

    def located(self, belief: np.ndarray) -> tuple[np.ndarray, bool] | None:
        """[N] weights and whether they give this belief; None if it shares no state with any."""
        supports = self.corners > 0
        if not belief[supports.any(axis=0)].any():
            return None
        if supports.sum(axis=0).max() == 1:  # so condition on the corners' states
            weights = supports @ belief
        else:
            weights = np.maximum(np.linalg.lstsq(self.corners.T, belief)[0], 1e-300)
        weights = weights / weights.sum()
        return weights, bool(np.abs(weights @ self.corners - belief).sum() < _NEAR)

    def origin(self, belief: Any) -> np.ndarray:
        """[N] the weights of a belief that must lie here. By default those of the start, if it
        lies here and is no corner, or else of the centre."""
        if belief is None:
            found = self.located(self.model.at(0).exact.start)
            is_usable = found is not None and found[1] and found[0].max() < 1
            return (
                found[0] if found and is_usable else np.ones(len(self.corners)) / len(self.corners)
            )
        found = self.located(checked_belief(self.model, belief, self._observed))
        if found is None or not found[1]:
            raise InputError(f"belief must be a mixture of {' and '.join(self.names)}.")
        return found[0]

    def moves(self, weights: np.ndarray, action: str | int | None) -> tuple[str, list[Move]]:
        """A heading, and the likeliest outcomes of an action. By default that is the policy's, or
        if its observations say nothing, the one whose observations say most."""
        model, belief = self.model, weights @ self.corners
        own = model.actions.index(decided(self.ahead, belief, self.left, 1, self.lookahead).action)
        if action is None:
            spreads = {each: self._spread(belief, each) for each in self.ahead.allowed(belief)}
            is_telling = spreads[own] > _NEAR or max(spreads.values()) <= _NEAR
            taken = own if is_telling else max(spreads, key=spreads.__getitem__)
        else:
            require_type("action", action, str | int | np.integer, "a name or an index")
            taken = model.actions.index(action)
            model.structure.require_allowed(model.actions, np.array(taken), belief.argmax())
        seen = self._outcomes(belief, taken)
        places = has_several_places(key for key, *_ in seen)
        moves: list[Move] = []
        for key, chance, posterior in sorted(seen, key=lambda outcome: -outcome[1]):
            if len(moves) < _MOST_MOVES and (found := self.located(posterior)):
                then = decided(self.ahead, posterior, one_fewer(self.left), chance, self.lookahead)
                after = named(model.actions, model.actions.index(then.action))
                text = f"{outcome_name(model, key, places)} (chance {chance:.2g})"
                moves.append(Move(text, after, *found))
        heading = f"after {named(model.actions, taken)}" + ", which is not the best" * (
            taken != own
        )
        return heading + f" ({len(seen) - len(moves)} not shown)" * (len(moves) < len(seen)), moves

    def _outcomes(self, belief: np.ndarray, action: int) -> list[tuple[Any, float, np.ndarray]]:
        name = self.model.actions[action]
        return list(
            outcomes(self.ahead, Decision(self.model, belief, self.left, 1, name, {}, None, 0))
        )

    def _spread(self, belief: np.ndarray, action: int) -> float:
        """How far apart the posteriors lie in this slice."""
        found = [(self.located(after), p) for _, p, after in self._outcomes(belief, action)]
        pairs = [(place[0], chance) for place, chance in found if place]
        if not pairs:
            return 0.0
        places, chances = map(np.array, zip(*pairs, strict=True))
        return float(chances @ np.abs(places - np.average(places, 0, chances)).sum(axis=1))
