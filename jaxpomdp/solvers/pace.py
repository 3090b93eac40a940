"""How fast a bound has been moving."""

import bisect

_LEAST_SHARE, _MOST_SHARE = 0.5, 6.0
_FAVOUR = 4  # trials also find the beliefs at which the method later gains


class Pace:
    def __init__(self) -> None:
        self._works: list[float] = []
        self._values: list[float] = []

    def __len__(self) -> int:
        return len(self._works)

    def note(self, work: float, value: float) -> None:
        self._works.append(work)
        self._values.append(value)

    def add(self, work: float, gain: float) -> None:
        if not self._works:
            self.note(0, 0)
        self.note(self._works[-1] + work, self._values[-1] + gain)

    def gain(self, share: float = 0.5) -> float:
        """Over this share of the work, the latest."""
        then = bisect.bisect_left(self._works, (1 - share) * self._works[-1])
        return self._values[-1] - self._values[max(0, then - 1)]

    def rate(self) -> float:
        """In proportion to the recent gain for each unit of work."""
        return max(self.gain(0.3), 0) / max(self._works[-1], 1e-9) if self._works else 0.0


def trials_share(trials: Pace, method: Pace) -> float:
    """The trials' work for each unit of the method's."""
    if _FAVOUR * trials.rate() >= _MOST_SHARE * method.rate():
        return _MOST_SHARE
    return max(_FAVOUR * trials.rate() / method.rate(), _LEAST_SHARE)
