"""A job's samples as a list, oldest first, read a stretch of time at a time."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from heapq import merge
from itertools import islice
from operator import attrgetter

from backend.agent.samples import METRICS
from backend.api.history import Sample
from backend.config.history import History
from backend.server.allowance import callers_line
from backend.server.sample_source import Source
from backend.server.series import CPU, GAP, MEM, Series, lay, shown
from backend.store.database import Database
from backend.store.history_partitions import DAY, PACKED_SECONDS
from backend.store.history_queries import HistoryReader

PAGE = 2000
_MINUTES_A_READ = 4000  # rows
_order = attrgetter("time", "node")


def minute_sample(
    at: int, node: str, metrics: Sequence[float | None], named: Mapping[str, tuple[float, float]] | None
) -> Sample:
    """CPU and memory are means. Unless `named` is None, `others` has every other mean, and every maximum."""
    cpu, mem = (*metrics, None, None, None)[0:3:2]
    others = {}
    if named is not None:
        spans = {**dict(zip(METRICS, zip(metrics[::2], metrics[1::2], strict=False), strict=False)), **named}
        for name, (mean, peak) in spans.items():
            if mean is not None and peak is not None:
                if name not in ("cpu", "mem"):
                    others[name] = shown(mean) or 0.0
                others[f"{name}_max"] = shown(peak) or 0.0
    return Sample(
        time=at, node=node, cpu=cpu and shown(cpu), mem=None if mem is None else round(mem), others=others
    )


class SamplePages:
    def __init__(self, source: Source, nodes: list[str], database: Database, config: History) -> None:
        self._source, self._nodes, self._database, self._config = source, sorted(nodes), database, config

    async def read(self, since: float, per_minute: bool) -> AsyncIterator[list[Sample]]:
        born, end = self._source.lifetime()
        start = int(max(born - 1, since, time.time() - self._config.per_minute))
        recent = await self._recent() if per_minute else []
        await self._source.settled()
        stretch = 60 * max(1, min(DAY // 60, _MINUTES_A_READ // len(self._nodes)))
        if not per_minute:
            stretch += -stretch % PACKED_SECONDS
        earliest = start - start % 60
        for first in range(start - start % stretch, end + 1, stretch):
            first, after = max(first, earliest), min(first + stretch, end + 1)
            if per_minute:
                samples = await self._minutes(first, after, recent)
            else:
                samples = await self._finest(first, after, start)
            while page := list(islice(samples, PAGE)):
                yield page

    async def _recent(self) -> list[Sample]:
        return [
            minute_sample(minute.time, node, minute.metrics, minute.named)
            for node, minutes in (await self._source.recent(self._nodes)).items()
            for minute in minutes
        ]

    async def _minutes(self, start: int, end: int, recent: list[Sample]) -> Iterator[Sample]:
        async with callers_line(), self._database.connection() as conn:
            reader = HistoryReader(conn, self._source.key)
            rows = await reader.means(self._nodes, start, end)
            named: dict[tuple[int, str], dict[str, tuple[float, float]]] = defaultdict(dict)
            for at, node, metric, mean, peak in await reader.named_means(self._nodes, start, end):
                named[at, node][metric] = mean, peak
        samples = [sample for sample in recent if start <= sample.time < end]
        samples += [minute_sample(at, node, metrics, named[at, node]) for at, node, *metrics in rows]
        return iter(sorted({_order(sample): sample for sample in samples}.values(), key=_order))

    async def _finest(self, start: int, end: int, since: int) -> Iterator[Sample]:
        origin = min(end, max(start, self._config.seconds_kept_from(time.time())))
        async with callers_line(), self._database.connection() as conn:
            reader = HistoryReader(conn, self._source.key)
            rows = await reader.means(self._nodes, start, end, METRICS[:2])
            seconds = await self._source.seconds(reader, self._nodes, origin, end)
        for node, lines in seconds.items():
            for channel in (CPU, MEM):
                lay(lines[channel], origin, self._source.live(node, channel, origin, end), origin)
        minutes = [
            minute_sample(at, node, metrics, None)
            for at, node, *metrics in rows
            if at < origin or max(seconds[node][MEM][at - origin : at - origin + 60]) == GAP
        ]
        return merge(sorted(minutes, key=_order), _each_second(seconds, origin, since, end), key=_order)


def _each_second(
    seconds: dict[str, tuple[Series, Series]], origin: int, since: int, end: int
) -> Iterator[Sample]:
    for at in range(max(origin, since), end):
        for node, (cpus, mems) in seconds.items():
            cpu, mem = cpus[at - origin], mems[at - origin]
            if cpu != GAP or mem != GAP:
                yield Sample(time=at, node=node, cpu=shown(cpu), mem=None if mem == GAP else round(mem))
