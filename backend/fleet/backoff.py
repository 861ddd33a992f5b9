"""Pauses between tries."""

import random


class Backoff:
    """Doubles from `first` to `longest`, with jitter so that a thousand nodes do not retry in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._next = first

    def pause(self, longest: float | None = None) -> float:
        pause = min(self._next, longest or self._longest)
        self._next = 2 * pause
        return pause * random.uniform(0.7, 1)

    def reset(self) -> None:
        self._next = self._first
