"""Accounts that last as long as a job.

An account's name and comment say which cluster and job it was made for, so there is no other record to
lose in a crash. Agents that share a machine share the account, and the last to let go removes it.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .accounts import account_of
from .commands import run_command
from .log import log
from .runtime import Refusal

HOLDS = "/run/corral-temp-users"  # a file for each agent that uses an account; a reboot empties it
SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", "/dev/mqueue")
TIMEOUT = 30
_TOOLS = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class TempUsers:
    def __init__(self, cluster: str, node: str) -> None:
        self._comment = f"corral temporary user {cluster}"
        self._holder = f"{cluster}@{node}"

    def create(self, job: str, uid: int, submitter_uid: int, gid: int) -> str:
        if os.geteuid():
            raise Refusal("a temporary user needs an agent that runs as root")
        submitter = account_of(submitter_uid)
        if submitter is None:
            raise Refusal(f"the submitter (uid {submitter_uid}) has no account on this node")
        name = f"corral-{uid}-{job}"
        with _locked():
            existing = account_of(uid)
            if existing and (existing.pw_name, existing.pw_gecos) != (name, self._comment):
                raise Refusal(f"uid {uid} belongs to {existing.pw_name}; give jobs.temp_uids an unused range")
            if not existing:
                # "*" is no password, without the lock that would make sshd refuse the job's key.
                _must_run(
                    *("useradd", "--system", "--no-create-home", "--no-user-group", "--no-log-init"),
                    *("--uid", str(uid), "--gid", str(gid), "--password", "*", "--comment", self._comment),
                    *("--home-dir", submitter.pw_dir, "--shell", submitter.pw_shell, name),
                )
            with open(self._hold(name), "w"):
                pass
        return name

    def remove(self, job: str) -> None:
        for name, uid, its_job in self._accounts():
            if its_job == job:
                self._let_go(name, uid)

    def prune(self, live_jobs: set[str]) -> None:
        """Removes what a reboot or a crash left."""
        for name, uid, job in self._accounts():
            if job not in live_jobs:
                try:
                    self._let_go(name, uid)
                except Refusal as error:
                    log(f"cannot remove {name}: {error}")

    def _hold(self, name: str) -> str:
        return f"{HOLDS}/{name}@{self._holder}"

    def _accounts(self) -> list[tuple[str, int, str]]:
        """From the local file alone: listing a directory service can take minutes."""
        if os.geteuid():
            return []
        ours = rf"^(corral-(\d+)-([^:\n]+)):[^:]*:\2:\d+:{re.escape(self._comment)}:"
        with open("/etc/passwd", errors="replace") as file:
            return [(name, int(uid), job) for name, uid, job in re.findall(ours, file.read(), re.MULTILINE)]

    def _let_go(self, name: str, uid: int) -> None:
        with _locked():
            with suppress(FileNotFoundError):
                os.unlink(self._hold(name))
            still_used = any(hold.startswith(name + "@") for hold in os.listdir(HOLDS))
            if still_used or all(name != account[0] for account in self._accounts()):
                return
            # Something may have been started for it outside the job, by cron or systemd.
            _run("/bin/sh", "-c", "kill -9 -1", user=uid)
            _remove_ipc_objects(uid)
            for folder in filter(os.path.isdir, SCRATCH):
                # Fails, rightly, on a folder that holds somebody else's file.
                _run("find", folder + "/.", "-xdev", "-mindepth", "1", "-uid", str(uid), "-delete")
            _must_run("userdel", "--force", name)


def _remove_ipc_objects(uid: int) -> None:
    """Goes by the creator, since the owner of an object can be changed."""
    for table, option in (("msg", "-q"), ("shm", "-m"), ("sem", "-s")):
        with suppress(FileNotFoundError), open(f"/proc/sysvipc/{table}") as file:
            header, *rows = (line.split() for line in file)
            creator = header.index("cuid")
            options = [word for row in rows if row[creator] == str(uid) for word in (option, row[1])]
            if options:
                _run("ipcrm", *options)


def _run(*command: str, **popen: Any) -> str | None:
    """What went wrong, if anything."""
    finished = run_command(command, TIMEOUT, environment=_TOOLS, cwd="/", **popen)
    return None if finished.exit_status == 0 else finished.text or f"{command[0]} did not finish"


def _must_run(*command: str) -> None:
    problem = _run(*command)
    if problem:
        raise Refusal(problem)


@contextmanager
def _locked() -> Iterator[None]:
    """Excludes every agent of the machine. The folder is the lock, and goes when it is empty."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(HOLDS, 0o700)
        try:
            fd = os.open(HOLDS, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            continue
        fcntl.flock(fd, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(fd), os.stat(HOLDS)):
                break
        os.close(fd)
    try:
        yield
    finally:
        with suppress(OSError):
            os.rmdir(HOLDS)
        os.close(fd)
