"""Objectives that must hold with probability 1: verdicts, certified strategies and shields.

After Belly et al., "Revelations: A Decidable Class of POMDPs with Omega-Regular Objectives" (2025).
"""

from typing import Any

from jaxpomdp.almost_sure.automata import Automaton, automaton
from jaxpomdp.almost_sure.caps import CapExceeded
from jaxpomdp.almost_sure.deciding import decide
from jaxpomdp.almost_sure.hoa import read_hoa
from jaxpomdp.almost_sure.mdp import MDP
from jaxpomdp.almost_sure.queries import (
    certify,
    revealing_extension,
    strongly_revealing,
    support_mdp,
    weakly_revealing,
)
from jaxpomdp.almost_sure.runs import metric
from jaxpomdp.almost_sure.shields import Shield, shield
from jaxpomdp.almost_sure.verdicts import Verdict
from jaxpomdp.errors import require_extra

__all__ = [
    "MDP",
    "Automaton",
    "CapExceeded",
    "Shield",
    "Verdict",
    "automaton",
    "certify",
    "decide",
    "metric",
    "read_hoa",
    "revealing_extension",
    "shield",
    "strongly_revealing",
    "support_env",
    "support_mdp",
    "weakly_revealing",
]


def support_env(model: Any, priorities: Any = None) -> Any:
    """A Gymnasium environment whose observation is the support, as [S] zeros and ones.

    A step pays by the largest priority in the new support: -1 if odd, 0 if 0, and otherwise 100.
    """
    require_extra("gym", "support_env")
    from jaxpomdp.almost_sure.environments import SupportEnv

    return SupportEnv(model, priorities)
