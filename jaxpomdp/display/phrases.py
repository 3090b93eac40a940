"""Names and arrays in a few words, for summaries.

A pytree's leaf may be traced, batched, or whatever a tree map put there, so these take anything.
"""

import itertools
from typing import Any

import jax
import numpy as np

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.display.summaries import Summary
from jaxpomdp.display.text import counted
from jaxpomdp.errors import printable

_NAMES_SHOWN = 6
_STATES_SHOWN = 4
_LONGEST_NAME = 40
_LINE = 72  # characters of names, after which no more are listed
_MOST_READ = 1 << 24  # entries of an array; reading more would make printing slow


def known(leaf: Any) -> np.ndarray | None:
    """A leaf's numbers, unless it is traced, huge, or no array."""
    if is_traced(leaf) or not isinstance(leaf, Array | np.number | np.bool_ | int | float):
        return None
    if isinstance(leaf, jax.Array) and (leaf.is_deleted() or not leaf.is_fully_addressable):
        return None
    return np.asarray(leaf) if 0 < np.size(leaf) <= _MOST_READ else None


def number(leaf: Any) -> str:
    """A scalar, or the range of an array; failing that, what kind of leaf it is."""
    values = known(leaf)
    if values is None or values.dtype.kind not in "biuf":
        kind = "traced" if is_traced(leaf) else type(leaf).__name__
        return f"{kind} {list(leaf.shape)}" if getattr(leaf, "shape", ()) else kind
    ends = values.min().item(), values.max().item()
    words = (f"{end + 0.0:.8g}" if isinstance(end, float) else str(end) for end in ends)
    return " to ".join(dict.fromkeys(words))


def listed(names: Any) -> str:
    """The first few of a sequence or a model's axis, and a count of the rest."""
    words: list[str] = []
    for name in itertools.islice(names, _NAMES_SHOWN):
        if sum(map(len, words)) + len(_short(name)) > _LINE and words:
            break
        words.append(_short(name))
    return _with_rest(words, len(names))


def named(kind: str, name: str | int | None) -> str:
    """A name, or "state 3" where there is only an index."""
    return printable(name) if isinstance(name, str) else f"{kind} {name}"


def likeliest(states: Any, belief: Any) -> str:
    """The likeliest few of a model's `states` under an [S] belief, with their chances."""
    chances = known(belief)
    if chances is None or chances.shape != (len(states),) or chances.dtype.kind != "f":
        return number(belief)
    possible = np.flatnonzero(chances)
    best = possible
    if len(best) > _STATES_SHOWN:  # sorting millions would be slow
        best = best[chances[best] >= np.partition(chances[best], -_STATES_SHOWN)[-_STATES_SHOWN]]
    shown = np.sort(best[np.argsort(-chances[best], kind="stable")[:_STATES_SHOWN]])
    words = [f"{named('state', states[state])} {chances[state]:.3g}" for state in shown.tolist()]
    return _with_rest(words, len(possible))


def policy_summary(noun: str, shape: tuple[int, ...], actions: Any, objective: str) -> Summary:
    """For [K, S] vectors or nodes with [K] actions."""
    if len(shape) != 2:
        return Summary(f"{noun}s of shape {list(shape)}", {"objective": objective})
    headline = f"{counted(shape[0], noun)} over {counted(shape[1], 'state')}"
    return Summary(headline, {"objective": objective, f"{noun}s by action": tally(actions)})


def tally(actions: Any) -> str | None:
    """How many of the [K] nodes take each action."""
    indices = known(actions)
    if indices is None or indices.ndim != 1 or indices.dtype.kind not in "iu":
        return None
    pairs = zip(*np.unique(indices, return_counts=True), strict=True)
    return listed([f"{action}: {count:,}" for action, count in pairs])


def _short(name: str | int) -> str:
    text = str(name)
    return printable(text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}...")


def _with_rest(words: list[str], total: int) -> str:
    more = total - len(words)
    return ", ".join(words + [f"{more:,} more"] * (more > 0))
