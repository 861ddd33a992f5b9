"""Values a second, as arrays in which a missing sample is GAP.

GAP is minus infinity, so that a maximum passes over it and a sum that lacks a term is itself a gap.
"""

from array import array
from collections.abc import Iterable, Sequence

from backend.agent.samples import BlockDecoder

GAP = float("-inf")
CPU, MEM = 0, 1
CHANNELS = {"cpu": CPU, "mem": MEM}
LIVE_SECONDS = 330  # the console's first graphs span five minutes

type Series = array[float]
decode_blocks = BlockDecoder(GAP).decode
_ONE_GAP = array("f", [GAP])


def gaps(count: int) -> Series:
    return _ONE_GAP * count


def lay(onto: Series, origin: int, values: Sequence[float], start: int) -> None:
    """Copies what is not a gap from `values`, which begin at second `start`, to where `onto` has room."""
    first, last = max(start, origin), min(start + len(values), origin + len(onto))
    if first >= last:
        return
    part = values[first - start : last - start]
    if GAP not in part:
        onto[first - origin : last - origin] = array("f", part)
        return
    for index, value in enumerate(part, first - origin):
        if value != GAP:
            onto[index] = value


def total(lines: Iterable[Series]) -> Series:
    return array("f", map(sum, zip(*lines, strict=True)))


def present(values: Sequence[float]) -> Sequence[float]:
    return [value for value in values if value != GAP] if GAP in values else values


def shown(value: float) -> float | None:
    """Without the digits that single precision makes up."""
    return None if value == GAP else float(f"{value:.7g}")


class Ring:
    """The last LIVE_SECONDS of CPU and memory."""

    __slots__ = ("cpu", "last", "mem")

    def __init__(self) -> None:
        self.cpu, self.mem = gaps(LIVE_SECONDS), gaps(LIVE_SECONDS)
        self.last = 0

    def put(self, second: int, cpu: float, mem: float) -> None:
        if second != self.last + 1:
            self._advance(second)
        self.last = second
        self.cpu[second % LIVE_SECONDS] = cpu
        self.mem[second % LIVE_SECONDS] = mem

    def fill(self, start: int, cpu: Sequence[float], mem: Sequence[float]) -> None:
        """Only gaps: what was pushed is more exact than what comes in a block."""
        end = start + len(cpu)
        if end - 1 > self.last:
            self._advance(end - 1)
        for second in range(max(start, self.last - LIVE_SECONDS + 1), end):
            index = second % LIVE_SECONDS
            if self.mem[index] == GAP:
                self.cpu[index], self.mem[index] = cpu[second - start], mem[second - start]

    def read(self, channel: int, start: int, end: int) -> Series:
        first, last = max(start, self.last - LIVE_SECONDS + 1), min(end, self.last + 1)
        if first >= last:
            return gaps(end - start)
        values = self.mem if channel else self.cpu
        begin = first % LIVE_SECONDS
        held = values[begin : begin + last - first]
        held += values[: last - first - len(held)]
        return held if len(held) == end - start else gaps(first - start) + held + gaps(end - last)

    def _advance(self, second: int) -> None:
        """Backwards too, after a step of the clock. The slots crossed hold another time's values."""
        low, high = sorted((self.last, second))
        if high - low >= LIVE_SECONDS:
            self.cpu, self.mem = gaps(LIVE_SECONDS), gaps(LIVE_SECONDS)
        else:
            for crossed in range(low + 1, high + 1):
                self.cpu[crossed % LIVE_SECONDS] = self.mem[crossed % LIVE_SECONDS] = GAP
        self.last = second
