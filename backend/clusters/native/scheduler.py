"""Starts waiting jobs: first fit, in order."""

import asyncio
import heapq
import logging
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, islice

from sortedcontainers import SortedList

from backend.clusters.native.admission import allowed_nodes, needs, obstacle, runs_as, waiting_reason
from backend.clusters.native.consequences import raise_event
from backend.clusters.native.links import Links
from backend.clusters.native.occupancy import Holding, Occupancy, Room, node_order
from backend.clusters.targets import listed_jobs
from backend.config.schema import Settings
from backend.model.jobs import ON_NODES, Ask, Job, JobState, Share
from backend.model.nodes import Hardware, Node
from backend.model.nodesets import fold
from backend.store.change import Change
from backend.store.database import DatabaseAway
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

STARTS_A_ROUND = 200
LOOKS_A_ROUND = 200_000  # at nodes; bounds a round's time whatever is queued
REST_A_LOOK = 20e-6
EXPLAINED = 20  # jobs of each shape, and shapes on a full cluster, that get a fresh reason


def _shape(job: Job) -> Hashable:
    """Where one job of a shape does not fit, none does. Each reservation is its own shape."""
    return job.key if job.ask.at else (job.queue, job.uid, job.ask)


class Scheduler:
    def __init__(self, settings: Settings, ledger: Ledger, occupancy: Occupancy, links: Links) -> None:
        self.settings = settings
        self.ledger = ledger
        self.occupancy = occupancy
        self.links = links
        self._waiting: dict[Hashable, SortedList[int]] = {}
        self._wake = asyncio.Event()
        for job in ledger.jobs.values():
            self._add(job)
        ledger.listen(self._follow)
        links.on_ready(self._wake.set)

    def wake(self) -> None:
        self._wake.set()

    def _add(self, job: Job) -> None:
        if job.state is JobState.WAITING:
            self._waiting.setdefault(_shape(job), SortedList()).add(job.key)

    def _follow(self, change: Change) -> None:
        for key, job in change.jobs.items():
            before = change.jobs_before[key]
            if before and before.state is JobState.WAITING:
                keys = self._waiting[shape := _shape(before)]
                keys.remove(key)
                if not keys:
                    del self._waiting[shape]
            self._add(job)
        if self._waiting:
            self._wake.set()

    async def run(self) -> None:
        self._wake.set()
        while True:
            await self._wake.wait()
            self._wake.clear()
            round_ = _Round(self, list(self._waiting.values()))
            async with self.occupancy.lock:
                try:
                    await self.ledger.commit(round_.decide)
                except Exception as error:
                    if not isinstance(error, DatabaseAway):
                        log.exception("a scheduling round failed")
                    await asyncio.sleep(1)
                    if round_.started:
                        self.occupancy.rebuild()
                    self._wake.set()
            if not round_.started:  # however busy the cluster, fruitless rounds take a bounded share
                await asyncio.sleep(round_.looks * REST_A_LOOK)
            if round_.next_reservation is not None:
                await self._sleep_until(round_.next_reservation)

    async def _sleep_until(self, moment: float) -> None:
        """Or until woken; never long, because the clock may be set."""
        alarm = asyncio.get_running_loop().call_later(min(30, moment - time.time()), self._wake.set)
        await self._wake.wait()
        alarm.cancel()


