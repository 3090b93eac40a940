"""What an evaluation says when it cannot give a value."""

from jaxpomdp.errors import InputError
from jaxpomdp.model.limits import machine_memory


class NotConverged(ArithmeticError):
    """An iteration ended before its result was as exact as was asked."""


def not_converged(iterations: int) -> NotConverged:
    return NotConverged(
        f"the evaluation did not converge in {iterations:,} iterations; raise max_iterations or "
        "tolerance, or lower the discount."
    )


def require_room(needed: int, remedy: str = "use fewer nodes, or jaxpomdp.compact") -> None:
    if needed > machine_memory():
        raise InputError(
            f"evaluating this policy needs about {needed / 1e9:,.1f} GB, and this machine has "
            f"{machine_memory() / 1e9:,.1f} GB; {remedy}."
        )
