"""Blind policies, which repeat one action for ever, or the first allowed one where it is not."""

import itertools

import numpy as np

from jaxpomdp.fixed_point import iterates
from jaxpomdp.model import Exact, Model
from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.nodes import Nodes, blank_links
from jaxpomdp.policy.publishing import Publisher


def blind_values(exact: Exact, action: int, max_steps: int | None = None) -> np.ndarray:
    """[S] values that do not exceed their own backup."""
    reward, move = exact.reward[action], exact.moves[action]
    if exact.allowed is not None:
        taken = np.where(exact.allowed[action], action, exact.allowed.argmax(axis=0))
        rows = taken * len(reward) + np.arange(len(reward))
        reward, move = exact.reward.ravel()[rows], exact.transition[rows]
    floor = np.full(len(reward), reward.min() / (1 - exact.discount))
    steps = iterates(
        lambda v: reward + exact.discount * (move @ v), floor, 1e-10 * exact.reward_scale
    )
    best = max(itertools.islice(steps, max_steps), key=lambda step: step.least - step.most)
    return best.image + best.interval(exact.discount, 2 * exact.rounding(best.point))[0]


def promising_actions(exact: Exact) -> list[int]:
    """For a model too large to try them all: the safest action, and the best on average."""
    means = exact.reward.mean(axis=1)
    return sorted({int(np.lexsort((means, exact.reward.min(axis=1)))[-1]), int(means.argmax())})


def blind_nodes(
    model: Model, blocks: Blocks, actions: list[int], max_steps: int | None = None
) -> tuple[Nodes, Publisher]:
    """A node with a true vector for each of `actions` and each block, in that order."""
    values = {action: blind_values(model.exact, action, max_steps) for action in actions}
    kinds, homes = np.divmod(np.arange(len(actions) * blocks.layout.count), blocks.layout.count)
    wanted = np.array(actions)[kinds]
    taken = np.where(blocks.allowed[homes, wanted], wanted, blocks.allowed.argmax(axis=1)[homes])
    owners, branches = blocks.branches_of(homes, taken)
    links = blank_links(blocks, len(homes))
    links[owners, blocks.branches.signals[branches]] = (
        kinds[owners] * blocks.layout.count + blocks.branches.targets[branches]
    )
    vectors = np.concatenate([blocks.layout.cut(vector) for vector in values.values()])
    return Nodes(vectors, homes, taken, links), Publisher(model, blocks, values)
