"""Backups that need no pruning, once a long horizon's layers differ by little but a constant.

Say that `new` is the backup of `old`, and that another envelope's vectors lie between `least` and
`most` above their matches in `old`. Its true backup is then at most discount x `most` above that
of `old`, and the choices of `new` give at least discount x `least` more than they did.
"""

from jaxpomdp.model.blocks import Blocks
from jaxpomdp.policy.layers import backed_up
from jaxpomdp.policy.nodes import renumbered
from jaxpomdp.solvers.exact.envelopes import Envelope, nearest


class Repeater:
    def __init__(self, blocks: Blocks, old: Envelope, new: Envelope, loss: float) -> None:
        """`loss` is the most by which `new` fell short of the true backup of `old`."""
        self.blocks, self._old, self._loss = blocks, old.nodes.vectors, loss
        self._heirs = nearest(old.nodes, new.nodes, blocks.layout)
        self._matches = self._old[nearest(new.nodes, old.nodes, blocks.layout)]
        self._choices = (
            new.nodes.blocks,
            new.nodes.actions,
            renumbered(new.nodes.links, self._heirs),
        )
        self._is_real = [blocks.layout.states[part.nodes.blocks] >= 0 for part in (old, new)]

    def __call__(self, top: Envelope, allowance: float) -> tuple[Envelope, float] | None:
        """As `Backup`, for `new` or a result of this; None if it would lose too much."""
        exact, vectors = self.blocks.exact, top.nodes.vectors
        least = (vectors[self._heirs] - self._old)[self._is_real[0]].min()
        most = (vectors - self._matches)[self._is_real[1]].max()
        if (loss := self._loss + exact.discount * (most - least)) > allowance:
            return None
        nodes = backed_up(self.blocks, top.nodes, *self._choices)
        return Envelope(nodes, top.witnesses), loss + 2 * exact.rounding(vectors)
