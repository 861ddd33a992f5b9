"""Job ids: 71, the array task 70_3, the folded tasks 70_[4-900%8], and the heterogeneous part 7+1."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import batched, chain

from msgspec.structs import replace

from backend.model.errors import UsageError
from backend.model.jobs import Job

MAX_TASK = 4_000_001  # Slurm's bound on MaxArraySize
MAX_LENGTH = 1 << 16
SPANS_AN_ID = 32  # in a command, so that 200 ids fit in one argument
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
    return [range(int(a), min(int(b or a) + 1, MAX_TASK), int(step or 1)) for a, b, step in spans]


def task_count(id: str) -> int:
    return sum(map(len, _spans(id))) if id.endswith("]") else 1


def must_be_small(id: str) -> None:
    """Any user's id is expanded on the server's loop."""
    if len(id) > MAX_LENGTH:
        raise UsageError(f"a job id has at most {MAX_LENGTH:,} characters")
    if task_count(id) > MAX_TASK:
        raise UsageError(f"a job id names at most {MAX_TASK:,} tasks")


def single_tasks(id: str) -> Iterator[str]:
    number = family(id)
    return (f"{number}_{task}" for task in chain.from_iterable(_spans(id)))


@lru_cache(maxsize=16)
def _tasks_of(id: str) -> int:
    return _bits(_spans(id))


def _bits(spans: list[range]) -> int:
    """A bit for each task, since a short id can name millions."""
    if not (spans := list(filter(None, spans))):
        return 0
    lowest = min(span.start for span in spans)
    digits = bytearray(b"0") * (max(span.stop for span in spans) - lowest)
    for span in spans:
        digits[span.start - lowest : span.stop - lowest : span.step] = b"1" * len(span)
    return int(digits[::-1], 2) << lowest


def _runs(tasks: int) -> list[str]:
    if tasks.bit_count() == 1:
        return [str(tasks.bit_length() - 1)]
    runs = (run.span() for run in re.finditer("1+", f"{tasks:b}"[::-1]))
    return [f"{first}-{end - 1}" if end > first + 1 else str(first) for first, end in runs]


def _id_of(number: str, runs: Iterable[str]) -> str:
    listed = ",".join(runs)
    return f"{number}_{listed}" if listed.isdigit() else f"{number}_[{listed}]"


def _narrowed(row: Job, tasks: int) -> Job:
    if tasks == _tasks_of(row.id):
        return replace(row, array_size=tasks.bit_count())
    return replace(row, id=_id_of(family(row.id), _runs(tasks)), array_size=tasks.bit_count())


def parts(rows: Iterable[Job], asked: str) -> list[Job]:
    """The rows that the id hits, each narrowed to the tasks that it names."""
    number, tasks, hits = family(asked), _tasks_of(asked), []
    for row in rows:
        if asked in (row.id, family(row.id)):
            hits.append(replace(row, array_size=task_count(row.id)))
        elif family(row.id) == number and (common := _tasks_of(row.id) & tasks):
            hits.append(_narrowed(row, common))
    return hits


def without_overlaps(rows: Iterable[Job]) -> list[Job]:
    """Each task once: a row keeps those that no larger row has."""
    named: dict[str, int] = {}
    kept = []
    for row in sorted(rows, key=lambda row: -row.array_size):
        tasks, earlier = _tasks_of(row.id), named.get(number := family(row.id), 0)
        if not tasks & earlier:
            kept.append(row)
        elif rest := tasks & ~earlier:
            kept.append(_narrowed(row, rest))
        named[number] = earlier | tasks
    return kept


def plain(id: str) -> list[str]:
    """Short ids for the same tasks, without a throttle or steps, which the commands do not accept."""
    if not id.endswith("]"):
        return [id]
    return [_id_of(family(id), runs) for runs in batched(_runs(_tasks_of(id)), SPANS_AN_ID, strict=False)]


def of_tasks(number: str, tasks: Iterable[int]) -> str:
    return _id_of(number, _runs(_bits([range(task, task + 1) for task in tasks])))
