"""Nodes that behave alike: the same action now, and after any signal that both can see."""

import itertools

import numpy as np


def equivalents(kinds: np.ndarray, links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The node that stands for each of K nodes, and [K, Z] links among those.

    Only nodes of one kind can merge, and none of kind -1. A link of -1 is never followed, so it
    agrees with any. Finding the fewest nodes is then NP-hard; this finds no more than if such
    links had to match.
    """
    everyone = np.arange(len(kinds))
    leaders, misses = everyone, 0
    for sides_with in itertools.cycle([np.maximum, np.minimum]):
        members = np.flatnonzero((leaders == everyone) & (kinds >= 0))
        classes = _refined(members, kinds, links, sides_with)
        merged = np.flatnonzero(classes != everyone)
        leaders, links = classes[leaders], np.where(links < 0, -1, classes[links])
        np.maximum.at(links, classes[merged], links[merged])
        misses = 0 if merged.size else misses + 1
        if misses == 2 or (links[members] >= 0).all():
            break
    return leaders, links


def _refined(
    members: np.ndarray, kinds: np.ndarray, links: np.ndarray, sides_with: np.ufunc
) -> np.ndarray:
    """[K] classes, each named by its first node, split until all of a class's links agree.

    Where they disagree, a node that never sees the signal sides with the highest or the lowest.
    """
    classes = np.arange(len(kinds))
    blank = -1 if sides_with is np.maximum else len(kinds)
    keys = kinds[members, None]
    while members.size:
        rows = np.ascontiguousarray(keys).view(f"V{keys.itemsize * keys.shape[1]}")[:, 0]
        _, firsts, groups, sizes = np.unique(
            rows, return_index=True, return_inverse=True, return_counts=True
        )
        classes[members] = members[firsts][groups]
        order = groups.argsort(kind="stable")
        members, sizes = members[order[sizes[groups[order]] > 1]], sizes[sizes > 1]
        is_followed = links[members] >= 0
        targets = np.where(is_followed, classes[links[members]], blank)
        usual = sides_with.reduceat(targets, sizes.cumsum() - sizes).repeat(sizes, axis=0)
        targets = np.where(is_followed, targets, usual)
        if (targets == usual).all():
            break
        keys = np.column_stack([classes[members], targets])
    return classes
