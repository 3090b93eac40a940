"""What a solution does and why: Q-values, thresholds, decision trees, the value of information,
and controllers as DOT and JSON. All work on concrete models, in float64 on the host."""

from jaxpomdp.explain.information import Information, Interval, value_of_information
from jaxpomdp.explain.outlook import q_values
from jaxpomdp.explain.switching import Threshold, thresholds
from jaxpomdp.explain.trees import Decision, decision_tree
from jaxpomdp.explain.writers import to_dot, to_json

__all__ = [
    "Decision",
    "Information",
    "Interval",
    "Threshold",
    "decision_tree",
    "q_values",
    "thresholds",
    "to_dot",
    "to_json",
    "value_of_information",
]
