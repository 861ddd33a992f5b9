"""One job's or node's samples, wherever they are now: in the database, in memory, or still on a node."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

from backend.agent.samples import NODE
from backend.clusters.base import Cluster
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.model.jobs import Job
from backend.server.live import Feed
from backend.server.sample_messages import Minute
from backend.server.series import Series, decode_blocks, gaps, lay
from backend.server.telemetry import Telemetry
from backend.store.history import NODE_KEY, TOTAL
from backend.store.history_queries import HistoryReader

_ASK_TIMEOUT = 2.0
_BLOCKS_A_TURN = 20  # rows decoded before other tasks get the loop


class Source:
    def __init__(self, telemetry: Telemetry, fleet: Fleet, cluster: Cluster, job: Job | None) -> None:
        """Without a job, the nodes themselves."""
        self._telemetry, self._fleet, self._cluster, self._job = telemetry, fleet, cluster, job
        self.key = job.key if job else NODE_KEY
        # A scheduler may give a job no cgroup on a node until a step runs there.
        self.on_every_node = cluster.kind == "native"

    @property
    def job(self) -> Job | None:
        self._job = self._job and (self._cluster.ledger.job(self.key) or self._job)
        return self._job

    def lifetime(self) -> tuple[int, int]:
        """The seconds in which it can have samples."""
        job, now = self.job, time.time()
        if job is None:
            return 0, math.ceil(now)
        return int(job.started or now), math.ceil(job.ended or now)

    def feed(self, node: str) -> Feed | None:
        if self.key == NODE_KEY:
            return self._telemetry.node(node)
        live = self._telemetry.job(self.key)
        return live.parts.get(node) if live else None

    def live(self, node: str, channel: int, start: int, end: int) -> Series:
        """`node` may be TOTAL."""
        if node == TOTAL:
            live = self._telemetry.job(self.key)
            return live.read(channel, start, end) if live else gaps(end - start)
        feed = self.feed(node)
        return feed.ring.read(channel, start, end) if feed else gaps(end - start)

    async def settled(self) -> None:
        await self._telemetry.store.settled()

    async def seconds(
        self, reader: HistoryReader, nodes: list[str], start: int, end: int
    ) -> dict[str, tuple[Series, Series]]:
        """Each node's stored CPU and memory."""
        found = {node: (gaps(end - start), gaps(end - start)) for node in nodes}
        for count, (node, data) in enumerate(await reader.blocks(nodes, start, end), 1):
            with suppress(ValueError):  # a damaged block is a gap
                for first, cpu, mem in decode_blocks(data):
                    lay(found[node][0], start, cpu, first)
                    lay(found[node][1], start, mem, first)
            if count % _BLOCKS_A_TURN == 0:
                await asyncio.sleep(0)
        return found

    async def recent(self, nodes: list[str]) -> dict[str, list[Minute]]:
        """The last two minutes or so, which nodes may have yet to report."""
        return await self.ask(nodes, "recent", list[Minute])

    async def ask(
        self, nodes: list[str], op: str, type: Any, timeout: float = _ASK_TIMEOUT
    ) -> dict[str, Any]:
        """The answers of those nodes that have the job and answer in time."""
        job, answers = self.job, {}

        async def one(node: str) -> None:
            label = self._cluster.label(job, node) if job else NODE
            if label is not None:
                with suppress(CorralError):
                    answers[node] = await self._fleet.call(
                        node, op, {"label": label}, timeout=timeout, type=type
                    )

        if not (job and job.ended):
            await asyncio.gather(*(one(node) for node in nodes if self._fleet.connected(node)))
        return answers
