"""Batched simulation of any policy."""

from jaxpomdp.simulation.episodes import Trajectories
from jaxpomdp.simulation.runs import Simulation, simulate

__all__ = ["Simulation", "Trajectories", "simulate"]
