"""Starts waiting jobs: first fit, in order."""

import asyncio
import heapq
import logging
import math
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from sortedcontainers import SortedList

from backend.clusters.native.admission import allowed_nodes, needs, obstacle, runs_as, waiting_reason
from backend.clusters.native.consequences import raise_event
from backend.clusters.native.links import Links
from backend.clusters.native.occupancy import Holding, Occupancy, Room
from backend.clusters.targets import listed_jobs
from backend.config.schema import Settings
from backend.model.jobs import ON_NODES, Job, JobState, Share
from backend.model.nodes import Hardware, Node
from backend.model.nodesets import fold
from backend.store.change import Change
from backend.store.database import DatabaseAway
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

STARTS_A_ROUND = 200
LOOKS_A_ROUND = 50_000  # at nodes in vain, and as many to explain; bounds a round's time whatever is queued
REST_A_LOOK = 20e-6
LONGEST_PAUSE = 30.0  # the clock may be set, and a reservation on hold lapses without an event
EXPLAINED = 20  # jobs of a shape that get a fresh reason, and waiting shapes that keep nodes for themselves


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
        pause = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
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
            pause = min(LONGEST_PAUSE, round_.next_reservation - time.time())


class _Round:
    def __init__(self, scheduler: Scheduler, shapes: list[SortedList[int]]) -> None:
        self._config = scheduler.settings.config
        self._ledger = scheduler.ledger
        self._occupancy = scheduler.occupancy
        self._links = scheduler.links
        self._shapes = shapes
        self._change: Change
        self._claimants = 0
        self._hopeless: dict[Hashable, str] = {}  # the reasons of sizes that wait for nodes which are out
        self._most_nodes = math.inf  # of a job that is still tried
        self._looks_in_vain = 0
        self._looks_to_explain = 0
        self.started = 0
        self.next_reservation = math.inf

    @property
    def looks(self) -> int:
        return self._looks_in_vain + self._looks_to_explain + len(self._shapes)

    def decide(self, change: Change) -> None:
        self._change = change
        self._occupancy.drop_claims()
        turns = [turn for keys in self._shapes if (turn := self._turn(iter(keys)))]
        heapq.heapify(turns)
        while turns and self.started < STARTS_A_ROUND and self._most_nodes:
            _, job, rest = heapq.heappop(turns)
            if (reason := self._try(job)) is None:
                if turn := self._turn(rest):
                    heapq.heappush(turns, turn)
                continue
            for waiting in (job, *islice(self._still_waiting(rest), EXPLAINED)):
                if reason and waiting.reason != reason:
                    change.put_job(waiting, reason=reason)

    def _still_waiting(self, keys: Iterator[int]) -> Iterator[Job]:
        return (job for key in keys if (job := self._change.job(key)) and job.state is JobState.WAITING)

    def _turn(self, keys: Iterator[int]) -> tuple[tuple[bool, bool, int, int], Job, Iterator[int]] | None:
        job = next(self._still_waiting(keys), None)
        queue = self._change.queue(job.queue) if job else None
        if not (job and queue and queue.started):
            return None
        return (not job.ask.at, not job.ask.borrow, -queue.priority, job.key), job, keys

    def _try(self, job: Job) -> str | None:
        """Starts the job, or says what it waits for; far down the queue, without words."""
        ask = job.ask
        if ask.temp_user and self._free_temp_uid(job) is None:
            return "waits for a free temporary uid"
        if ask.at:
            return self._try_reservation(job, ask.at)
        size = (job.queue, job.uid, ask.temp_user, ask.on, ask.nodes, ask.cpus, ask.mem, ask.devices)
        if size in self._hopeless:
            return self._hopeless[size]
        if ask.nodes > self._most_nodes:
            return ""
        allowed = allowed_nodes(self._config, job.queue, ask)
        able = self._occupancy.able_nodes
        # A borrower must run now, so it heeds no claim.
        names = able(ask, allowed) if ask.borrow else self._occupancy.open_nodes(ask, allowed)
        rooms = self._rooms(job, names, borrowing=False)
        if ask.borrow and len(rooms) < ask.nodes:
            rooms = self._rooms(job, able(ask, allowed), borrowing=True)
        if len(rooms) == ask.nodes:
            self._start(job, tuple(room.share(ask) for room in rooms))
            return None
        if self._claimants >= EXPLAINED or self._looks_to_explain >= LOOKS_A_ROUND:
            return ""
        return self._wait(job, size, chain((room.name for room in rooms), able(ask, allowed)))

    def _usable(self, name: str) -> tuple[Node, Hardware] | None:
        node = self._change.node(name)
        if node and node.hardware and node.in_service and self._links.ready(name):
            return node, node.hardware
        return None

    def _rooms(self, job: Job, names: Iterable[str], *, borrowing: bool) -> list[Room]:
        rooms: list[Room] = []
        looks = 0
        for name in names:
            looks += 1
            usable = self._usable(name)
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
                        looks -= len(rooms)
                        break
        self._looks_in_vain += looks
        if looks and self._looks_in_vain >= LOOKS_A_ROUND:  # smaller jobs still get their turn
            self._most_nodes = job.ask.nodes // 2
        return rooms

    def _lends(self, job: Job) -> bool:
        latest = self._change.job(job.key)
        return latest is not None and latest.state is JobState.SUSPENDED

    def _without_lent_cpus(self, holding: Holding) -> Holding:
        job, share = holding
        return (job, Share(share.node, (), share.mems, share.devices)) if self._lends(job) else holding

    def _wait(self, job: Job, size: Hashable, names: Iterable[str]) -> str:
        """Keeps enough nodes for the job to start on, and no more: the rest stay open to later jobs."""
        ask, now = job.ask, self._change.now
        wanted: set[str] = set()
        claimed: set[str] = set()
        out: set[str] = set()
        reservations: dict[str, None] = {}
        for name in names:
            self._looks_to_explain += 1
            node = self._change.node(name)
            if node is None or (node.hardware and obstacle(node.hardware, job.uid, ask)):
                continue
            usable = self._usable(name)
            reserved = self._occupancy.reservations_in_the_way(name, ask.time, now)
            if not usable or (node.verdicts and not self._occupancy.room_beside(*usable, ()).holds(ask)):
                out.add(name)
            elif reserved and not self._occupancy.room_beside(*usable, reserved).holds(ask):
                reservations.update((other.id, None) for other, _ in reserved)
            else:
                (claimed if self._occupancy.is_claimed(name) else wanted).add(name)
            if len(wanted) == ask.nodes:
                break
        if len(wanted) + len(claimed) >= ask.nodes:
            self._occupancy.claim(wanted)
            self._claimants += 1
            return waiting_reason(ask) + (", behind earlier jobs" if claimed else "")
        if reservations:
            cause = (
                f"reserved for {listed_jobs(list(reservations))}; a --time that ends before then would fit"
            )
            return f"waits for {needs(ask)}: {cause}"
        cause = f"{fold(out)[:200]} out of service" if out else "no nodes that large are left"
        return self._hopeless.setdefault(size, f"waits for {needs(ask)}: {cause}")

    def _try_reservation(self, job: Job, at: float) -> str | None:
        if at > self._change.now:
            self.next_reservation = min(at, self.next_reservation)
            return waiting_reason(job.ask)
        shares, blockers = [], []
        for share in job.shares:
            usable, node = self._usable(share.node), self._change.node(share.node)
            if node and node.in_service and not usable:  # it is being greeted, or about to be suspected
                return f"reserved: waits for {node.name} to answer"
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
