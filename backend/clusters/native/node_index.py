"""Finds the nodes that are large enough for a job, in order, without visiting the others."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import reduce
from operator import and_

from backend.model.jobs import Ask
from backend.model.nodesets import names_in, natural_key

FAN_OUT = 8

Size = tuple[float, float, float]  # CPUs, memory and how many devices


def _size_of(ask: Ask) -> Size:
    return ask.cpus, ask.mem or 0, sum(int(wish.partition(":")[2] or 1) for wish in ask.devices)


def _any_holds(sizes: Iterable[Size], wanted: Size) -> bool:
    cpus, mem, devices = wanted
    return any(size[0] >= cpus and size[1] >= mem and size[2] >= devices for size in sizes)


def _largest(sizes: set[Size]) -> list[Size]:
    """Those that no other one holds."""
    kept: list[Size] = []
    for size in sorted(sizes, reverse=True):
        if not _any_holds(reversed(kept), size):
            kept.append(size)
    return kept


class Places:
    """The nodes in order, and node sets as a bit for each place, which takes little room to remember."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names, key=lambda name: (natural_key(name), name))
        self.of = {name: place for place, name in enumerate(self.names)}
        self.remembered: dict[str, int] = {}

    def bits(self, nodeset: str) -> int:
        if nodeset not in self.remembered:
            self.remembered[nodeset] = sum(
                1 << self.of[name] for name in names_in(nodeset) if name in self.of
            )
        return self.remembered[nodeset]

    def forget_all_but(self, nodesets: Container[str | None]) -> None:
        self.remembered = {text: bits for text, bits in self.remembered.items() if text in nodesets}


class NodeIndex:
    """A tree over the nodes. A branch is a range of them, and remembers the largest sizes in it.

    `measure` gives a node's size, or None to leave it out; `touch` the node when that may have changed.
    Devices are only counted, so the caller checks their kinds.
    """

    def __init__(self, places: Places, measure: Callable[[str], Size | None]) -> None:
        self._places, self._names = places, places.names
        self._measure = measure
        self._widths = [1]  # of a branch, by level
        while self._widths[-1] < len(self._names):
            self._widths.append(self._widths[-1] * FAN_OUT)
        self._known: list[dict[int, list[Size]]] = [{} for _ in self._widths]  # by level and first place

    def touch(self, name: str) -> None:
        if (place := self._places.of.get(name)) is not None:
            for width, known in zip(self._widths, self._known, strict=True):
                known.pop(place - place % width, None)

    def find(self, ask: Ask, within: Iterable[str]) -> Iterator[str]:
        """Of the nodes that are in each of those node sets."""
        wanted = _size_of(ask)
        allowed = reduce(and_, map(self._places.bits, within), -1)
        branches = [(len(self._widths) - 1, 0)] if self._names else []
        while branches:
            level, first = branches.pop()
            if not allowed >> first & (1 << self._widths[level]) - 1:
                continue
            if not _any_holds(self._sizes(level, first), wanted):
                continue
            if level:
                branches += ((level - 1, start) for start in reversed(self._children(level, first)))
            else:
                yield self._names[first]

    def _children(self, level: int, first: int) -> range:
        return range(first, min(first + self._widths[level], len(self._names)), self._widths[level - 1])

    def _sizes(self, level: int, first: int) -> list[Size]:
        known = self._known[level]
        if first not in known:
            if level:
                children = self._children(level, first)
                known[first] = _largest(
                    {size for start in children for size in self._sizes(level - 1, start)}
                )
            else:
                size = self._measure(self._names[first])
                known[first] = [size] if size else []
        return known[first]
