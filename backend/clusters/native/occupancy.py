"""What is free on each node, now or during a reservation."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from backend.clusters.native.node_index import NodeIndex, Places, Size
from backend.config.schema import Settings
from backend.model.jobs import ON_NODES, Ask, Job, JobState, Share
from backend.model.nodes import Hardware, Node
from backend.model.placement import pick_cpus, pick_devices, pick_mems
from backend.store.change import Change
from backend.store.ledger import Ledger

SPARE_NODE_SETS = 256

Holding = tuple[Job, Share]


class Room:
    """What a node has left beside some jobs."""

    def __init__(self, node: Node, hardware: Hardware, holdings: Iterable[Holding], depth: int) -> None:
        self.name = node.name
        self._hardware = hardware
        self._load: Counter[int] = Counter()
        self.memory = hardware.memory
        self._banks = dict(hardware.numa_memory)
        taken: set[str] = set()
        for job, share in holdings:
            self._load.update(share.cpus)
            taken.update(share.devices)
            resize = job.control.resize
            self._reserve(max(job.ask.mem or 0, (resize and resize.ask.mem) or 0), share.mems)
        out = node.cpus_out
        self.cpus = {cpu.cpu for cpu in hardware.cpus if self._load[cpu.cpu] < depth and cpu.cpu not in out}
        self._devices = [device for device in hardware.devices if device.name not in taken]

    def _reserve(self, mem: int, banks: Collection[int]) -> None:
        self.memory -= mem
        sizes = {bank: self._hardware.numa_memory.get(bank, 0) for bank in banks} if mem else {}
        for bank, size in sizes.items():
            if size:
                self._banks[bank] -= mem * size // sum(sizes.values())

    @property
    def size(self) -> Size:
        return len(self.cpus), max(0, self.memory), len(self._devices)

    def holds(self, ask: Ask) -> bool:
        return (
            len(self.cpus) >= ask.cpus
            and (ask.mem is None or self.memory >= ask.mem)
            and (not ask.devices or pick_devices(self._devices, ask.devices) is not None)
        )

    def share(self, ask: Ask) -> Share:
        """For an ask that the room holds."""
        cpus = self.pick(self.cpus, ask.cpus, ask.mem or 0)
        devices = pick_devices(self._devices, ask.devices) or ()
        return Share(self.name, cpus, self.mems(cpus, ask.mem or 0), devices)

    def pick(self, among: Collection[int], count: int, mem: int = 0) -> tuple[int, ...]:
        """Where jobs share CPUs, the least shared go first."""
        level = sorted(self._load[cpu] for cpu in among)[count - 1]
        lightest = {cpu for cpu in among if self._load[cpu] <= level}
        return pick_cpus(self._hardware, lightest, count, mem, self._banks)

    def grow(self, own: set[int], count: int) -> tuple[int, ...]:
        """Adds the free CPUs nearest to a job's own: their siblings, then their NUMA nodes, then any."""
        cpus, held = set(own), [cpu for cpu in self._hardware.cpus if cpu.cpu in own]
        for level in ("core", "numa", "socket", None):
            places = {level and getattr(cpu, level) for cpu in held}
            near = {cpu.cpu for cpu in self._hardware.cpus if (level and getattr(cpu, level)) in places}
            free = near & self.cpus - cpus
            if more := min(len(free), count - len(cpus)):
                cpus.update(self.pick(free, more))
        return tuple(sorted(cpus))

    def mems(self, cpus: Collection[int], mem: int) -> tuple[int, ...]:
        return pick_mems(self._hardware, cpus, mem, self._banks)


