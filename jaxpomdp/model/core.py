"""The model pytree."""

import dataclasses
import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxpomdp.arrays import Array, is_traced
from jaxpomdp.errors import InputError, require_type
from jaxpomdp.model import checks
from jaxpomdp.model.entry import checked_fields, stacked_transition
from jaxpomdp.model.exact import Exact
from jaxpomdp.model.names import Axes, Names
from jaxpomdp.model.sampling import Sampler
from jaxpomdp.model.sparse import SparseTransition
from jaxpomdp.model.tables import Tables, lay_out_moves

Objective: TypeAlias = Literal["reward", "cost"]


def sign_of(objective: Objective) -> int:
    """The factor between the maximised numbers of the kernels and those that users see."""
    return -1 if objective == "cost" else 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A POMDP, made by `jaxpomdp.pomdp` or `jaxpomdp.load`.

    Every leaf is a float array, so jit, vmap and grad take a model as it is. Concrete leaves stay
    float64 on the host; kernels get a copy in JAX's current precision.
    """

    transition: Array | SparseTransition  # [A, S, S']
    observation: Array  # [A, S', Z]
    reward: Array  # [A, S] expected, and always maximised: the negated cost of a cost model
    start: Array  # [S]
    discount: Array | float | None  # []
    terminal_value: Array | None  # [S] in the model's own sense, paid at the horizon
    horizon: int | None = dataclasses.field(metadata={"static": True})
    objective: Objective = dataclasses.field(metadata={"static": True})
    axes: Axes = dataclasses.field(metadata={"static": True})

    @property
    def states(self) -> Names:
        return self.axes.states

    @property
    def actions(self) -> Names:
        return self.axes.actions

    @property
    def observations(self) -> Names:
        return self.axes.observations

    @property
    def num_states(self) -> int:
        return len(self.states)

    @property
    def num_actions(self) -> int:
        return len(self.actions)

    @property
    def num_observations(self) -> int:
        return len(self.observations)

    @property
    def sign(self) -> int:
        return sign_of(self.objective)

    @property
    def cost(self) -> Array:
        """[A, S] the negated `reward`."""
        return -self.reward

    @property
    def storage(self) -> Literal["dense", "sparse"]:
        return "sparse" if isinstance(self.transition, SparseTransition) else "dense"

    def __repr__(self) -> str:
        horizon = "" if self.horizon is None else f", horizon={self.horizon}"
        return (
            f"Model(states={self.num_states}, actions={self.num_actions}, "
            f"observations={self.num_observations}, discount={self.discount}{horizon}, "
            f"objective={self.objective!r}, storage={self.storage!r})"
        )

    def replace(self, **changes: Any) -> "Model":
        """A copy with some of `jaxpomdp.pomdp`'s tables or settings changed; works under a trace.

        Sizes, names and storage stay. So does the mean reward, unless it is given.
        """
        # A traced array has no known zeros, so it can only be stored as it is.
        storage = "auto" if is_traced(changes.get("transition")) else self.storage
        return dataclasses.replace(self, **checked_fields(self.axes, changes, vars(self), storage))

    def dense_transition(self) -> Array:
        """The [A, S, S'] table, however it is stored."""
        if isinstance(self.transition, SparseTransition):
            return self.exact.transition.toarray().reshape(self.transition.shape)
        return self.transition

    def tables(self) -> Tables:
        """The model as the kernels take it."""
        if is_traced(self):
            return self._lay_out()
        dtype = jnp.result_type(float)
        if dtype not in self._tables_by_dtype:
            with jax.ensure_compile_time_eval():  # what is cached must outlive a caller's trace
                self._tables_by_dtype[dtype] = self._lay_out()
        return self._tables_by_dtype[dtype]

    def sampler(self) -> Sampler:
        """What draws a concrete model's steps. Under a trace, use `Sampler.of(model.tables())`."""
        return jax.device_put(Sampler.of(jax.device_get(self.tables())))

    @functools.cached_property
    def _tables_by_dtype(self) -> dict[np.dtype, Tables]:
        return {}

    def _lay_out(self) -> Tables:
        discount = np.nan if self.discount is None else self.discount
        leaves = (
            lay_out_moves(self.transition),
            self.observation.swapaxes(1, 2),
            self.reward,
            self.start,
            np.asarray(discount) if isinstance(discount, float) else discount,
        )
        return Tables(*jax.device_put(leaves))

    @functools.cached_property
    def exact(self) -> Exact:
        """The model as certificates take it. Checked again: a tree map can alter any leaf."""
        if is_traced(self):
            raise InputError("this needs a concrete model; call it outside jit, vmap and grad.")
        discount = checks.discount(self.discount)
        return Exact(
            checks.sparse_transition(stacked_transition(self.transition), self.axes),
            np.ascontiguousarray(checks.observation(self.observation, self.axes).swapaxes(1, 2)),
            np.asarray(checks.values("reward", self.reward, self.actions, self.states)),
            np.asarray(checks.belief(self.start, self.states, "start")),
            np.nan if discount is None else float(discount),
        )

    def require_discounted(self) -> None:
        """Refuse a model that has no infinite-horizon value."""
        remedy = "set a discount below 1 with --discount or model.replace(discount=...)"
        if self.horizon is not None:
            raise InputError(f"this needs an infinite horizon, and the model's is {self.horizon}.")
        if self.discount is None:
            raise InputError(f"the model has no discount and no horizon; {remedy}.")
        if not is_traced(self.discount) and self.discount >= 1:
            raise InputError(f"discount 1 without a horizon has no finite value; {remedy}.")


def require_model(given: object, name: str = "model") -> None:
    require_type(name, given, Model, "a Model, from jaxpomdp.load or jaxpomdp.pomdp")
