"""A job's nodes as runs of consecutive names. Each node is sent them all, so a plain list would grow with
the square of the job's width."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

Run = tuple[str, int, int]  # the first name, the CPUs on each node, the number of nodes


def _following(name: str) -> str:
    return re.sub(r"\d+(?=\D*$)", lambda number: str(int(number[0]) + 1).zfill(len(number[0])), name)


def pack(nodes: Iterable[tuple[str, int]]) -> list[Run]:
    runs: list[Run] = []
    expected = None
    for name, cpus in nodes:
        if (name, cpus) == expected:
            runs[-1] = (runs[-1][0], cpus, runs[-1][2] + 1)
        else:
            runs.append((name, cpus, 1))
        expected = (_following(name), cpus)
    return runs


def unpack(runs: Iterable[Run]) -> Iterator[tuple[str, int]]:
    for name, cpus, count in runs:
        for _ in range(count):
            yield name, cpus
            name = _following(name)
