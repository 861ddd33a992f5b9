"""A job key's forced command: joins the job, and only then runs what ssh asked for.

A program of its own, copied beside the job's key and run as the job's user. Its arguments are files in the
job's folders: one, unless several nodes share a disk.
"""

from __future__ import annotations

import json
import os
import pwd
import signal
import socket
import sys
from contextlib import suppress
from typing import Any, NoReturn

SOCKET = "join"
PLACE = "place"
REFUSED = 255  # as when ssh itself fails
PR_SET_CHILD_SUBREAPER = 36
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}


def place(port: object) -> str:
    """Tells apart nodes that share a machine."""
    return f"{os.readlink('/proc/self/ns/net')} {port}"


def find_folder(candidates: list[str]) -> str:
    here = place(os.environ.get("SSH_CONNECTION", "").rpartition(" ")[2])

    def likeness(folder: str) -> tuple[bool, ...]:
        with suppress(OSError), open(f"{folder}/{PLACE}") as file:
            return tuple(ours == theirs for ours, theirs in zip(here.split(), file.read().split()))
        return ()

    return max(map(os.path.dirname, candidates), key=likeness)


def ask(folder: str, command: str) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{SOCKET}")
        with suppress(BrokenPipeError):  # it has refused already
            socket.send_fds(agent, [b" "], [0, 1, 2])
            agent.sendall(json.dumps(command).encode() + b"\n")
        answer: dict[str, Any] = json.loads(agent.makefile("rb").readline())
        return answer


def execute(command: str, variables: dict[str, str]) -> NoReturn:
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    shell = pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    name = os.path.basename(shell)
    os.execve(shell, [name, "-c", command] if command else [f"-{name}"], {**os.environ, **variables})


def keep(folder: str, command: str, outcome: int) -> None:
    """Stays as the parent of all that the command leaves behind: without cgroups, that is what holds it."""
    import ctypes  # not for the agent, which imports this file's constants

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    answer = ask(folder, command)
    if "variables" not in answer:
        if "error" in answer:
            print(f"corral: {answer['error']}", file=sys.stderr, flush=True)
        os.write(outcome, bytes([answer.get("exit_status", REFUSED)]))
        return
    child = os.fork()
    if not child:
        execute(command, answer["variables"])
    os.closerange(0, 3)
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child:
                code = os.waitstatus_to_exitcode(status)
                with suppress(BrokenPipeError):
                    os.write(outcome, bytes([128 - code if code < 0 else code]))


def main() -> None:
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_IGN)
    outcome, writer = os.pipe()
    if os.fork():
        os.close(writer)
        status = os.read(outcome, 1)
        os._exit(status[0] if status else 128 + signal.SIGKILL)
    try:
        keep(find_folder(sys.argv[1:]), os.environ.pop("SSH_ORIGINAL_COMMAND", ""), writer)
    except (OSError, ValueError, KeyError) as error:
        print(f"corral: cannot enter the job on this node: {error}", file=sys.stderr, flush=True)
        os.write(writer, bytes([REFUSED]))


if __name__ == "__main__":
    main()
