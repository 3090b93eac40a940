"""What the model formats share: their numbers, and the note on negated costs."""

import math
import re

# Begins the file of a cost model, since SARSOP maximises whatever the file says.
NEGATED_COSTS = "The rewards are negated costs."
_SAYS_NEGATED_COSTS = re.compile(r"[\s#]*" + r"\s+".join(NEGATED_COSTS[:-1].split()), re.IGNORECASE)
_POSITIVE = re.compile(r"\+?[0.]*[1-9]")


def number_in(word: str) -> float:
    """A positive number stays positive, however small: what has a chance must keep one."""
    value = float(word)
    return math.ulp(0) if not value and _POSITIVE.match(word) else value


def says_negated_costs(text: str) -> bool:
    """For a .pomdp file, or the description in a POMDPX file."""
    return bool(_SAYS_NEGATED_COSTS.match(text))
