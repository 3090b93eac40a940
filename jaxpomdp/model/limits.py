"""Size limits, checked before anything of that size is allocated."""

from jaxpomdp.errors import InputError

MAX_STATES = 20_000_000
MAX_ACTIONS = 100_000
MAX_OBSERVATIONS = 1_000_000
MAX_ENTRIES = 400_000_000  # per table: stored transitions, or actions x states x observations


def check_sizes(states: int = 1, actions: int = 1, observations: int = 1) -> None:
    """Refuse counts that are past the limits; a reader may pass only those it knows so far."""
    for kind, count, limit in (
        ("states", states, MAX_STATES),
        ("actions", actions, MAX_ACTIONS),
        ("observations", observations, MAX_OBSERVATIONS),
    ):
        if count < 1:
            raise InputError(f"a model needs one or more {kind}, not {count}.")
        if count > limit:
            raise InputError(f"{count:,} {kind} is more than the limit of {limit:,}.")
    check_entries("observation", states * actions * observations)


def check_entries(table: str, entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise InputError(
            f"the {table} table would hold {entries:,} entries, "
            f"more than the limit of {MAX_ENTRIES:,}."
        )
