"""The latest samples of a node or a job, in memory."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from backend.agent.samples import LOADS
from backend.model.jobs import Job, Usage
from backend.server import flags
from backend.server.series import CPU, GAP, LIVE_SECONDS, MEM, Ring, Series, gaps, lay, total

STALE_AFTER = 4.0  # seconds
RECENT = 30  # seconds in a sparkline
_LATE = 6  # seconds for which a total is summed again, in case a push was on its way
_JUDGE_EVERY = 4.0
_LOAD = {character: index / 50 for index, character in enumerate(LOADS)}


class Feed:
    """What one node says of itself, or of one job."""

    __slots__ = ("cpu", "heard", "mem", "ring", "stored_until")

    def __init__(self) -> None:
        self.cpu: float | None = None
        self.mem: int | None = None
        self.heard = GAP  # by the monotonic clock
        self.ring = Ring()
        self.stored_until = 0

    @property
    def stale(self) -> bool:
        return time.monotonic() - self.heard > STALE_AFTER

    def hear(self, heard: float, second: int, millicores: int | None, mem: int | None) -> None:
        """A `second` of 0 is one that the node's clock cannot be trusted for."""
        self.heard = heard
        self.cpu = cpu = None if millicores is None else millicores / 1000
        self.mem = mem
        if second:
            self.ring.put(second, GAP if cpu is None else cpu, GAP if mem is None else mem)


class NodeLive(Feed):
    __slots__ = ("mem_total", "off_clock", "packed_loads")

    def __init__(self) -> None:
        super().__init__()
        self.mem_total: int | None = None
        self.packed_loads = ""
        self.off_clock = 0  # pushes in a row whose time was not ours

    @property
    def loads(self) -> dict[int, float]:
        return {cpu: _LOAD[load] for cpu, load in enumerate(self.packed_loads) if load in _LOAD}


class Part(Feed):
    """A job on one node. Before `joined` and after it has `left`, it surely used nothing there."""

    __slots__ = ("cpu_milliseconds", "joined", "left", "mem_peak", "reported")

    def __init__(self, joined: int = 0) -> None:
        super().__init__()
        self.joined = joined
        self.left = False
        self.cpu_milliseconds = 0
        self.mem_peak: int | None = None
        self.reported = Usage()

    def usage(self) -> Usage:
        """As last reported, brought up to date by the pushes since."""
        usage, pushed = self.reported, self.cpu_milliseconds / 1000
        spent = usage.cpu_seconds or 0
        if pushed > spent:
            system = (usage.cpu_system or 0) * pushed / spent if spent else None
            usage = replace(usage, cpu_user=pushed - (system or 0), cpu_system=system)
        return replace(usage, mem_peak=max(usage.mem_peak or 0, self.mem_peak or 0) or None)

    def term(self, channel: int, start: int, end: int) -> Series:
        """Its part of the job's total."""
        values = self.ring.read(channel, start, end)
        if self.joined > start or self.left:
            lay(values, start, [0] * (min(self.joined, end) - start), start)
            after = max(self.ring.last + 1, start) if self.left else end
            lay(values, start, [0] * (end - after), after)
        return values


