"""When a solve ends."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

from jaxpomdp.errors import require_amount, require_count
from jaxpomdp.solvers.pace import Pace
from jaxpomdp.solvers.solution import Status

DEFAULT_SECONDS = 60.0
_LEAST_ROUNDS = 24  # before a search can be called stalled


class Stopping:
    def __init__(
        self, time_limit: float | None, gap: float, relative_gap: float, max_rounds: int | None
    ) -> None:
        self._began = time.perf_counter()
        self._is_unhurried = time_limit is not None or max_rounds is not None
        if time_limit is None:
            time_limit = DEFAULT_SECONDS if max_rounds is None else math.inf
        self._time_limit = require_amount("time_limit", time_limit)
        self._gap = require_amount("gap", gap)
        self._relative_gap = require_amount("relative_gap", relative_gap)
        self._max_rounds = (
            math.inf if max_rounds is None else require_count("max_rounds", max_rounds, 0)
        )
        self.counts_rounds = max_rounds is not None  # so the result must not depend on the clock
        self._pace = Pace()
        self.is_interrupted = False

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def seconds_left(self) -> float:
        return self._time_limit - self.seconds

    def target(self, lower: float, upper: float) -> float:
        """The gap that is good enough. The relative one is of the least that |optimum| can be."""
        return max(self._gap, self._relative_gap * max(lower, -upper, 0))

    def is_tight(self, lower: float, upper: float) -> bool:
        return upper - lower <= self.target(lower, upper)

    def urgent(self, reserve: float = 0.0) -> Status | None:
        """A reason to leave off at once, keeping `reserve` seconds for what must follow."""
        if self.is_interrupted:
            return Status.INTERRUPTED
        return Status.TIME_LIMIT if self.seconds_left <= reserve else None

    def after_rounds(self, rounds: int) -> Status | None:
        return Status.MAX_ROUNDS if rounds >= self._max_rounds else None

    def has_stalled(self, work: float, value: float, scale: float) -> bool:
        """Call once a round. True when the later half of the work has added next to nothing.

        A caller who set a limit is willing to wait for it, so then only rounding counts as nothing.
        """
        self._pace.note(work, value)
        share, patience = (1e-7, 5) if self._is_unhurried else (1e-2, 1)
        is_seasoned = len(self._pace) >= patience * _LEAST_ROUNDS or work > patience * 10
        return is_seasoned and self._pace.gain() <= share * scale

    def catching_interrupt(self) -> contextlib.AbstractContextManager[None]:
        """The first Ctrl-C asks for a clean stop; a second raises KeyboardInterrupt as usual."""

        def note(*_: object) -> None:
            self.is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        return handling_interrupt(note)


@contextlib.contextmanager
def handling_interrupt(handler: Callable[..., None]) -> Iterator[None]:
    """Ctrl-C calls `handler`, unless this is not the main thread or the program has its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
