"""The devices' search as a solve sees it: rounds that go on beside the host's, and their results.

The rounds run on a thread of their own. Where a solve must repeat, they take turns with the host's.
"""

import threading
import time
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import from_each
from jaxpomdp.model.blocks.padded import PaddedBlocks
from jaxpomdp.policy.certificate import lawful_links, lower_to_truth
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.floor import Floor
from jaxpomdp.solvers.resident.engine import Engine, News, Task
from jaxpomdp.solvers.resident.exports import HeldSawtooth, fetched
from jaxpomdp.solvers.resident.lower import Graph
from jaxpomdp.solvers.stopping import Stopping

_NEGLIGIBLE = 1e-4  # of the gap
_FEW_ENTRIES, _MOST_ENTRIES = 1 << 23, 1 << 28  # in the padded matrices
_BYTES_AN_ENTRY = 64  # of the budget, for both directions and their copies
_PAUSE = 0.01  # seconds between looks at a compilation
_BRIEF = 1.0  # seconds. Tracing a larger round would slow a solve that ends sooner.
_ROUNDS_WORTH_GROWING = 100  # that there must still be time for, at the present size


class _Candidate(NamedTuple):
    value: float  # not certified
    graph: Graph
    roots: jax.Array | None


class Partner:
    """Other processes wait for this one at every turn, so it must always be `finish`ed."""

    def __init__(self, mesh: Mesh, floor: Floor, stopping: Stopping, may_compile: bool) -> None:
        self.mesh, self._takes_turns = mesh, stopping.counts_rounds
        self._floor, self._stopping = floor, stopping
        self.may_compile, self._has_tried = may_compile, False
        self.upper: tuple[float, HeldSawtooth | None] = np.inf, None
        self.compile_seconds = 0.0
        self.engine: Engine | None = None
        self._task: Task | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._ending, self._has_ended, self._is_finished = threading.Event(), False, False
        self._started: set[int] = set()  # the levels that this solve began to compile
        self._whole: _Candidate | None = None  # the best so far
        self._core: _Candidate | None = None  # likewise
        self._mail: Nodes | None = None  # for the host to certify
        self._sent = -np.inf  # the value of the last graph that was
        self._sent_at = self._round_seconds = self._fetch_seconds = self._certify_seconds = 0.0

    @property
    def reserve(self) -> float:
        """Seconds to keep for the last graph, which may be several times as large as the last."""
        return min(3 * (self._fetch_seconds + self._certify_seconds), self._stopping.seconds / 2)

    @property
    def has_started(self) -> bool:
        return self._task is not None

    def tell(self, ceiling: np.ndarray, floor: float, upper: float, target: float) -> None:
        self._news = News(ceiling, floor, upper, target)

    def start(self, task: Task, news: tuple) -> None:
        self.tell(*news)
        self._task = task
        if not self._takes_turns:
            self._thread = threading.Thread(target=self._run, name="jaxpomdp-rounds")
            self._thread.start()

    def take_turn(self) -> None:
        """One round, however long its compilation takes, unless time runs out."""
        if not self._takes_turns:
            return
        with jax.enable_x64(True):
            while self.may_compile and not self._has_ended and not self._turn():
                self._end_if(self._stopping.urgent() is not None)

    def collect(self) -> None:
        """Certify the graph that has come from the devices, if one has."""
        if self._error:
            error, self._error = self._error, None
            raise error
        if (nodes := self._mail) is not None and self._task is not None:
            began = time.perf_counter()
            lawful_links(self._task.blocks, *nodes[1:], nodes.blocks)
            lower_to_truth(self._task.blocks, nodes)
            self._floor.offer(*self._floor.publish(nodes))
            self._certify_seconds, self._mail = time.perf_counter() - began, None

    def finish(self) -> None:
        self._is_finished = True
        self._ending.set()
        if self._thread:
            self._thread.join()
        if not self._has_ended:
            self._agree(False, False)

    def collect_last(self) -> None:
        """After `finish`, the best graph of all."""
        self.collect()
        if self._whole is None:
            return
        # The host's graph is often far smaller, so it is not given up for next to nothing.
        least = _NEGLIGIBLE * self._floor.scale(min(self.upper[0], self._news.upper))
        with jax.enable_x64(True):
            self._send(slack=least, least=least)
        self.collect()

    def _run(self) -> None:
        try:
            with jax.enable_x64(True):
                while not self._has_ended:
                    self._turn()
        except BaseException as error:
            self._error, self._has_ended = error, True

    def _end_if(self, condition: bool) -> None:
        if condition:
            self._ending.set()

    def _agree(self, *conditions: bool) -> list[bool]:
        """Which hold in every process. The rounds end as soon as they are to in one of them, and
        every solve ends with the first process's."""
        try:
            goes_on = not self._ending.is_set()
            each = from_each(self.mesh, [self._is_finished, goes_on, *conditions])
        except BaseException:
            self._has_ended = True
            raise
        goes_on, *agreed = each[:, 1:].min(axis=0).tolist()
        self._has_ended = not goes_on
        if each[0, 0] and not self._is_finished:
            self._stopping.is_interrupted = True
        return [goes_on and holds for holds in agreed]

    def _turn(self) -> bool:
        """Whether it ran a round."""
        assert self._task is not None
        if (engine := self.engine) is None:
            self._prepare(self._task)
            return False
        left = self._stopping.seconds_left - self.reserve
        self._end_if(not engine.has_room or left < 1.2 * self._round_seconds)
        has_time = self._takes_turns or left > _ROUNDS_WORTH_GROWING * self._round_seconds
        is_long = self._takes_turns or self._stopping.seconds > _BRIEF
        grows = has_time and is_long and engine.may_grow(1 / 4) and self._is_ready(engine, 1)
        is_ready = not self._ending.is_set() and self._is_ready(engine, 0)
        if self._takes_turns and engine.may_grow():
            is_ready = grows
        is_ready, grows = self._agree(is_ready, grows and engine.may_grow())
        if not is_ready:
            time.sleep(0 if self._has_ended else _PAUSE)
            return False
        if grows:
            engine.grow()
        self._round(engine)
        return True

    def _prepare(self, task: Task) -> None:
        """Large tables wait until the solve is long enough to compile for."""
        self._end_if(self._stopping.urgent() is not None)
        is_sure, tables = self.may_compile, None
        if (is_sure or not self._has_tried) and not self._ending.is_set():
            most = min(task.memory / _BYTES_AN_ENTRY, _MOST_ENTRIES if is_sure else _FEW_ENTRIES)
            tables, self._has_tried = PaddedBlocks.of(task.blocks, most), True
            self._end_if(is_sure and tables is None)
        if self._agree(tables is not None, True)[0] and tables is not None:
            self.engine = Engine(task, tables, self.mesh, self._news)
        elif not self._has_ended:
            time.sleep(_PAUSE)

    def _is_ready(self, engine: Engine, higher: int) -> bool:
        program, level = engine.program(higher), engine.level + higher
        if self.may_compile and not self._ending.is_set() and program.start():
            self._started.add(level)
        if program.is_ready and level in self._started:
            self._started.remove(level)
            self.compile_seconds += program.seconds
        return program.is_ready

    def _round(self, engine: Engine) -> None:
        assert self._task is not None
        began, news = time.perf_counter(), self._news
        if (outcome := engine.round(news)) is None or engine.kept is None:
            return
        self._round_seconds = time.perf_counter() - began
        claim, closed, upper = map(self._task.opening.value, outcome.values)
        if (upper := upper + engine.rounding) < self.upper[0]:
            parts = self._task.blocks.layout, news.ceiling, engine.kept.points, engine.rounding
            self.upper = upper, HeldSawtooth(*parts)
        if self._whole is None or claim > self._whole.value:
            self._whole = _Candidate(claim, outcome.graph, outcome.roots)
        if self._core is None or closed > self._core.value:
            self._core = _Candidate(closed, engine.kept.core, None)
        upper, best = min(upper, news.upper), max(claim, closed)
        if self._mail is None and self._is_due(best, upper):
            self._send(
                slack=0 if self._stopping.is_tight(best, upper) else 0.2 * (best - self._held)
            )

    @property
    def _held(self) -> float:
        return max(self._floor.reward, self._sent)

    def _is_due(self, value: float, upper: float) -> bool:
        """Certificates take up to half of the host's time while they gain much, then a tenth."""
        gain, scale = value - self._held, self._floor.scale(upper)
        if gain > 0 and self._stopping.is_tight(value, upper):
            return True
        if self._takes_turns:
            return gain > 0.05 * scale
        since, cost = time.perf_counter() - self._sent_at, self._certify_seconds
        return since > 2 * cost and gain > (_NEGLIGIBLE if since > 10 * cost else 0.05) * scale

    def _send(self, slack: float, least: float = 0.0) -> None:
        """The best graph, if it gains `least`; or the smaller core, if that loses only `slack`."""
        if self._whole is None or self._core is None or self._task is None:
            return
        began, options = time.perf_counter(), [self._core]
        if self._whole.value > self._core.value + slack:
            options.insert(0, self._whole)
        for value, graph, roots in options:
            if value <= self._held + least:
                return
            if nodes := fetched(self._task.blocks, graph, roots, self._task.most_nodes):
                self._sent_at = time.perf_counter()
                self._fetch_seconds, self._sent, self._mail = self._sent_at - began, value, nodes
                return
