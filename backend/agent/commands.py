"""Runs commands that may hang, fork or flood: hooks, checks, healing steps and `node exec`."""

from __future__ import annotations

import binascii
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .runtime import Agent, Call, Refusal
from .syscalls import memory_file

KEPT_OUTPUT = 64 << 10
DYING_SECONDS = 2.0
POLL_MILLISECONDS = 50


class Finished(NamedTuple):
    exit_status: int | None  # 128+N after signal N; None if it timed out
    timed_out: bool
    output: bytes  # the end of its standard output and error
    survivor: subprocess.Popen[bytes] | None = None  # stuck in the kernel, where SIGKILL does not reach

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").strip()


def run_command(
    command: str | Sequence[str],
    timeout: float | None,
    *,
    stdin: bytes = b"",
    environment: Mapping[str, str] | None = None,
    on_output: Callable[[bytes], object] | None = None,
    on_start: Callable[[Callable[[], None]], object] | None = None,
    **popen: Any,
) -> Finished:
    """A string goes to `sh -c`. `environment` is added to the agent's. `on_start` is given a way to kill it.

    A time-out kills the whole process group. What a command that ends by itself leaves in the background
    (a daemon that it restarted, say) is neither killed nor waited for.
    """
    source = memory_file("stdin")  # a file, so that a command which does not read it blocks nobody
    try:
        os.pwrite(source, stdin, 0)
        process = subprocess.Popen(
            ["/bin/sh", "-c", command] if isinstance(command, str) else command,
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={**os.environ, **environment} if environment else None,
            start_new_session=True,
            **popen,
        )
    except (FileNotFoundError, PermissionError) as error:
        message = f"{error.filename}: {error.strerror}\n".encode(errors="replace")
        if on_output:
            on_output(message)
        return Finished(127 if isinstance(error, FileNotFoundError) else 126, False, message)
    finally:
        os.close(source)
    return _Running(process, on_output).finish(timeout, on_start)


class _Running:
    def __init__(self, process: subprocess.Popen[bytes], on_output: Callable[[bytes], object] | None) -> None:
        assert process.stdout
        self._process = process
        self._pipe = process.stdout
        self._on_output = on_output
        self._output = b""
        self._timed_out = False
        self._give_up_at = float("inf")

    def finish(
        self, timeout: float | None, on_start: Callable[[Callable[[], None]], object] | None
    ) -> Finished:
        alarm = threading.Timer(timeout or 0, self._time_out)  # on time even while `on_output` blocks
        alarm.daemon = True
        try:
            if timeout is not None:
                alarm.start()
            if on_start:
                on_start(self._kill)
            self._relay_output()
            while self._alive():
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(DYING_SECONDS)
        finally:
            alarm.cancel()
            self._kill()
            self._pipe.close()
        code = self._process.returncode
        if code is None or self._timed_out:
            return Finished(None, self._timed_out, self._output, self._process if code is None else None)
        return Finished(128 - code if code < 0 else code, False, self._output)

    def _alive(self) -> bool:
        return self._process.poll() is None and time.monotonic() < self._give_up_at

    def _relay_output(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while self._alive():
            if poller.poll(POLL_MILLISECONDS) and not self._relay(32 << 10):
                return
        if poller.poll(0):
            self._relay(1 << 20)  # once: all that a pipe can hold, however much a background child adds

    def _relay(self, size: int) -> bool:
        data = os.read(self._pipe.fileno(), size)
        self._output = (self._output + data)[-KEPT_OUTPUT:]
        if data and self._on_output:
            self._on_output(data)
        return bool(data)

    def _time_out(self) -> None:
        self._timed_out = self._process.poll() is None
        self._kill()

    def _kill(self) -> None:
        if self._process.returncode is None:  # not reaped, so the pid is still its own
            self._give_up_at = min(self._give_up_at, time.monotonic() + DYING_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def serve_commands(agent: Agent) -> None:
    def run(
        call: Call,
        command: str | list[str],
        timeout: float | None = None,
        stdin: str | None = None,
        environment: dict[str, str] | None = None,
    ) -> dict[str, object]:
        """`stdin` is base64, like the chunks. A lost link spares a command that has a time-out, because a
        healing step that restarts the network must run to its end."""

        def kill_on_cancel(kill: Callable[[], None]) -> None:
            call.on_cancel(lambda: None if call.abandoned and timeout is not None else kill())

        try:
            finished = run_command(
                command,
                timeout,
                stdin=binascii.a2b_base64(stdin or ""),
                environment={"CORRAL_NODE": agent.node, **(environment or {})},
                on_output=lambda data: call.send(binascii.b2a_base64(data, newline=False).decode()),
                on_start=kill_on_cancel,
            )
        except (OSError, ValueError) as error:
            raise Refusal(f"cannot run the command: {error}") from error
        return {"exit_status": finished.exit_status, "timed_out": finished.timed_out}

    agent.handle("run", run)
