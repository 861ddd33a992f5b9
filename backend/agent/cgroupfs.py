"""The files of cgroups, of either version. A cgroup may vanish at any moment."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from .procfs import read_file

UNIFIED = ""  # stands for the v2 hierarchy among the names of v1's controllers


class Mount(NamedTuple):
    controllers: list[str]  # with the mount's other options
    shown: str  # the cgroup at its top: a container is shown only a part of the hierarchy
    point: str


def mounts(mountinfo: str = "/proc/self/mountinfo") -> list[Mount]:
    found = []
    for line in read(mountinfo).splitlines():
        before, _, after = line.partition(" - ")
        kind, options = after.split(" ")[0], after.split(" ")[-1]
        if kind in ("cgroup", "cgroup2"):
            shown, point = before.split(" ")[3:5]
            found.append(Mount([UNIFIED] if kind == "cgroup2" else options.split(","), shown, point))
    return found


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def read(path: str) -> str:
    """Empty if the file has gone."""
    return os.fsdecode(read_file(path) or b"").strip()


def read_keys(path: str) -> dict[str, int]:
    words = read(path).split()
    return dict(zip(words[::2], map(int, words[1::2])))


def subtree(path: str) -> list[str]:
    """The cgroups at and beneath `path`, parents first."""
    found = []
    waiting = [path]
    while waiting:
        folder = waiting.pop()
        with suppress(OSError):
            if os.stat(folder).st_nlink > 2:  # listing a cgroup's many files costs more than this
                with os.scandir(folder) as entries:
                    waiting += [entry.path for entry in entries if entry.is_dir()]
            found.append(folder)
    return found


def leaves(path: str) -> list[str]:
    folders = subtree(path)
    parents = {folder.rpartition("/")[0] for folder in folders}
    return [folder for folder in folders if folder not in parents]


def pids_beneath(path: str) -> list[int]:
    return pids_in(subtree(path))


def pids_in(cgroups: list[str]) -> list[int]:
    pids = {int(pid) for folder in cgroups for pid in (read_file(f"{folder}/cgroup.procs") or b"").split()}
    return sorted(pids - {0})  # 0 stands for a process of another PID namespace
