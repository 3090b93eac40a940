"""POMCP's settings, their checks, and the defaults that follow the model."""

import dataclasses
import math
from typing import Any

from jax.sharding import Mesh

from jaxpomdp.backups import on_cpu
from jaxpomdp.devices import device_count, free_bytes
from jaxpomdp.errors import InputError, require_amount, require_count
from jaxpomdp.model import Names
from jaxpomdp.model.limits import machine_memory
from jaxpomdp.online.generating import MAX_STEPS, Generative
from jaxpomdp.online.search import Style, Tuning
from jaxpomdp.online.tree import node_bytes
from jaxpomdp.policy.given import policy_of
from jaxpomdp.policy.horizon import HorizonPolicy
from jaxpomdp.policy.vectors import AlphaVectors
from jaxpomdp.simulation.batching import fitting_in

LEAVES = "auto", "qmdp", "rollouts"
_BACKUPS = "auto", "best", "mean"
_SIMULATIONS = 2000
_TAIL = 0.01  # the share of the discounted weight that the default depth leaves out
_UNDISCOUNTED_DEPTH = 100
_TREE_BYTES = 1 << 28  # by default, at most
_NODES_A_SECOND = 1_000_000
_WIDTH, _BATCH = 64, 1 << 14  # off the CPU
_LIMITS = {
    "simulations": MAX_STEPS,
    "depth": MAX_STEPS,
    "nodes": 1 << 30,
    "width": 1 << 16,
    "trees": 1024,
    "batch": 1 << 20,
    "particles": 1 << 24,
}
_EXPLORATION_OF_BEST, _EXPLORATION_OF_MEAN = 1.5, 2.0  # in standard deviations of the returns
_GROWTH, _DOUBT = 0.125, 4.0  # see `Tuning`


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    simulations: int | None = None
    _: dataclasses.KW_ONLY
    seconds: float | None = None
    depth: int | None = None
    exploration: float | None = None
    backup: str = "auto"
    leaves: Any = "auto"
    particles: int = 2048
    nodes: int | None = None
    reuse: bool = True
    width: int | None = None
    trees: int = 1
    batch: int | None = None

    def __post_init__(self) -> None:
        for name, most in _LIMITS.items():
            if getattr(self, name) is not None or name in ("trees", "particles"):
                require_count(name, getattr(self, name), most=most)
        for name in "seconds", "exploration":
            given = getattr(self, name)
            if given is not None and math.isinf(require_amount(name, given)):
                raise InputError(f"{name} must be finite.")
        Names.of("backup", len(_BACKUPS), _BACKUPS).index(str(self.backup))
        vars(self)["leaves"] = policy_of(self.leaves)
        if not (isinstance(self.leaves, AlphaVectors | HorizonPolicy) or _is_named(self.leaves)):
            raise InputError(
                f"leaves must be a policy with vectors, such as solution.policy, or one of "
                f"{', '.join(LEAVES)}; not {self.leaves!r}."
            )

    def budget(self) -> int | None:
        """Simulations for each tree, or None if only the clock counts."""
        if self.simulations is None and self.seconds is not None:
            return None
        return -(-(self.simulations or _SIMULATIONS) // self.trees)

    def style(self, model: Generative, batch: int) -> Style:
        """For `batch` trees on each device."""
        is_wide = batch == 1 and not on_cpu()
        width = self.width or (
            min(_WIDTH, 1 + (self.budget() or MAX_STEPS) // 32) if is_wide else 1
        )
        has_steady_leaves = model.value is not None and model.rollout is None
        best = self.backup == "best" or (self.backup == "auto" and has_steady_leaves)
        return Style(width, best, ("trees",) if batch > 1 else (), width > 1 and not on_cpu())

    def tuning(self, model: Generative, style: Style, steps_left: int | None) -> Tuning:
        """The numbers that a search reads as it runs, with this model's defaults filled in."""
        left = MAX_STEPS if steps_left is None else max(1, steps_left)
        if model.discount < 1:
            usual = math.ceil(math.log(_TAIL) / math.log(max(model.discount, _TAIL)))
        else:
            usual = model.horizon or _UNDISCOUNTED_DEPTH
        depth = int(min(self.depth or usual, left))
        if self.exploration is not None:
            return Tuning(float(self.exploration), 0.0, 0.0, _DOUBT, depth, left)
        if style.backs_up_best:
            return Tuning(0.0, _EXPLORATION_OF_BEST, _GROWTH, _DOUBT, depth, left)
        return Tuning(0.0, _EXPLORATION_OF_MEAN, 0.0, _DOUBT, depth, left)  # more would sink means

    def capacity(self, actions: int, batch: int = 1) -> int:
        """Room for a decision's new nodes, and as many kept ones."""
        timed = math.inf if self.seconds is None else _NODES_A_SECOND * self.seconds
        new = min(self.budget() or math.inf, timed, _TREE_BYTES // node_bytes(actions))
        nodes = self.nodes or (1 + self.reuse) * (int(new) + 1)
        needed = nodes * node_bytes(actions) * self.trees * batch
        if 2 * needed > machine_memory() or nodes * (actions + 2) > MAX_STEPS:
            raise InputError(
                f"the trees would take {needed / 1e9:,.1f} GB, which is too much here; "
                "lower nodes, trees or batch."
            )
        return nodes

    def lock_step(self, actions: int, belief_bytes: int, mesh: Mesh | None) -> int:
        """The most episodes that share one vmapped search on each device."""
        if self.batch is not None or on_cpu():
            return self.batch or 1
        free = min(free_bytes(mesh) or 16 * _TREE_BYTES, machine_memory() // device_count(mesh))
        trees = self.capacity(actions) * node_bytes(actions) * self.trees
        return fitting_in(free, 3 * trees + 8 * belief_bytes, _BATCH)  # with working copies


def _is_named(leaves: object) -> bool:
    return isinstance(leaves, str) and leaves in LEAVES
