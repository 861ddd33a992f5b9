"""What the two cgroup drivers share: the tree ROOT/uid_U/job_J/step_S/task_T, and its cpusets."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from .. import procfs
from ..cgroupfs import pids_beneath, read, subtree, write
from ..units import parse_cpu_list
from .base import Driver, Entry, Group
from .processes import set_affinity

_EXITING = 0x4  # PF_EXITING: such a process shows in the root cgroup


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers))))


def _remove_each(parents_first: list[str]) -> None:
    for cgroup in reversed(parents_first):
        with suppress(FileNotFoundError):
            os.rmdir(cgroup)


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Cgroup(Group):
    _ENTRY_FILE: str

    def __init__(self, name: str, parent: Cgroup | None, driver: CgroupDriver, path: str) -> None:
        super().__init__(name, parent)
        self.driver = driver
        self.path = path  # from the driver's roots
        self.paths = {controller: f"{root}/{path}" for controller, root in driver.roots.items()}
        self.folders = list(dict.fromkeys(self.paths.values()))
        self.members = self.paths["freezer"]
        self._expected: dict[str, str] = {}  # file contents by path

    def child(self, name: str) -> Group:
        return self.children.get(name) or type(self)(name, self, self.driver, f"{self.path}/{name}")

    def create(self) -> None:
        try:
            if self.parent is None:
                self.driver.enter_user(self, self.cpus, self.mems)
            for folder in self.folders:
                with suppress(FileExistsError):
                    os.mkdir(folder)
            if not self.name.startswith("task_"):
                self.driver.open_to_children(self.path)
            if self.parent is None or self.cpus != self.parent.cpus:
                self.driver.write_cpuset(self.path, self.cpus, self.mems)
        except OSError:
            with suppress(OSError):
                self.remove()
            raise

    def entry(self) -> Entry:
        files = [f"{folder}/{self._ENTRY_FILE}" for folder in self.folders]
        return Entry(files, None if "cpuset" in self.paths else self.cpus)

    def admit(self, pid: int) -> None:
        for folder in self.folders:
            write(f"{folder}/cgroup.procs", pid)
        if "cpuset" not in self.paths:
            set_affinity(pid, self.cpus)

    def pids(self) -> list[int]:
        return pids_beneath(self.members)

    def place(self, cpus: list[int], mems: list[int], narrower: dict[str, list[int]]) -> None:
        plan = [(group, its) for group, its in self._placement(cpus, narrower) if isinstance(group, Cgroup)]
        # A child's set must lie within its parent's at every moment: widen downwards, narrow upwards.
        self.driver.enter_user(self, self.cpus + cpus, self.mems + mems)
        for group, its_cpus in plan:
            if mems != self.mems:
                group._let_pages_follow()
            self.driver.write_cpuset(group.path, group.cpus + its_cpus, group.mems + mems)
        for group, its_cpus in reversed(plan):
            self.driver.write_cpuset(group.path, its_cpus, mems)
            group.cpus, group.mems = its_cpus, mems
            if "cpuset" not in self.paths and not group.children:
                for pid in group.pids():
                    set_affinity(pid, its_cpus)
        self.driver.enter_user(self, cpus, mems)

    def signal(self, number: int) -> None:
        signal_each(self.pids(), number)

    def remove(self) -> None:
        # The hierarchy by which a leftover is found goes last.
        self._remove_from(sorted(self.folders, key=self.members.__eq__))
        super().remove()
        if self.parent is None:
            self.driver.leave_user(self)

    def drift(self) -> list[str]:
        found = []
        if "cpuset" in self.paths:
            cpus = read(f"{self.paths['cpuset']}/{self.driver.EFFECTIVE_CPUS}")
            if set(parse_cpu_list(cpus)) != set(self.cpus):
                now = f"are now {cpus}" if cpus else "are no longer confined"
                found.append(f"its CPUs were {_listed(self.cpus)} and {now}")
        for path, expected in list(self._expected.items()):
            actual = read(path)
            if actual != expected:
                now = f"is now {actual}" if actual else "has gone"
                found.append(f"{os.path.basename(path)} was {expected} and {now}")
        return found

    def contains(self, pid: int) -> bool:
        process = procfs.read_process(pid)
        lines = read(f"/proc/{pid}/cgroup").splitlines()
        inside = sum(f"/{self.path}/" in line + "/" for line in lines)
        leaving = process is None or process.flags & _EXITING
        return bool(leaving) or not lines or inside >= len(self.folders)

    def _remove_from(self, folders: list[str]) -> None:
        known = [group.path[len(self.path) :] for group in self.walk() if isinstance(group, Cgroup)]
        for folder in filter(os.path.isdir, folders):
            try:
                _remove_each([folder + beneath for beneath in known])
            except OSError:  # listing costs as much as removing, so it is kept for cgroups that others made
                _remove_each(subtree(folder))

    def _set(self, path: str, value: object) -> None:
        """Writes a setting, and remembers how the kernel shows it."""
        write(path, value)
        self._expected[path] = read(path)

    def _let_pages_follow(self) -> None:
        pass


class CgroupDriver(Driver):
    EFFECTIVE_CPUS: str
    EFFECTIVE_MEMS: str
    _GROUP: type[Cgroup]

    def __init__(self, roots: dict[str, str]) -> None:
        self.roots = roots  # the agent's subtree, by controller
        self._folders = list(dict.fromkeys(roots.values()))
        self._lock = threading.Lock()  # between making and removing users' cgroups
        self._users: dict[str, dict[str, tuple[list[int], list[int]]]] = {}  # each job's cpus and mems
        self._covered: dict[str, tuple[set[int], set[int]]] = {}

    def open_to_children(self, path: str) -> None:
        pass

    def cpus(self) -> set[int]:
        if "cpuset" not in self.roots:
            return os.sched_getaffinity(0)
        return set(parse_cpu_list(read(f"{self.roots['cpuset']}/{self.EFFECTIVE_CPUS}")))

    def usable_mems(self, wanted: list[int]) -> list[int]:
        if "cpuset" not in self.roots:
            return wanted
        allowed = parse_cpu_list(read(f"{self.roots['cpuset']}/{self.EFFECTIVE_MEMS}"))
        return [node for node in wanted if node in allowed] or allowed

    def job(self, job: str, uid: int) -> Group:
        return self._GROUP(f"job_{job}", None, self, f"uid_{uid}/job_{job}")

    def existing(self) -> dict[str, int]:
        found = {}
        with self._lock:
            for root in self._folders:
                for user in _named(root, "uid_"):
                    found.update(dict.fromkeys(_named(f"{root}/uid_{user}", "job_"), int(user)))
        return found

    def close(self) -> None:
        with self._lock:
            for root in self._folders:
                for folder in [f"{root}/uid_{user}" for user in _named(root, "uid_")] + [root]:
                    with suppress(OSError):
                        os.rmdir(folder)

    def write_cpuset(self, path: str, cpus: Iterable[int], mems: Iterable[int]) -> None:
        if "cpuset" in self.roots:
            folder = f"{self.roots['cpuset']}/{path}"
            write(f"{folder}/cpuset.cpus", _listed(cpus))
            if mems:
                write(f"{folder}/cpuset.mems", _listed(mems))

    def enter_user(self, job: Cgroup, cpus: list[int], mems: list[int]) -> None:
        """Makes the user's cgroup if need be, with a cpuset that covers all their jobs."""
        user = os.path.dirname(job.path)
        with self._lock:
            if user not in self._users:
                for root in self._folders:
                    with suppress(FileExistsError):
                        os.mkdir(f"{root}/{user}")
                self.open_to_children(user)
                self._users[user] = self._cpusets_in(user)
            self._users[user][job.name] = (cpus, mems)
            self._cover(user)

    def leave_user(self, job: Cgroup) -> None:
        user = os.path.dirname(job.path)
        with self._lock:
            jobs = self._users[user] if user in self._users else self._cpusets_in(user)
            jobs.pop(job.name, None)
            with suppress(OSError):  # a cpuset left too wide harms nobody
                if jobs:
                    self._users[user] = jobs
                    self._cover(user)
                    return
            if not jobs:
                self._users.pop(user, None)
                self._covered.pop(user, None)
                for root in self._folders:
                    with suppress(OSError):
                        os.rmdir(f"{root}/{user}")

    def _cover(self, user: str) -> None:
        jobs = self._users[user].values()
        cover = {cpu for cpus, _ in jobs for cpu in cpus}, {mem for _, mems in jobs for mem in mems}
        if cover != self._covered.get(user):
            self._covered.pop(user, None)
            self.write_cpuset(user, *cover)
            self._covered[user] = cover

    def _cpusets_in(self, user: str) -> dict[str, tuple[list[int], list[int]]]:
        """Those of the jobs that an earlier agent made."""
        folder = f"{self.roots.get('cpuset', self.roots['freezer'])}/{user}"
        return {
            f"job_{job}": (
                parse_cpu_list(read(f"{folder}/job_{job}/cpuset.cpus")),
                parse_cpu_list(read(f"{folder}/job_{job}/cpuset.mems")),
            )
            for job in _named(folder, "job_")
        }


def _named(folder: str, prefix: str) -> list[str]:
    """What follows `prefix` in the names of a cgroup's children."""
    try:
        return [name[len(prefix) :] for name in os.listdir(folder) if name.startswith(prefix)]
    except FileNotFoundError:
        return []
