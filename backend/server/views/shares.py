"""What a job uses on one of its nodes. Its total would put a wide job above the one that fills the node."""

import time

from msgspec.structs import replace

from backend.api.jobs import JobRow
from backend.model.jobs import ON_NODES, Job
from backend.server.live import RECENT, Part
from backend.server.rows import Column
from backend.server.series import CPU, MEM, shown
from backend.server.telemetry import Telemetry

_UNSAMPLED = Part()


class NodeShares:
    def __init__(self, telemetry: Telemetry, node: str) -> None:
        self._telemetry = telemetry
        self._node = node
        self.columns: dict[str, Column] = {
            "cpu": lambda job: self._part(job).cpu,
            "mem": lambda job: self._part(job).mem,
            "mem_fraction": self._mem_fraction,
            "mem_peak": self._mem_peak,
        }

    def row(self, job: Job, whole: JobRow) -> JobRow:
        if len(job.shares) < 2 or job.state not in ON_NODES:
            return whole
        ring, end = self._part(job).ring, int(time.time())
        cpu, mem = (map(shown, ring.read(channel, end - RECENT, end)) for channel in (CPU, MEM))
        named = next(share.cpus for share in job.shares if share.node == self._node)
        return replace(
            whole,
            cpus=len(named) or job.cpu_count // len(job.shares),
            cpu_recent=list(cpu),
            mem_recent=[None if size is None else int(size) for size in mem],
            **{name: column(job) for name, column in self.columns.items()},
        )

    def _part(self, job: Job) -> Part:
        live = self._telemetry.job(job.key) if job.state in ON_NODES else None
        return live.parts.get(self._node, _UNSAMPLED) if live else _UNSAMPLED

    def _mem_fraction(self, job: Job) -> float | None:
        used = self._part(job).mem
        return used / job.ask.mem if used is not None and job.ask.mem else None

    def _mem_peak(self, job: Job) -> int | None:
        if job.state in ON_NODES:
            return self._part(job).mem_peak
        return job.usage.mem_peak if job.usage else None