class Occupancy:
    """Hold `lock` from looking at it until the commit of what was taken."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.lock = asyncio.Lock()
        self._settings = settings
        self._ledger = ledger
        self._holdings: dict[str, dict[int, Holding]] = {}
        self._rooms: dict[str, Room] = {}
        self._reserved: dict[str, set[int]] = {}
        self._claims: set[str] = set()
        ledger.listen(self._follow)
        self.rebuild()

    def rebuild(self) -> None:
        for table in (self._holdings, self._rooms, self._reserved):
            table.clear()
        self._index_nodes()
        for job in self._ledger.jobs.values():
            self.add(job)

    def _index_nodes(self) -> None:
        self._places = Places(self._ledger.nodes)
        self._by_room = NodeIndex(self._places, self._open_size)
        self._by_hardware = NodeIndex(self._places, self._whole_size)

    def _open_size(self, name: str) -> Size | None:
        node = None if name in self._claims else self._ledger.node(name)
        if node and node.hardware and node.in_service:
            room = self._present(node, node.hardware)
            return room.size if room.cpus else None
        return None

    def _whole_size(self, name: str) -> Size | None:
        if (node := self._ledger.node(name)) is None:
            return None
        if node.hardware is None:
            return math.inf, math.inf, math.inf
        return len(node.hardware.cpus), node.hardware.memory, len(node.hardware.devices)

    def _follow(self, change: Change) -> None:
        if not all(change.nodes_before.values()):
            self._index_nodes()
        for key, job in change.jobs.items():
            if before := change.jobs_before[key]:
                self._remove(before)
            if key in self._ledger.jobs:
                self.add(job)
        for name in change.nodes:
            self._touch(name)
            self._by_hardware.touch(name)

    def _touch(self, name: str) -> None:
        self._rooms.pop(name, None)
        self._by_room.touch(name)

    def add(self, job: Job) -> None:
        """Also for a job whose placement is about to be committed; `rebuild` undoes that."""
        resize = job.control.resize
        for index, share in enumerate(job.shares):
            if resize:
                both = tuple({*share.cpus, *resize.shares[index].cpus})
                share = Share(share.node, both, resize.shares[index].mems, share.devices)
            self._holdings.setdefault(share.node, {})[job.key] = (job, share)
            if job.state not in ON_NODES:
                self._reserved.setdefault(share.node, set()).add(job.key)
            self._touch(share.node)

    def _remove(self, job: Job) -> None:
        for share in job.shares:
            self._holdings.get(share.node, {}).pop(job.key, None)
            self._reserved.get(share.node, set()).discard(job.key)
            self._touch(share.node)

    def holdings(self, name: str) -> Collection[Holding]:
        return self._holdings.get(name, {}).values()

    def able_nodes(self, ask: Ask, within: Iterable[str]) -> Iterator[str]:
        """In order, those that might hold one share of the ask if they were empty, or have never answered."""
        jobs = self._ledger.jobs
        if len(self._places.remembered) > SPARE_NODE_SETS + 2 * len(jobs):
            self._places.forget_all_but({job.ask.on for job in jobs.values()})  # each round needs those
        return self._by_hardware.find(ask, within)

    def open_nodes(self, ask: Ask, within: Iterable[str]) -> Iterator[str]:
        """In order, those in service and unclaimed that might hold one share of it now."""
        return self._by_room.find(ask, within)

    def claim(self, names: Iterable[str]) -> None:
        """Keeps nodes for a waiting job, so that smaller ones cannot starve it."""
        for name in names:
            self._claims.add(name)
            self._by_room.touch(name)

    def is_claimed(self, name: str) -> bool:
        return name in self._claims

    def drop_claims(self) -> None:
        while self._claims:
            self._by_room.touch(self._claims.pop())

    def room_beside(self, node: Node, hardware: Hardware, holdings: Iterable[Holding]) -> Room:
        return Room(node, hardware, holdings, self._settings.config.cluster.jobs_per_cpu)

    def _present(self, node: Node, hardware: Hardware) -> Room:
        if node.name not in self._rooms:
            there = (holding for holding in self.holdings(node.name) if holding[0].state in ON_NODES)
            self._rooms[node.name] = self.room_beside(node, hardware, there)
        return self._rooms[node.name]

    def room_now(self, node: Node, hardware: Hardware, ask: Ask, now: float) -> Room:
        if self._reserved.get(node.name):
            return self.room_beside(node, hardware, self.in_the_way(node.name, now, ask.time, now))
        return self._present(node, hardware)

    def reservations_in_the_way(self, name: str, length: float | None, now: float) -> list[Holding]:
        if not self._reserved.get(name):
            return []
        return [held for held in self.in_the_way(name, now, length, now) if held[0].state not in ON_NODES]

    def in_the_way(self, name: str, start: float, length: float | None, now: float) -> list[Holding]:
        """The jobs that will be on a node at some time in a span, as far as their walltimes say."""
        grace = self._settings.config.jobs.kill_grace
        end = start + length + grace if length else math.inf

        def overlaps(job: Job) -> bool:
            if job.state in ON_NODES and start <= now:
                return True
            if job.state is JobState.HOLD and (job.ask.at or now) <= now:  # it has let its time pass
                return False
            begins = now if job.state in ON_NODES else max(now, job.ask.at or now)
            unbounded = not job.ask.time or job.state is JobState.SUSPENDED
            left = math.inf if unbounded else (job.ask.time or 0) - (job.run_seconds(now) or 0)
            return begins < end and start < begins + left + grace

        return [holding for holding in self.holdings(name) if overlaps(holding[0])]
