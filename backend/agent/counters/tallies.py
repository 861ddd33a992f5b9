"""Sums over a changing set of processes, for whatever no cgroup counts."""

from __future__ import annotations

import time
from typing import NamedTuple

from .. import procfs
from ..procfs import PAGE, Process, Resident

Table = dict[int, Process]
Identity = tuple[int, int]

_MEASURING_SHARE = 0.01  # of a core, at most, for page-table walks that no limit calls for
_NOTHING = Resident(0, 0, 0)


def virtual_size(table: Table) -> int:
    """An address space that forks share counts once: a fork adds only what it has beyond its parent's."""
    total = 0
    eldest: dict[int, list[Process]] = {}  # of each address space
    for p in table.values():
        parent = table.get(p.ppid)
        if parent and p.is_fork and p.stack and p.stack == parent.stack:
            total += max(0, p.vsize - parent.vsize)
        elif not p.borrows_memory_of(parent):
            total += p.vsize
            if p.stack:
                eldest.setdefault(p.stack, []).append(p)
    for kin in eldest.values():
        # Forks whose parent has gone. Where addresses are not random, strangers have the same stack too.
        if len(kin) > 1:
            total -= min(p.vsize for p in kin) * min(len(kin) - 1, sum(p.is_fork for p in kin))
    return total


class _Inherited:
    """A counter that passes to the parent when a process is reaped, kept even if nobody of ours reaps it."""

    def __init__(self) -> None:
        self._last: dict[Identity, tuple[int, int]] = {}
        self._departed = 0
        self._unclaimed = 0
        self.total = 0

    def update(self, now: dict[Identity, tuple[int, int]]) -> None:
        """`now` has each process's own count and that of the children it has reaped."""
        last = self._last
        lost = sum(sum(last[identity]) for identity in last.keys() - now.keys())
        gained = sum(reaped - last.get(identity, (0, 0))[1] for identity, (_, reaped) in now.items())
        # A child reaped during the walk is missed at once, and found in its parent a walk later.
        claimed = min(self._unclaimed, max(0, gained - lost))
        self._unclaimed = max(0, lost - gained)
        self._departed += self._unclaimed - claimed
        self._last = now
        self.total = max(self.total, self._departed + sum(map(sum, now.values())))


class WorkTally:
    """CPU ticks and major faults, those of processes that have exited included."""

    def __init__(self) -> None:
        self.user, self.system, self.faults = _Inherited(), _Inherited(), _Inherited()

    def update(self, table: Table, reapers: Table) -> None:
        members = [*table.values(), *(p._replace(user=0, system=0, major_faults=0) for p in reapers.values())]
        self.user.update({p.identity: (p.user, p.child_user) for p in members})
        self.system.update({p.identity: (p.system, p.child_system) for p in members})
        self.faults.update({p.identity: (p.major_faults, p.child_major_faults) for p in members})


class DiskTally:
    """Bytes read and written. The kernel does not show a process's own apart from its children's."""

    def __init__(self) -> None:
        self._last: dict[Identity, tuple[tuple[int, ...], tuple[int, int]]] = {}
        self._sums = (0, 0)
        self.read = self.written = 0

    def update(self, table: Table) -> None:
        now = {}
        for p in table.values():
            activity = (p.user + p.system, p.child_user + p.child_system, p.minor_faults, p.state != "S")
            known = self._last.get(p.identity)
            # In a large job, a sleeper whose counters stand still is not worth another file.
            if known and known[0] == activity and p.state == "S" and len(table) > 16:
                now[p.identity] = known
            else:
                now[p.identity] = activity, procfs.read_io(p.pid) or (known[1] if known else (0, 0))
        read, written = (sum(counts[side] for _, counts in now.values()) for side in (0, 1))
        self.read += max(0, read - self._sums[0])
        self.written += max(0, written - self._sums[1])
        self._last, self._sums = now, (read, written)


class _Measured(NamedTuple):
    share: int
    resident: int
    faults: int


class MemoryTally:
    """Anonymous and shared memory, with pages that several processes map counted once.

    Resident sizes are cheap but count shared pages in each process; proportional shares are right but
    slow. So shares are measured now and then, and carried forward by the change in resident size.
    """

    def __init__(self) -> None:
        self._members: dict[Identity, tuple[Process, Resident]] = {}
        self._measured: dict[Identity, _Measured] = {}
        self._changed = False
        self._next_measure = 0.0

    def update(self, table: Table) -> None:
        members = {}
        for p in table.values():
            if p.dead or p.borrows_memory_of(table.get(p.ppid)):
                continue
            known = self._members.get(p.identity)
            if known and (known[0].rss, known[0].minor_faults) == (p.rss, p.minor_faults):
                members[p.identity] = p, known[1]
            else:
                members[p.identity] = p, procfs.read_resident(p) or _NOTHING
                self._changed = True
        self._changed |= len(members) != len(self._members)
        self._members = members

    @property
    def swap(self) -> int:
        return sum(resident.swap for _, resident in self._members.values())

    def estimate(self) -> int:
        """Errs low between measurements."""
        if len(self._members) <= 1 or (self._changed and time.monotonic() >= self._next_measure):
            return self.measure()
        total = 0
        for identity, (process, resident) in self._members.items():
            was = self._measured.get(identity)
            if was:
                total += max(0, was.share + resident.memory - was.resident)
            else:  # of a new process, only what it faulted in is surely its own
                total += min(resident.memory, process.minor_faults * PAGE)
        return total

    def ceiling(self) -> int:
        """What the truth cannot exceed: a page is added by growing, or by a fault that copies one."""
        residents = sum(resident.memory for _, resident in self._members.values())
        total = sum(was.share for was in self._measured.values())
        for identity, (process, resident) in self._members.items():
            was = self._measured.get(identity)
            if was:
                total += max(0, resident.memory - was.resident) + (process.minor_faults - was.faults) * PAGE
            else:
                total += resident.memory
        return min(total, residents)

    def measure(self) -> int:
        began = time.thread_time()
        members = self._members
        if len(members) <= 1:
            shares = {identity: resident.memory for identity, (_, resident) in members.items()}
        else:
            shares = self._read_shares()
        self._measured = {
            identity: _Measured(shares[identity], resident.memory, process.minor_faults)
            for identity, (process, resident) in members.items()
            if identity in shares
        }
        self._changed = len(shares) < len(members)
        self._next_measure = time.monotonic() + (time.thread_time() - began) / _MEASURING_SHARE
        return sum(shares.values())

    def _read_shares(self) -> dict[Identity, int]:
        shares = {}
        for identity, (process, resident) in self._members.items():
            share = procfs.read_share(process, resident)
            # Where its page tables are closed to us, count what it has faulted in itself.
            shares[identity] = min(resident.memory, process.minor_faults * PAGE if share is None else share)
        # Pages let go during the walk were counted again in the shares of those that kept them.
        for identity, (process, resident) in self._members.items():
            after = procfs.read_resident(process) or _NOTHING
            if resident.memory - after.memory > resident.memory // 50:
                del shares[identity]
        return shares
