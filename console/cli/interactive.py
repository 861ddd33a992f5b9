"""Joins this terminal to an interactive job's."""

import asyncio
import os
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, suppress

from backend.api.aclient import AsyncClient
from backend.api.jobs import ActOnJobs, Attach, Input, JobAction, ShowJob, Submit, WaitForJob
from backend.api.wire import ServerAway
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import QUEUED, JobState
from console.cli.terminal import complain, note

END_OF_FILE = b"\x04"
RECONNECT_SECONDS = 60


def run_interactively(submission: Submit) -> int:
    """The job's exit status."""
    try:
        return asyncio.run(_session(Home.find(), submission))
    except asyncio.CancelledError:
        return 128 + signal.SIGHUP


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0) if os.isatty(0) else (0, 0)
    return rows or 24, columns or 80


class _Keyboard:
    """Stdin and changes of size. It outlives a connection, so no key is lost to a reconnection."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._inputs = asyncio.Queue[Input]()
        self._room = threading.Semaphore(16)
        # A thread, because stdin may be a plain file, which cannot be polled.
        self._reader = threading.Thread(target=self._read, daemon=True)

    async def inputs(self) -> AsyncIterator[Input]:
        if self._reader.ident is None:
            self._reader.start()
            self._loop.add_signal_handler(
                signal.SIGWINCH, lambda: self._inputs.put_nowait(Input(size=_size()))
            )
        yield Input(size=_size())
        while True:
            if (typed := await self._inputs.get()).data:
                self._room.release()
            yield typed

    def _read(self) -> None:
        with suppress(OSError, RuntimeError):
            while self._room.acquire() and (data := os.read(0, 4096)):
                self._loop.call_soon_threadsafe(self._inputs.put_nowait, Input(data=data))
            # The first ends an unfinished line, the second the input.
            self._loop.call_soon_threadsafe(self._inputs.put_nowait, Input(data=END_OF_FILE * 2))


async def _session(home: Home, submission: Submit) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGHUP, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    client, keyboard = await AsyncClient.connect(home), _Keyboard()
    job = await client.call(submission)
    try:
        while True:
            try:
                await _converse(client, job.id, keyboard)
                job = await client.call(WaitForJob(id=job.id))
                break
            except ServerAway:
                note(f"\nThe server went away; job {job.id} goes on. Reconnecting; Ctrl-C gives up.")
                client = await _reconnect(home)
                note("Reconnected.")
    except BaseException:
        with suppress(CorralError):  # nobody else will attach to it
            await client.call(ActOnJobs(action=JobAction(verb="kill"), ids=[job.id]))
        raise
    if job.state is JobState.ERROR:
        complain(f"job {job.id}: {job.reason}")
        return job.exit_status or 1
    return job.exit_status or 0


async def _reconnect(home: Home) -> AsyncClient:
    deadline = time.monotonic() + RECONNECT_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(0.2)
        with suppress(ServerAway):
            return await AsyncClient.connect(home)
    return await AsyncClient.connect(home)


async def _converse(client: AsyncClient, id: str, keyboard: _Keyboard) -> None:
    """The terminal goes raw once the job runs or writes. Until then, Ctrl-C gives up."""
    raw = asyncio.Event()
    with ExitStack() as restore:

        def go_raw() -> None:
            if not raw.is_set() and os.isatty(0):
                restore.callback(_restore_terminal, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSANOW)
            raw.set()

        async def watch() -> None:
            await _until_started(client, id)
            go_raw()

        async def inputs() -> AsyncIterator[Input]:
            await raw.wait()
            async for typed in keyboard.inputs():
                yield typed

        restore.callback(asyncio.create_task(watch()).cancel)
        async for output in client.stream(Attach(id=id, size=_size()), inputs()):
            go_raw()
            sys.stdout.buffer.write(output.stdout + output.stderr)
            sys.stdout.buffer.flush()


def _restore_terminal(mode: list[int | list[bytes | int]]) -> None:
    with suppress(termios.error):  # it has hung up
        termios.tcsetattr(0, termios.TCSADRAIN, mode)


async def _until_started(client: AsyncClient, id: str) -> None:
    told = ""
    with suppress(CorralError):  # the attachment meets the same error, and reports it
        async with aclosing(client.stream(ShowJob(id=id, follow=True))) as details:
            async for detail in details:
                job = detail.row
                if job.state in QUEUED and job.reason != told:
                    told = job.reason
                    note(f"job {id} is {job.state}: {told}")
                if job.state not in QUEUED and job.state is not JobState.LAUNCHING:
                    return
