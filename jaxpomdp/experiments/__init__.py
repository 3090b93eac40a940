"""Benchmarks: models x methods x seeds, into a CSV that can be resumed."""

from jaxpomdp.experiments.results import Benchmark, Run
from jaxpomdp.experiments.running import benchmark

__all__ = ["Benchmark", "Run", "benchmark"]