class JobLive:
    """Totals over a job's nodes. While it is `stale`, they include a silent node's last values."""

    __slots__ = ("_cpu_flags", "_forecast", "_judged", "_silent", "_summed", "_summed_at", "job", "parts")

    def __init__(self, job: Job, silent: Callable[[str], bool]) -> None:
        self.job = job
        self.parts: dict[str, Part] = {}
        self._silent = silent
        self._summed: Ring | None = None
        self._summed_at = self._judged = GAP
        self._cpu_flags: tuple[str, ...] | None = None  # these two are None until they are asked for
        self._forecast: str | None = None

    @property
    def cpu(self) -> float | None:
        found = None
        for part in self.parts.values():
            if part.cpu is not None:
                found = part.cpu if found is None else round(found + part.cpu, 3)
        return found

    @property
    def mem(self) -> int | None:
        found = None
        for part in self.parts.values():
            if part.mem is not None:
                found = part.mem + (found or 0)
        return found

    @property
    def mem_fullest_node(self) -> int | None:
        found = None
        for part in self.parts.values():
            if part.mem is not None and (found is None or part.mem > found):
                found = part.mem
        return found

    @property
    def cpu_seconds(self) -> float:
        return sum([part.cpu_milliseconds for part in self.parts.values()]) / 1000

    @property
    def mem_peak(self) -> int | None:
        return sum([part.mem_peak or 0 for part in self.parts.values()]) or None

    @property
    def stale(self) -> bool:
        oldest = time.monotonic() - STALE_AFTER
        for part in self.parts.values():
            if part.heard < oldest and not part.left:
                return True
        return self._lacks_a_node()

    @property
    def flags(self) -> tuple[str, ...]:
        self._expire_judgements()
        if self._cpu_flags is None:
            self._cpu_flags = flags.cpu_flags(self.job, self._last_minute(CPU))
        return self._cpu_flags + flags.memory_flags(self.job, self.mem_fullest_node)

    @property
    def forecast(self) -> str | None:
        self._expire_judgements()
        if self._forecast is None and self.job.ask.mem:
            self._forecast = flags.forecast(self.job, [*self._last_minute(MEM).values()], time.time()) or ""
        return self._forecast or None

    def cpu_recent(self) -> list[float | None]:
        return [None if value == GAP else round(value, 2) for value in self._recent(CPU)]

    def mem_recent(self) -> list[int | None]:
        return [None if value == GAP else int(value) for value in self._recent(MEM)]

    def usage(self) -> Usage:
        parts = [part.usage() for part in self.parts.values()]
        known = {
            name: [value for part in parts if (value := getattr(part, name)) is not None]
            for name in Usage.__struct_fields__
        }
        return Usage(**{name: sum(values) for name, values in known.items() if values})

    def read(self, channel: int, start: int, end: int) -> Series:
        """The total, second by second."""
        if len(self.job.shares) <= 1 and self.parts:
            return next(iter(self.parts.values())).ring.read(channel, start, end)
        begin = max(start, min(end, int(self.job.started or 0)))  # before it ran, a gap rather than zero
        return gaps(begin - start) + self._sum().read(channel, begin, end)

    def follow(self, job: Job) -> None:
        if job.state is not self.job.state or job.ask != self.job.ask:
            self._judged = GAP
        self.job = job

    def past_changed(self) -> None:
        self._summed = None

    def _recent(self, channel: int) -> Series:
        end = int(time.time())
        return self.read(channel, max(end - RECENT, min(end, int(self.job.started or 0))), end)

    def _lacks_a_node(self) -> bool:
        shares = self.job.shares
        return len(self.parts) < len(shares) and any(
            share.node not in self.parts and self._silent(share.node) for share in shares
        )

    def _sum(self) -> Ring:
        now = time.time()
        if self._summed and 0 <= now - self._summed_at < 0.5 and int(now) == int(self._summed_at):
            return self._summed
        ring = self._summed = self._summed or Ring()
        self._summed_at, end = now, int(now) + 1
        start = max(end - LIVE_SECONDS, min(ring.last, end) - _LATE)
        if not self._lacks_a_node():
            cpu, mem = (
                total(part.term(channel, start, end) for part in self.parts.values())
                for channel in (CPU, MEM)
            )
            for second, cores, size in zip(range(start, end), cpu, mem, strict=False):
                ring.put(second, cores, size)
        return ring

    def _expire_judgements(self) -> None:
        # Jobs take turns by their keys, or a filter on flags would judge them all in the same second.
        turn = (time.monotonic() + self.job.key) // _JUDGE_EVERY
        if turn != self._judged:
            self._judged, self._cpu_flags, self._forecast = turn, None, None

    def _last_minute(self, channel: int) -> dict[str, Series]:
        """By node. Empty unless the job runs and is heard from."""
        since, end = flags.running_since(self.job), int(time.time())
        if since is None or self.stale:
            return {}
        start = min(end, max(end - flags.WINDOW, int(since) + 1))
        return {
            node: part.ring.read(channel, start, end) for node, part in self.parts.items() if not part.left
        }
