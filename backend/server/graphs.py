"""The lines of a graph: each point is the peak of its interval, in the finest data that is quick to read."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from backend.agent.samples import METRICS
from backend.api.history import Graphs, Line, Metric, ShowGraphs, Unit
from backend.config.history import History
from backend.server.allowance import callers_line
from backend.server.sample_messages import Minute
from backend.server.sample_source import Source
from backend.server.series import CHANNELS, GAP, LIVE_SECONDS, Series, gaps, lay, shown, total
from backend.store.database import Database
from backend.store.history import TOTAL
from backend.store.history_partitions import HOUR
from backend.store.history_queries import HistoryReader

MOST_LINES = 32  # of one metric
_MOST_SECONDS = 150_000  # of all nodes together, decoded for one graph; beyond that, minutes serve
_MOST_MINUTES = 50_000  # rows read for one metric; beyond that, hours serve
_UNITS: dict[str, Unit] = {
    **dict.fromkeys(("cpu", "cpu_user", "cpu_system"), "cores"),
    **dict.fromkeys(("mem", "cache", "swap", "vmem"), "bytes"),
    **dict.fromkeys(("disk_read", "disk_write"), "bytes/s"),
    **dict.fromkeys(("major_faults", "forks"), "count/s"),
    **dict.fromkeys(("pressure_cpu", "pressure_mem", "pressure_io"), "percent"),
    **dict.fromkeys(("threads", "processes"), "count"),
}

LineKey = tuple[str, str]  # the metric, and the node or TOTAL


def metric_named(name: str) -> Metric:
    return Metric(name, _UNITS.get(name, "bytes/s" if name.startswith("net.") else ""))


def step_for(span: float, points: int) -> int:
    """Whole minutes or hours once it is that long, so that no stored interval straddles two points."""
    step = math.ceil(span / points)
    unit = HOUR if step > HOUR // 2 else 60 if step > 60 else 1
    return math.ceil(step / unit) * unit


@dataclass(slots=True)
class _Stored:
    origin: int = 0  # of `seconds`
    seconds: dict[LineKey, Series] = field(default_factory=dict)
    width: int = 60  # of each of `peaks`
    peaks: dict[LineKey, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    metrics: set[str] = field(default_factory=set)


class Graph:
    """`load` reads the past now and then; `draw` lays the live samples over it."""

    def __init__(self, request: ShowGraphs, source: Source, database: Database, config: History) -> None:
        self._request, self._source, self._database, self._config = request, source, database, config
        self._step = step_for(request.span, request.points)
        self._count = math.ceil(request.span / self._step)
        self._all_pushed = CHANNELS.keys() >= set(request.metrics)  # only CPU and memory are
        self._stored = _Stored()
        self._chosen: list[str] = []

    @property
    def load_every(self) -> float:
        return 20 if self._all_pushed or self._step >= 60 else 5

    @property
    def is_all_live(self) -> bool:
        start = max(self._window()[0], self._source.lifetime()[0])
        return self._all_pushed and start >= time.time() - LIVE_SECONDS

    async def load(self) -> None:
        start, end = self._window()
        born, last = self._source.lifetime()
        start, end = max(start, born), min(end, last)
        start, end = start - start % 60, end + -end % 60
        lines, nodes = self._lines(), self._nodes()
        if start >= end or not nodes:
            return
        stored = _Stored(origin=start)
        if self._step >= 60:
            stored.width = self._step
        if lines != [TOTAL] and len(lines) * (end - start) / 60 > _MOST_MINUTES:
            stored.width = max(HOUR, stored.width - stored.width % HOUR)
        # Asked first: a minute that is reported meanwhile is then found in the database.
        recent = await self._recent(nodes) if end > time.time() - 120 else {}
        await self._source.settled()
        async with callers_line(), self._database.connection() as conn:
            reader = HistoryReader(conn, self._source.key)
            whole = lines == [TOTAL] and self._source.on_every_node
            for metric in self._request.metrics:
                # A sensor may have something to say on only some of the nodes.
                at_least = len(nodes) if whole and metric in METRICS else 1
                for line, at, peak in await reader.peaks(metric, lines, start, end, stored.width, at_least):
                    stored.peaks[metric, line][at] = peak
            stored.metrics = await reader.metrics(nodes[0], start, end)
            if self._step < 60 and stored.width == 60 and CHANNELS.keys() & self._request.metrics:
                await self._load_seconds(reader, stored, nodes, end)
        self._add_recent(stored, recent, nodes)
        self._stored = stored

    def draw(self) -> Graphs:
        start, end = self._window()
        request, stored = self._request, self._stored
        whole = request.job is not None and request.node is None and not request.per_node
        lines = [
            Line(
                metric=metric_named(metric),
                node=None if whole else line or None,
                values=list(map(shown, self._values(metric, line, start, end))),
            )
            for metric in request.metrics
            for line in self._lines() or [TOTAL]
        ]
        names = stored.metrics | CHANNELS.keys()
        available = [name for name in METRICS if name in names] + sorted(names.difference(METRICS))
        return Graphs(start=start, step=self._step, lines=lines, available=list(map(metric_named, available)))

    def _window(self) -> tuple[int, int]:
        """Points lie on multiples of the step, so that a moving graph keeps its shape."""
        job = self._source.job
        end = self._request.end or (job and job.ended)
        last = math.ceil(end) if end else int(time.time())
        last += -last % self._step
        return last - self._count * self._step, last

    def _nodes(self) -> list[str]:
        """Those whose samples are shown."""
        job, request = self._source.job, self._request
        if request.node is not None or job is None:
            return [request.node or ""]
        if not request.per_node or len(job.shares) <= MOST_LINES:
            return job.nodes
        self._chosen = self._chosen or self._outliers(job.nodes)
        return self._chosen

    def _lines(self) -> list[str]:
        nodes = self._nodes()
        return [TOTAL] if len(nodes) > 1 and not self._request.per_node else nodes

    def _outliers(self, nodes: list[str]) -> list[str]:
        """The first node, and those that use the most and the least now."""
        feeds = {node: feed for node in nodes if (feed := self._source.feed(node))}
        few = MOST_LINES // 4
        chosen = [nodes[0]]
        for ranked in (
            sorted(feeds, key=lambda node: feeds[node].mem or 0),
            sorted(feeds, key=lambda node: feeds[node].cpu or 0),
        ):
            chosen += ranked[-few:] + ranked[: few - 1]
        kept = set(list(dict.fromkeys(chosen + nodes))[:MOST_LINES])
        return [node for node in nodes if node in kept]

    async def _recent(self, nodes: list[str]) -> dict[str, list[Minute]]:
        """One node tells which metrics there are; a graph of one that is not pushed needs them all."""
        needs_all = not self._all_pushed and len(nodes) <= MOST_LINES
        answering = [node for node in nodes if (feed := self._source.feed(node)) and not feed.stale]
        return await self._source.recent(answering if needs_all else answering[:1])

    def _add_recent(self, stored: _Stored, recent: dict[str, list[Minute]], nodes: list[str]) -> None:
        summed = self._lines() == [TOTAL]
        terms: dict[tuple[LineKey, int], list[float]] = defaultdict(list)
        for node, minutes in recent.items():
            for minute in minutes:
                peaks = dict(zip(METRICS, minute.metrics[1::2], strict=False))
                peaks.update((name, peak) for name, (_, peak) in minute.named.items() if name.isprintable())
                for metric, peak in peaks.items():
                    if peak is not None:
                        stored.metrics.add(metric)
                        if metric not in CHANNELS:
                            terms[(metric, TOTAL if summed else node), minute.time].append(peak)
        for (line, at), values in terms.items():
            if (
                not summed
                or len(values) == len(nodes)
                or line[0] not in METRICS
                or not self._source.on_every_node
            ):
                at -= at % stored.width
                stored.peaks[line][at] = max(sum(values), stored.peaks[line].get(at, GAP))

    async def _load_seconds(self, reader: HistoryReader, stored: _Stored, nodes: list[str], end: int) -> None:
        start = max(stored.origin, self._config.seconds_kept_from(time.time()))
        if start >= end or len(nodes) * (end - start) > _MOST_SECONDS:
            return
        found = await self._source.seconds(reader, nodes, start, end)
        for metric, channel in CHANNELS.items():
            lines = {node: values[channel] for node, values in found.items()}
            if self._lines() == [TOTAL]:
                for node, values in lines.items():
                    lay(values, start, self._source.live(node, channel, start, end), start)
                lines = {TOTAL: self._total(list(lines.values()))}
            for line, values in lines.items():
                stored.seconds[metric, line] = gaps(start - stored.origin) + values

    def _total(self, lines: list[Series]) -> Series:
        if self._source.on_every_node:
            return total(lines)
        firsts = [
            next((at for at, value in enumerate(values) if value != GAP), len(values)) for values in lines
        ]
        earliest = min(firsts)
        for values, first in zip(lines, firsts, strict=True):
            lay(values, 0, [0] * (first - earliest), earliest)
        return total(lines)

    def _values(self, metric: str, line: str, start: int, end: int) -> list[float]:
        stored, step, channel = self._stored, self._step, CHANNELS.get(metric)
        values = [GAP] * self._count
        born, coarse_until = self._source.lifetime()
        past = stored.seconds.get((metric, line))
        if channel is not None:
            origin, seconds = self._seconds(line, channel, past, start, end)
            for index in range((origin - start) // step, self._count):
                at = start + index * step - origin
                values[index] = max(seconds[max(0, at) : at + step], default=GAP)
            if step < 60 and not past:
                known = (origin + at for at, value in enumerate(seconds) if value != GAP)
                coarse_until = min(coarse_until, next(known, end))
        for at, peak in stored.peaks.get((metric, line), {}).items():
            first, after = max(at, start, born), min(at + stored.width, end, coarse_until)
            # Where a minute's seconds are kept they tell more, and a gap among them stays one.
            detailed = past and max(past[at - stored.origin : at - stored.origin + 60], default=GAP) != GAP
            if first < after and not detailed:
                for index in range((first - start) // step, (after - 1 - start) // step + 1):
                    values[index] = max(values[index], peak)
        return values

    def _seconds(
        self, line: str, channel: int, past: Series | None, start: int, end: int
    ) -> tuple[int, Series]:
        """The first second and the values of the part of the window that is known by the second."""
        now = int(time.time())
        live_from = min(end, max(start, now - LIVE_SECONDS))
        end = max(live_from, min(end, now + 1))
        live = self._source.live(line, channel, live_from, end)
        if not past:
            return live_from, live
        seconds = gaps(end - start)
        lay(seconds, start, past, self._stored.origin)
        lay(seconds, start, live, live_from)
        return start, seconds
