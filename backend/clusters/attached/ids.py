"""Job ids: 71, the array task 70_3, the folded tasks 70_[4-900%8], and the heterogeneous part 7+1."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from msgspec.structs import replace

from backend.model.jobs import Job
from backend.model.units import format_cpu_list

MAX_TASK = 4_000_001  # Slurm's bound on MaxArraySize
_SPAN = r"\d{1,7}(?:-\d{1,7}(?::[1-9]\d{0,6})?)?"
_ID = re.compile(rf"(\d{{1,18}})(?:_(\d{{1,7}})|_\[({_SPAN}(?:,{_SPAN})*)(?:%\d+)?\]|\+\d{{1,4}})?", re.ASCII)


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def family(id: str) -> str:
    """The number that all rows of an array or a heterogeneous job share."""
    return id.partition("_")[0].partition("+")[0].partition("~")[0]


def _spans(id: str) -> list[range]:
    match = _ID.fullmatch(id)
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", (match and (match[2] or match[3])) or "")
    return [range(int(a), min(int(b or a), MAX_TASK) + 1, int(step or 1)) for a, b, step in spans]


def task_count(id: str) -> int:
    return sum(map(len, _spans(id))) if id.endswith("]") else 1


@lru_cache(maxsize=16)
def tasks_of(id: str) -> frozenset[int]:
    return frozenset().union(*_spans(id)[:100_000])


def shared(row: str, asked: str) -> str | None:
    """The id of what a listed row and an asked id have in common, if anything."""
    if row == asked or family(row) == asked:
        return row
    if "_" not in row or "_" not in asked or family(row) != family(asked):
        return None
    common = tasks_of(row) & tasks_of(asked)
    if not common:
        return None
    return row if common == tasks_of(row) else of_tasks(family(row), common)


def parts(rows: Iterable[Job], asked: str) -> list[Job]:
    """The rows that the id hits, each narrowed to the tasks that it names."""
    hits = ((row, shared(row.id, asked)) for row in rows)
    return [replace(row, id=id, array_size=task_count(id)) for row, id in hits if id]


def without_overlaps(rows: Iterable[Job]) -> list[Job]:
    """Each task once: a row keeps those that no larger row has."""
    named: dict[str, set[int]] = {}
    kept = []
    for row in sorted(rows, key=lambda row: -row.array_size):
        tasks, earlier = tasks_of(row.id), named.setdefault(family(row.id), set())
        if earlier.isdisjoint(tasks):
            kept.append(row)
        elif rest := tasks - earlier:
            kept += parts([row], of_tasks(family(row.id), rest))
        earlier |= tasks
    return kept


def plain(id: str) -> str:
    """Without a throttle or steps, which the commands do not accept."""
    return of_tasks(family(id), tasks_of(id)) if id.endswith("]") else id


def of_tasks(number: str, tasks: Collection[int]) -> str:
    return f"{number}_{min(tasks)}" if len(tasks) == 1 else f"{number}_[{format_cpu_list(tasks)}]"
