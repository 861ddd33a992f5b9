"""A job's join socket. It does one thing, for the job's own user only: it puts the caller into the job."""

from __future__ import annotations

import json
import os
import pwd
import socket
import struct
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from .. import procfs
from ..bootstrap import SYSTEM_PATH, short_path
from ..loop import Loop, guarded
from ..runtime import Refusal
from .enter import REFUSED, SOCKET
from .files import ENTER, Grant, interpreter

REQUEST_SECONDS = 10
MAX_REQUEST = 1 << 20

Join = Callable[[str, int], dict[str, str]]


class Door:
    def __init__(self, loop: Loop, folder: str, grant: Grant, join: Join, detach: bool) -> None:
        self._detach = detach
        self._loop, self._folder, self._grant, self._join = loop, folder, grant, join
        self._listener = socket.socket(socket.AF_UNIX)
        with ExitStack() as stack:
            folder_fd = os.open(folder, os.O_PATH)
            stack.callback(os.close, folder_fd)
            address = short_path(folder_fd, SOCKET)
            with suppress(FileNotFoundError):
                os.unlink(address)
            self._listener.bind(address)
            os.chmod(address, 0o666)
        self._listener.listen(128)
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        self._loop.call_soon(self._listener.close)  # there, so that it is not closed during `accept`

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            caller, _ = self._listener.accept()
            pid, uid, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid in (self._grant["uid"], self._grant["runs_as"]):
                # Not a worker that is used again, since it may take another keyring.
                threading.Thread(target=guarded, args=(self._serve, caller, pid, uid), daemon=True).start()
            else:
                with caller, suppress(OSError):
                    caller.send(
                        _line({"error": f"job {self._grant['job']} is not yours"}), socket.MSG_DONTWAIT
                    )

    def _serve(self, caller: socket.socket, pid: int, uid: int) -> None:
        with caller, ExitStack() as stack, suppress(OSError, ValueError):
            caller.settimeout(REQUEST_SECONDS)
            _, stdio, _, _ = socket.recv_fds(caller, 1, 3)
            for fd in stdio:
                stack.callback(os.close, fd)
            command = json.loads(stack.enter_context(caller.makefile("rb")).readline(MAX_REQUEST))
            if len(stdio) != 3 or not isinstance(command, str):
                return
            try:
                if uid != self._grant["runs_as"]:
                    answer: dict[str, object] = {"exit_status": self._run_as_temporary_user(command, stdio)}
                elif self._detach and not _was_run_from_here(pid):
                    answer = {"exit_status": self._run_detached(pid, uid, command, stdio)}
                else:
                    answer = {"variables": self._admit(pid, uid)}
            except Refusal as refusal:
                answer = {"error": refusal.message}
            caller.sendall(_line(answer))

    def _admit(self, pid: int, uid: int) -> dict[str, str]:
        _must_belong_to(f"/proc/{pid}", uid)
        return self._join(self._grant["job"], pid)

    def _run_as_temporary_user(self, command: str, stdio: list[int]) -> int:
        """sshd lets no temporary user in, since the home is not theirs. So the submitter logs in."""
        return self._run_again(command, stdio, {"PATH": SYSTEM_PATH, "HOME": self._account().pw_dir}, None)

    def _run_detached(self, pid: int, uid: int, command: str, stdio: list[int]) -> int:
        """With the caller's environment and directory, but not as its descendant."""
        with ExitStack() as stack:
            process = os.open(f"/proc/{pid}", os.O_PATH)  # names this process for good
            stack.callback(os.close, process)
            path = f"/proc/{os.getpid()}/fd/{process}"
            _must_belong_to(path, uid)
            entries = os.fsdecode(procfs.read_file(f"{path}/environ") or b"").split("\0")
            pairs = (entry.partition("=") for entry in entries)
            environment = {name: value for name, _, value in pairs if name}
            return self._run_again(command, stdio, environment, f"{path}/cwd")

    def _run_again(self, command: str, stdio: list[int], environment: dict[str, str], cwd: str | None) -> int:
        """Runs the forced command from here, as the job's user, who then joins like any other."""
        from ..jobs.keeper import leave_keyring  # it loads ctypes

        account, gid = self._account(), self._grant["gid"]
        groups = os.getgrouplist(account.pw_name, gid)
        user: dict[str, Any] = {"user": account.pw_uid, "group": gid, "extra_groups": groups}
        program = f"{self._folder}/{ENTER}"
        leave_keyring()
        status = subprocess.call(
            [interpreter(), "-IS", program, program],
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            env={**environment, "SSH_ORIGINAL_COMMAND": command},
            cwd=cwd,
            start_new_session=True,
            **(user if os.geteuid() == 0 else {}),
        )
        return status if status >= 0 else REFUSED

    def _account(self) -> pwd.struct_passwd:
        try:
            return pwd.getpwuid(self._grant["runs_as"])
        except KeyError:
            raise Refusal("the job's user has no account on this node") from None


def _must_belong_to(process: str, uid: int) -> None:
    """The caller may have passed the connection on and died, and its pid gone to somebody else."""
    if procfs.number_after(procfs.read_file(f"{process}/status") or b"", b"\nUid:") != uid:
        raise Refusal("the session has gone")


def _was_run_from_here(pid: int) -> bool:
    """The forced command forks once before it calls."""
    caller = procfs.read_process(pid)
    parent = procfs.read_process(caller.ppid) if caller else None
    return parent is not None and parent.ppid == os.getpid()


def _line(answer: dict[str, object]) -> bytes:
    return json.dumps(answer).encode() + b"\n"
