"""Almost-sure objectives by brute force, on Python sets. Only tiny models can afford it."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

Support = frozenset[Hashable]


class Game(NamedTuple):
    """The (signal, next state) pairs that each state and action may lead to."""

    edges: dict[Any, dict[int, set[tuple[Any, Any]]]]  # state: allowed action: (signal, next state)
    starts: list[Support]  # one for each signal at the start
    priority: Callable[[Any], int]


def closure(roots: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> set[Any]:
    """All that the roots can lead to, themselves included."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        new = set(following(waiting.pop())) - seen
        seen |= new
        waiting += new
    return seen


def updates(game: Game, support: Support, action: int) -> dict[Any, Support]:
    """The next support, for each signal that can be seen."""
    outcomes = {outcome for state in support for outcome in game.edges[state][action]}
    return {z: frozenset(t for seen, t in outcomes if seen == z) for z, _ in outcomes}


def actions(game: Game, support: Support) -> list[int]:
    """The allowed ones, which are the same in every state of a support."""
    return list(game.edges[next(iter(support))])


def supports(game: Game) -> set[Support]:
    """Those that the starts can lead to."""
    return closure(
        game.starts, lambda b: (c for a in actions(game, b) for c in updates(game, b, a).values())
    )


def chain_wins(roots: Iterable[Any], following: Callable, priority: Callable) -> bool:
    """Whether the largest priority is even in each bottom component that can be reached."""
    links = {node: set(following(node)) for node in closure(roots, following)}
    futures = {node: closure([node], links.__getitem__) for node in links}
    bottoms = (f for node, f in futures.items() if all(node in futures[other] for other in f))
    return all(max(map(priority, bottom)) % 2 == 0 for bottom in bottoms)


def some_support_strategy_wins(game: Game) -> bool:
    """Tries each map from supports to sets of actions. For Büchi, no other strategy does better."""
    table = {b: {a: updates(game, b, a) for a in actions(game, b)} for b in supports(game)}

    def strategies(chosen: dict[Support, tuple[int, ...]]) -> Iterator[dict]:
        met = [c for b in chosen for a in chosen[b] for c in table[b][a].values()]
        support = next((b for b in (*game.starts, *met) if b not in chosen), None)
        if support is None:
            yield chosen
            return
        for count in range(1, len(table[support]) + 1):
            for some in itertools.combinations(table[support], count):
                yield from strategies(chosen | {support: some})

    def wins(chosen: dict[Support, tuple[int, ...]]) -> bool:
        def following(pair: tuple[Any, Support]) -> list[tuple[Any, Support]]:
            s, b = pair
            return [(t, table[b][a][z]) for a in chosen[b] for z, t in game.edges[s][a]]

        roots = [(s, b) for b in game.starts for s in b]
        return chain_wins(roots, following, lambda pair: game.priority(pair[0]))

    return any(map(wins, strategies({})))


def mdp_wins(successors: list[list[set[int]]], priorities: list[int], node: int) -> bool:
    """Tries each deterministic, memoryless strategy, on [node][action] sets of successors."""
    return any(
        chain_wins([node], chosen.__getitem__, priorities.__getitem__)
        for chosen in itertools.product(*successors)
    )


def is_strongly_revealing(game: Game) -> bool:
    """Whether each reachable move has a signal that can only mean the state it reached."""
    states = set().union(*supports(game))
    edges = {(s, a, z, t) for s in states for a, found in game.edges[s].items() for z, t in found}

    def reveals(action: int, signal: Any) -> bool:
        return len({t for _, a, z, t in edges if (a, z) == (action, signal)}) == 1

    revealed = {(s, a, t) for s, a, z, t in edges if reveals(a, z)}
    return all((s, a, t) in revealed for s, a, _, t in edges)


def never_sure(game: Game) -> set[tuple[Any, Support]]:
    """The (state, support) from which a strategy can avoid singletons. Weakly revealing: none."""

    def outcomes(pair: tuple[Support, Support]) -> list[set[tuple[Support, Support]]]:
        c, b = pair
        return [
            {(d, updates(game, b, a)[z]) for z, d in updates(game, c, a).items()}
            for a in actions(game, b)
        ]

    roots = {(frozenset([s]), b): (s, b) for b in supports(game) for s in b}
    safe = {p for p in closure(roots, lambda p: set().union(*outcomes(p))) if len(p[1]) > 1}
    while safe != (kept := {p for p in safe if any(found <= safe for found in outcomes(p))}):
        safe = kept
    return {witness for pair, witness in roots.items() if pair in safe}
