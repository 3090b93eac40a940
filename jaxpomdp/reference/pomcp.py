"""POMCP as Silver and Veness (2010) give it, with random rollouts and a tree of dictionaries."""

import numpy as np

from jaxpomdp.reference.beliefs import Dense


def pomcp(
    model: Dense,
    belief: np.ndarray,
    simulations: int,
    depth: int,
    exploration: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The root's [A] mean returns and [A] visits."""
    actions = len(model.reward)
    visits, values = {(): np.zeros(actions)}, {(): np.zeros(actions)}  # by history

    def draw(chances: np.ndarray) -> int:
        return int(chances.cumsum().searchsorted(rng.random() * chances.sum()))

    def simulate(state: int, history: tuple | None, steps: int) -> float:
        """`history` is None below the tree."""
        if steps == 0:
            return 0.0
        if history is not None and history not in visits:
            visits[history], values[history], history = np.zeros(actions), np.zeros(actions), None
        if history is None:
            action = int(rng.integers(actions))
        elif not (n := visits[history]).all():
            action = int(rng.choice(np.flatnonzero(n == 0)))
        else:
            action = int((values[history] + exploration * np.sqrt(np.log1p(n.sum()) / n)).argmax())
        reached = draw(model.transition[action, state])
        seen = draw(model.observation[action, reached])
        longer = None if history is None else (*history, action, seen)
        total = model.reward[action, state] + model.discount * simulate(reached, longer, steps - 1)
        if history is not None:
            visits[history][action] += 1
            values[history][action] += (total - values[history][action]) / visits[history][action]
        return total

    for _ in range(simulations):
        simulate(draw(belief), (), depth)
    return values[()], visits[()]