class _Round:
    def __init__(self, scheduler: Scheduler, shapes: "list[SortedList[int]]") -> None:
        self._config = scheduler.settings.config
        self._ledger = scheduler.ledger
        self._occupancy = scheduler.occupancy
        self._links = scheduler.links
        self._shapes = shapes
        self._change: Change
        self._claims: set[str] = set()  # nodes kept for an earlier job, so that small ones cannot starve it
        self.looks = 0
        self.started = 0
        self.next_reservation: float | None = None

    def decide(self, change: Change) -> None:
        self._change = change
        turns = [turn for keys in self._shapes if (turn := self._turn(iter(keys)))]
        heapq.heapify(turns)
        blocked = 0
        while turns and self.started < STARTS_A_ROUND and self.looks < LOOKS_A_ROUND:
            _, job, rest = heapq.heappop(turns)
            if (reason := self._try(job)) is None:
                if turn := self._turn(rest):
                    heapq.heappush(turns, turn)
                continue
            for waiting in (job, *islice(self._still_waiting(rest), EXPLAINED)):
                if waiting.reason != reason:
                    change.put_job(waiting, reason=reason)
            blocked += not (job.ask.at or job.ask.borrow)
            if blocked >= EXPLAINED and all(
                name in self._claims for name in self._occupancy.open_nodes(Ask())
            ):
                return

    def _still_waiting(self, keys: Iterator[int]) -> Iterator[Job]:
        return (job for key in keys if (job := self._change.job(key)) and job.state is JobState.WAITING)

    def _turn(self, keys: Iterator[int]) -> tuple[tuple[bool, bool, int, int], Job, Iterator[int]] | None:
        job = next(self._still_waiting(keys), None)
        queue = self._change.queue(job.queue) if job else None
        if not (job and queue and queue.started):
            return None
        return (not job.ask.at, not job.ask.borrow, -queue.priority, job.key), job, keys

    def _try(self, job: Job) -> str | None:
        """Starts the job, or says what it waits for."""
        if job.ask.temp_user and self._free_temp_uid(job) is None:
            return "waits for a free temporary uid"
        if job.ask.at:
            return self._try_reservation(job, job.ask.at)
        allowed = allowed_nodes(self._config, job.queue, job.ask)
        names: Iterable[str] = self._occupancy.open_nodes(job.ask) if allowed is None else allowed
        everywhere = self._ledger.nodes if allowed is None else allowed
        rooms = self._rooms(job, names, borrowing=False)
        if job.ask.borrow and len(rooms) < job.ask.nodes:
            rooms = self._rooms(job, sorted(everywhere, key=node_order), borrowing=True)
        if len(rooms) < job.ask.nodes:
            return self._wait(job, chain((room.name for room in rooms), everywhere))
        self._start(job, tuple(room.share(job.ask) for room in rooms))
        return None

    def _usable(self, name: str) -> tuple[Node, Hardware] | None:
        self.looks += 1
        node = self._change.node(name)
        if node and node.hardware and node.in_service and self._links.ready(name):
            return node, node.hardware
        return None

    def _rooms(self, job: Job, names: Iterable[str], *, borrowing: bool) -> list[Room]:
        rooms: list[Room] = []
        for name in names:
            usable = None if name in self._claims and not job.ask.borrow else self._usable(name)
            if usable and runs_as(usable[1], job.uid, job.ask):
                if borrowing:
                    others = self._occupancy.in_the_way(
                        name, self._change.now, job.ask.time, self._change.now
                    )
                    room = self._occupancy.room_beside(*usable, map(self._without_lent_cpus, others))
                else:
                    room = self._occupancy.room_now(*usable, job.ask, self._change.now)
                if room.holds(job.ask):
                    rooms.append(room)
                    if len(rooms) == job.ask.nodes:
                        break
        return rooms

    def _lends(self, job: Job) -> bool:
        latest = self._change.job(job.key)
        return latest is not None and latest.state is JobState.SUSPENDED

    def _without_lent_cpus(self, holding: Holding) -> Holding:
        job, share = holding
        return (job, Share(share.node, (), share.mems, share.devices)) if self._lends(job) else holding

    def _wait(self, job: Job, names: Iterable[str]) -> str:
        """Keeps enough nodes for the job to start on, and no more: the rest stay open to later jobs."""
        wanted: set[str] = set()
        claimed: set[str] = set()
        out: set[str] = set()
        for name in names:
            node = self._change.node(name)
            if node is None or (node.hardware and obstacle(node.hardware, job.uid, job.ask)):
                continue
            usable = self._usable(name)
            if not usable or (node.verdicts and not self._occupancy.room_beside(*usable, ()).holds(job.ask)):
                out.add(name)
            else:
                (claimed if name in self._claims else wanted).add(name)
            if len(wanted) == job.ask.nodes:
                break
        if len(wanted) + len(claimed) < job.ask.nodes:
            cause = f"{fold(out)[:200]} out of service" if out else "no nodes that large are left"
            return f"waits for {needs(job.ask)}: {cause}"
        self._claims |= wanted
        return waiting_reason(job.ask) + (", behind earlier jobs" if claimed else "")

    def _try_reservation(self, job: Job, at: float) -> str | None:
        if at > self._change.now:
            self.next_reservation = min(at, self.next_reservation or at)
            return waiting_reason(job.ask)
        shares, blockers = [], []
        for share in job.shares:
            usable = self._usable(share.node)
            if usable and not usable[0].cpus_out.intersection(share.cpus):
                shares.append(share)
                there = [held for held in self._occupancy.holdings(share.node) if held[0].state in ON_NODES]
                room = self._occupancy.room_beside(*usable, there)
                devices_taken = any(set(other.devices) & set(share.devices) for _, other in there)
                if devices_taken or not room.cpus.issuperset(share.cpus) or room.memory < (job.ask.mem or 0):
                    blockers += [other.id for other, _ in there]
        if blockers:
            return f"reserved: waits for {listed_jobs(list(dict.fromkeys(blockers)))} to leave its nodes"
        if shares:
            self._start(job, tuple(shares))
        else:
            message = f"none of its reserved nodes, {fold(job.nodes)}, is in service"
            raise_event(self._change, "RESERVATION_NO_NODE", message, job=job)
        return None

    @cached_property
    def _temp_uids(self) -> set[int | None]:
        return {job.control.temp_uid for job in self._ledger.jobs.values()}

    def _free_temp_uid(self, job: Job) -> int | None:
        first, last = self._config.jobs.temp_uids or (1, 0)
        # In turn, so that a uid which an unreachable node still has in use is the last to come back.
        start = first + job.key % max(1, last - first + 1)
        turn = chain(range(start, last + 1), range(first, start))
        return next((uid for uid in turn if uid not in self._temp_uids), None)

    def _start(self, job: Job, shares: tuple[Share, ...]) -> None:
        if job.ask.temp_user:
            job = job.with_control(temp_uid=self._free_temp_uid(job))
            self._temp_uids.add(job.control.temp_uid)
        if job.ask.borrow:
            lenders = {
                other.key
                for share in shares
                for other, held in self._occupancy.holdings(share.node)
                if self._lends(other) and not set(held.cpus).isdisjoint(share.cpus)
            }
            job = job.with_control(borrowed_from=tuple(sorted(lenders)))
        self.started += 1
        self._occupancy.add(self._change.move_job(job, JobState.LAUNCHING, "being launched", shares=shares))
