"""A job's join socket. It does one thing, for the job's own user only: it puts the caller into the job."""

from __future__ import annotations

import json
import os
import pwd
import socket
import struct
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .. import procfs
from ..bootstrap import SYSTEM_PATH, short_path
from ..loop import Loop
from ..runtime import Refusal
from .enter import REFUSED, SOCKET
from .files import ENTER, Grant, interpreter

REQUEST_SECONDS = 10
MAX_REQUEST = 1 << 20

Join = Callable[[str, int], dict[str, str]]


class Door:
    def __init__(self, loop: Loop, folder: str, grant: Grant, join: Join) -> None:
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
                self._loop.in_thread(self._serve, caller, pid, uid)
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
                if uid == self._grant["runs_as"]:
                    answer: dict[str, object] = {"variables": self._admit(pid, uid)}
                else:
                    answer = {"exit_status": self._run_as_temporary_user(command, stdio)}
            except Refusal as refusal:
                answer = {"error": refusal.message}
            caller.sendall(_line(answer))

    def _admit(self, pid: int, uid: int) -> dict[str, str]:
        """The caller may have passed the connection on and died, and its pid gone to somebody else."""
        if procfs.number_after(procfs.read_file(f"/proc/{pid}/status") or b"", b"\nUid:") != uid:
            raise Refusal("the session has gone")
        return self._join(self._grant["job"], pid)

    def _run_as_temporary_user(self, command: str, stdio: list[int]) -> int:
        """sshd lets no temporary user in, since the home is not theirs. So the submitter logs in, and the
        forced command is run again from here, as the temporary user, who then joins like any other."""
        try:
            account = pwd.getpwuid(self._grant["runs_as"])
        except KeyError:
            raise Refusal("the job's temporary user has gone") from None
        program = f"{self._folder}/{ENTER}"
        status = subprocess.call(
            [interpreter(), "-IS", program, program],
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            env={"PATH": SYSTEM_PATH, "HOME": account.pw_dir, "SSH_ORIGINAL_COMMAND": command},
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            start_new_session=True,
        )
        return status if status >= 0 else REFUSED


def _line(answer: dict[str, object]) -> bytes:
    return json.dumps(answer).encode() + b"\n"
