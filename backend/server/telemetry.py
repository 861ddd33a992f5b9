"""Takes in what agents sample: pushes into memory, reports into the history."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from backend.agent.samples import NODE, SamplingSettings, block_span, encode_block
from backend.clusters.base import Cluster
from backend.config.home import Home
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet, Report
from backend.model.errors import CorralError
from backend.model.jobs import Job, Usage
from backend.server.history_upkeep import HistoryUpkeep
from backend.server.live import STALE_AFTER, Feed, JobLive, NodeLive, Part
from backend.server.sample_clocks import CLOCK_ERROR, SampleClocks
from backend.server.sample_messages import Greeting, Minute, Samples, Tick
from backend.server.sensors import Sensors
from backend.server.series import CPU, GAP, LIVE_SECONDS, MEM, decode_blocks
from backend.store.change import Change
from backend.store.history import NODE_KEY, Batch, HistoryStore
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

PAIRED_ABOVE = 1500  # nodes; an SSH packet costs the server more than the samples in it
_SWEEP_EVERY = 5.0
_SILENT = 10.0  # seconds after which what a node pushed is stored, in case it never reports it
_AHEAD, _BEHIND = 2, 10  # seconds beyond which a push's time is not believed
_MARGIN = 120  # seconds around a job's run, and ahead of now, in which reported samples may lie
_SCHEDULER_LAG = 8.0  # an agent may see a short job come and go before the scheduler lists it


class Totals(NamedTuple):
    cpu: float | None
    mem: int | None


class Telemetry:
    def __init__(
        self, settings: Settings, home: Home, ledger: Ledger, fleet: Fleet, cluster: Cluster
    ) -> None:
        self.store = HistoryStore(ledger.database)
        self._settings, self._ledger, self._cluster = settings, ledger, cluster
        self.upkeep = HistoryUpkeep(settings, home, ledger, self.store)
        self._clocks = SampleClocks(fleet)
        self._sensors = Sensors(settings, ledger, fleet, cluster)
        self._nodes: dict[str, NodeLive] = {}
        self._jobs: dict[int, JobLive] = {}
        cluster.final_usage = self.usage
        ledger.listen(self._follow_jobs)
        fleet.provide("sampling", self._sampling_settings)
        fleet.on_connect(self._greeted)
        fleet.on_push("tick", Tick, self._tick)
        fleet.on_report("samples", Samples, self._samples)

    def job(self, key: int) -> JobLive | None:
        return self._jobs.get(key)

    def node(self, name: str) -> NodeLive | None:
        return self._nodes.get(name)

    def usage(self, key: int) -> Usage | None:
        live = self._jobs.get(key)
        return live.usage() if live else None

    def total(self) -> Totals:
        """Over the nodes that are answering."""
        oldest = time.monotonic() - STALE_AFTER
        nodes = [node for node in self._nodes.values() if node.heard >= oldest]
        if not nodes:
            return Totals(None, None)
        return Totals(round(sum(node.cpu or 0 for node in nodes), 3), sum(node.mem or 0 for node in nodes))

    def silent(self, name: str) -> bool:
        node = self._nodes.get(name)
        return node is None or node.stale

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (self.store.run(), self._keep_sweeping(), self.upkeep.run()):
                tasks.create_task(work)

    # Pushes

    def _tick(self, name: str, tick: Tick) -> None:
        heard, lag = time.monotonic(), time.time() - tick.time
        node = self._nodes.get(name) or self._nodes.setdefault(name, NodeLive())
        node.off_clock = node.off_clock + 1 if abs(lag) > CLOCK_ERROR else 0
        if node.off_clock % 10 == 3:
            self._clocks.correct(name)
        second = int(tick.time) if -_AHEAD < lag < _BEHIND else 0
        joined = second if heard - node.heard < STALE_AFTER else 0
        node.hear(heard, second, tick.millicores, tick.mem)
        node.mem_total, node.packed_loads = tick.mem_total, tick.loads
        job_of, jobs = self._cluster.job_of, self._jobs
        for sample in tick.jobs:
            job = job_of(name, sample.label)
            if job is None:
                continue
            live = jobs.get(job.key)
            part = (live and live.parts.get(name)) or self._part(job, name, joined)
            part.hear(heard, second, sample.millicores, sample.mem)
            part.cpu_milliseconds, part.mem_peak, part.left = sample.cpu_milliseconds, sample.mem_peak, False

    def _part(self, job: Job, node: str, joined: int = 0) -> Part:
        live = self._jobs.get(job.key) or self._jobs.setdefault(job.key, JobLive(job, self.silent))
        if node not in live.parts:
            live.parts[node] = Part(joined)
            live.past_changed()
        return live.parts[node]

    def _follow_jobs(self, change: Change) -> None:
        for key, job in change.jobs.items():
            if live := self._jobs.get(key):
                live.follow(job)

    # Greetings

    def _sampling_settings(self, node: str) -> SamplingSettings:
        return {"sensors": self._sensors.for_agents(), "paired": len(self._ledger.nodes) > PAIRED_ABOVE}

    async def _greeted(self, node: str, answer: dict[str, Any]) -> None:
        try:
            greeting = msgspec.convert(answer.get("sampling"), Greeting)
        except msgspec.ValidationError as error:
            log.warning("%s: its unsent samples cannot be read: %s", node, error)
            return
        if abs(greeting.time - time.time()) > CLOCK_ERROR:
            self._clocks.correct(node)
        if abs(greeting.time - time.time()) < _BEHIND:
            for minute in greeting.unsent:
                job = None if minute.label == NODE else self._cluster.job_of(node, minute.label)
                if (job or minute.label == NODE) and (span := self._believed_span(minute, job)):
                    self._remember(node, job, minute, span)

    # Reports

    async def _samples(self, node: str, report: Report[Samples]) -> None:
        config, now = self._settings.config.history, time.time()
        batch, stored = Batch(), []
        patience = time.monotonic() + (0 if self._cluster.kind == "native" else _SCHEDULER_LAG)
        for minute in report.body.minutes:
            job = None
            if minute.label != NODE:
                recent = minute.last and now - minute.time < 60 + _SCHEDULER_LAG
                job = await self._find_job(node, minute.label, patience if recent else 0)
                if job is None:
                    continue
            span = self._believed_span(minute, job)
            if span is None or minute.time + 60 < now - config.per_minute:
                continue
            key, (start, end) = job.key if job else NODE_KEY, span
            if feed := self._remember(node, job, minute, span):
                stored.append((feed, end))
            if job and len(job.shares) > 1:
                batch.wide.add(key)
            if end > now - config.full_resolution:
                batch.add_block(key, node, start, end - start, minute.block)
            named = {name: values for name, values in minute.named.items() if name.isprintable()}
            batch.add_minute(key, node, minute.time, minute.seconds, minute.metrics, named, minute.loads)
        await self.store.add(batch)
        for feed, end in stored:
            feed.stored_until = max(feed.stored_until, end)

    async def _find_job(self, node: str, label: str, patience: float) -> Job | None:
        while (job := await self._cluster.find_job_of(node, label)) is None and time.monotonic() < patience:
            await asyncio.sleep(0.5)
        return job

    def _believed_span(self, minute: Minute, job: Job | None) -> tuple[int, int] | None:
        """The seconds of its block, unless they are not those of its minute or of its job's run."""
        try:
            start, end = block_span(minute.block)
        except ValueError:
            return None
        earliest = (job.started or job.submitted) - _MARGIN if job else 0
        latest = ((job and job.ended) or time.time()) + _MARGIN
        sound = minute.time <= start < end <= minute.time + 60 and earliest <= end and start <= latest
        return (start, end) if sound else None

    def _remember(self, node: str, job: Job | None, minute: Minute, span: tuple[int, int]) -> Feed | None:
        """Fills in what the pushes missed."""
        (start, end), now = span, time.time()
        feed: Feed
        if job is None:
            feed = self._nodes.get(node) or self._nodes.setdefault(node, NodeLive())
        elif job.key in self._jobs or job.key in self._ledger.jobs:
            feed = part = self._part(job, node)
            if (minute.usage.cpu_seconds or 0) >= (part.reported.cpu_seconds or 0):
                part.reported = minute.usage
                part.cpu_milliseconds = max(
                    part.cpu_milliseconds, int(1000 * (minute.usage.cpu_seconds or 0))
                )
                part.mem_peak = max(part.mem_peak or 0, minute.usage.mem_peak or 0) or None
            part.joined = min(part.joined, start)
            if minute.last and part.ring.last <= end:
                part.left, part.cpu, part.mem = True, None, None
        else:
            return None
        if now - LIVE_SECONDS < end < now + _AHEAD and feed.ring.read(MEM, start, end).count(GAP) > (
            end - start - minute.seconds
        ):
            with suppress(ValueError):
                feed.ring.fill(*next(decode_blocks(minute.block)))
            if job:
                self._jobs[job.key].past_changed()
        return feed

    # Upkeep

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_EVERY)
            with suppress(CorralError):
                await self.store_silent()
            self._forget()

    async def store_silent(self) -> None:
        """A node that has crashed takes its last minute with it, and that minute says why."""
        quiet = time.monotonic() - _SILENT
        unstored: dict[str, dict[int, Feed]] = {
            name: {NODE_KEY: node}
            for name, node in self._nodes.items()
            if GAP < node.heard < quiet and node.stored_until <= node.ring.last
        }
        for key, live in self._jobs.items() if unstored else ():
            for name, part in live.parts.items():
                if name in unstored:
                    unstored[name][key] = part
        for name, feeds in unstored.items():
            batch, ends = Batch(), [(feed, feed.ring.last + 1) for feed in feeds.values()]
            for key, feed in feeds.items():
                _add_unstored(batch, key, name, feed)
            await self.store.add(batch)
            for feed, end in ends:
                feed.stored_until = max(feed.stored_until, end)

    def _forget(self) -> None:
        long_ago = time.monotonic() - LIVE_SECONDS
        for key in self._jobs.keys() - self._ledger.jobs.keys():
            parts = self._jobs[key].parts.values()
            if all(
                (part.left and part.stored_until > part.ring.last) or part.heard < long_ago for part in parts
            ):
                del self._jobs[key]
        for name in self._nodes.keys() - self._ledger.nodes.keys():
            del self._nodes[name]


def _add_unstored(batch: Batch, key: int, node: str, feed: Feed) -> None:
    start, last = max(feed.stored_until, feed.ring.last - LIVE_SECONDS + 1, 0), feed.ring.last
    while start <= last:
        end = min(last + 1, start - start % 60 + 60)
        cpu, mem = (
            [None if value == GAP else value for value in feed.ring.read(channel, start, end)]
            for channel in (CPU, MEM)
        )
        if any(value is not None for value in mem):
            batch.add_block(key, node, start, end - start, encode_block(start, cpu, mem))
        start = end
