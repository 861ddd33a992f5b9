"""Gives each multi-node job its key, and takes it away again."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress

from ..accounts import account_of, name_of
from ..bootstrap import ROOT_STATE, agent_name
from ..commands import run_command
from ..log import log
from ..protocol import JobKey
from ..runtime import Agent, Refusal
from . import files
from .authorized_keys import tag
from .door import Door, Join
from .files import Grant

EDIT_SECONDS = 20  # the home may be on a mount that hangs
ANOTHER_USER = -1
EDITOR = os.path.join(os.path.dirname(__file__), "authorized_keys.py")


class JobKeys:
    def __init__(self, agent: Agent, join: Join, goes_by_ancestry: Callable[[], bool] = bool) -> None:
        self._agent = agent
        self._join = join
        self._goes_by_ancestry = goes_by_ancestry
        self._name = agent_name(agent.cluster, agent.node)
        self._open: dict[str, tuple[str, Door | None]] = {}  # each job's folder and socket
        self._locks: dict[int, threading.Lock] = {}
        agent.on_shutdown(self._remove_shared_base)

    def install(self, job: str, uid: int, gid: int, runs_as: int, key: JobKey) -> dict[str, str]:
        """Returns variables for the job's environment. After a Refusal, `remove` undoes what was done."""
        self.remove(job)
        grant = Grant(job=job, uid=uid, gid=gid, runs_as=runs_as, key=key["public"].split()[1])
        base = self._base(runs_as)
        folder = f"{base}/{self._name}@{job}"
        siblings = f"{base}/{agent_name(self._agent.cluster, '')}"
        self._open[job] = folder, None
        try:
            login = name_of(uid)
            files.write_files(
                folder, grant, key, self._agent.node, login, siblings if self._agent.local else None
            )
            self._open[job] = folder, self._door(folder, grant)
        except OSError as error:
            message = f"cannot write the job's key in {base}: {error.strerror}"
            raise Refusal(message, "CANNOT_WRITE_NODE_FILE") from error
        if problem := self._authorize(grant, key["public"], f"{siblings}*@{job}/{files.entrance(grant)}"):
            self._agent.report(
                "job", _notice(job, f"ssh cannot enter the job on {self._agent.node}: {problem}")
            )
        return files.variables(folder, key)

    def remove(self, job: str) -> None:
        if job not in self._open:
            return
        folder, door = self._open.pop(job)
        if door:
            door.close()
        grant = _read_grant(folder)
        if grant and not self._agent.local and (problem := self._edit(grant, remove=grant["key"])):
            log(f"job {job}: its key, which opens nothing now, stays until the user's next job: {problem}")
        with suppress(OSError):
            for name in sorted(os.listdir(folder), key=files.GRANT.__eq__):
                os.unlink(f"{folder}/{name}")
            os.rmdir(folder)

    def adopt(self, live: Container[str]) -> None:
        """Opens the sockets of live jobs again, and removes the keys that a reboot or a crash left."""
        for base in {self._base(os.geteuid()), self._base(ANOTHER_USER)}:
            for name in os.listdir(base) if os.path.isdir(base) else ():
                owner, _, job = name.partition("@")
                if owner == self._name and job:
                    folder = f"{base}/{name}"
                    grant = _read_grant(folder) if job in live else None
                    self._open[job] = folder, self._door(folder, grant) if grant else None
        for job in [job for job in self._open if job not in live]:
            self.remove(job)

    def _door(self, folder: str, grant: Grant) -> Door:
        # Between local nodes there is no sshd to part a session from the node that opened it.
        detach = self._agent.local and self._goes_by_ancestry()
        return Door(self._agent.loop, folder, grant, self._join, detach)

    def _remove_shared_base(self) -> None:
        with suppress(OSError):
            os.rmdir(self._base(ANOTHER_USER))

    def _base(self, runs_as: int) -> str:
        """On a disk: the record must outlive a reboot, and /run is often mounted noexec. A local agent's
        own folders are out of other users' reach."""
        if self._agent.local and os.geteuid() == 0 and runs_as != 0:
            return ROOT_STATE
        return os.path.dirname(self._agent.state)

    def _authorize(self, grant: Grant, public: str, entrances: str) -> str | None:
        """One line serves every node of a shared home. Where the job is not, it finds nothing to run."""
        if self._agent.local:
            return None
        if not re.fullmatch(r"[\w/.@*:+-]+", entrances):
            return f"the path {entrances} has unusual characters"
        comment = tag(self._agent.cluster, grant["job"], self._agent.node)
        key = " ".join(public.split()[:2])
        return self._edit(grant, add=f'restrict,pty,command="exec /bin/sh {entrances}" {key} {comment}')

    def _edit(self, grant: Grant, add: str | None = None, remove: str | None = None) -> str | None:
        """Returns what went wrong, if anything did."""
        account = account_of(grant["uid"])
        if not account:
            return f"uid {grant['uid']} has no account"
        path = os.path.join(account.pw_dir, ".ssh", "authorized_keys")
        edit = {
            "path": path,
            "add": add,
            "remove": remove,
            "uid": grant["uid"],
            "gid": grant["gid"],
            "groups": os.getgrouplist(account.pw_name, grant["gid"]),
            "cluster": self._agent.cluster,
            "node": self._agent.node,
        }
        with self._locks.setdefault(grant["uid"], threading.Lock()):  # so that `live` holds until it is used
            request = json.dumps({**edit, "live": list(self._open)}).encode()
            try:
                finished = run_command([sys.executable, "-IS", EDITOR], EDIT_SECONDS, stdin=request)
            except OSError as error:
                return str(error)
        if finished.timed_out:
            return f"{path} could not be edited in {EDIT_SECONDS} s"
        return (
            None if finished.exit_status == 0 else finished.text.rpartition("\n")[2] or "the edit was killed"
        )


def _notice(job: str, message: str) -> dict[str, object]:
    return {"job": job, "what": "notice", "event": "JOB_KEY_ERROR", "message": message, "exit_status": None}


def _read_grant(folder: str) -> Grant | None:
    with suppress(OSError, ValueError), open(f"{folder}/{files.GRANT}") as file:
        grant: Grant = json.load(file)
        return grant
    return None
