"""Joins this terminal to an interactive job's."""

import asyncio
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, suppress

from backend.api.aclient import AsyncClient
from backend.api.jobs import ActOnJobs, Attach, Input, JobAction, ShowJob, Submit, WaitForJob
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import QUEUED, JobState
from console.cli.terminal import complain, note

END_OF_FILE = b"\x04"


def run_interactively(submission: Submit) -> int:
    """The job's exit status."""
    try:
        return asyncio.run(_session(submission))
    except asyncio.CancelledError:
        return 128 + signal.SIGHUP


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0) if os.isatty(0) else (0, 0)
    return rows or 24, columns or 80


async def _session(submission: Submit) -> int:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGHUP, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    client = await AsyncClient.connect(Home.find())
    job = await client.call(submission)
    try:
        await _converse(client, job.id)
    except BaseException:
        with suppress(CorralError):  # nobody else can ever attach to it
            await client.call(ActOnJobs(action=JobAction(verb="kill"), ids=[job.id]))
        raise
    job = await client.call(WaitForJob(id=job.id))
    if job.state is JobState.ERROR:
        complain(f"job {job.id}: {job.reason}")
        return job.exit_status or 1
    return job.exit_status or 0


async def _converse(client: AsyncClient, id: str) -> None:
    with ExitStack() as restore:

        async def keys() -> AsyncIterator[Input]:
            await _until_started(client, id)  # until then, Ctrl-C gives up
            if os.isatty(0):
                restore.callback(_restore_terminal, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSANOW)
            async for typed in _typing():
                yield typed

        async for output in client.stream(Attach(id=id, size=_size()), keys()):
            sys.stdout.buffer.write(output.stdout + output.stderr)
            sys.stdout.buffer.flush()


def _restore_terminal(mode: list[int | list[bytes | int]]) -> None:
    with suppress(termios.error):  # it has hung up
        termios.tcsetattr(0, termios.TCSADRAIN, mode)


async def _until_started(client: AsyncClient, id: str) -> None:
    told = ""
    async with aclosing(client.stream(ShowJob(id=id, follow=True))) as details:
        async for detail in details:
            job = detail.row
            if job.state in QUEUED and job.reason != told:
                note(f"job {id} is {job.state}: {(told := job.reason)}")
            if job.state not in QUEUED and job.state is not JobState.LAUNCHING:
                return


async def _typing() -> AsyncIterator[Input]:
    loop = asyncio.get_running_loop()
    inputs = asyncio.Queue[Input]()
    room = threading.Semaphore(16)

    def read() -> None:
        # In a thread: stdin may be a plain file, which cannot be polled.
        with suppress(OSError, RuntimeError):
            while room.acquire() and (data := os.read(0, 4096)):
                loop.call_soon_threadsafe(inputs.put_nowait, Input(data=data))
            # The first ends an unfinished line, the second the input.
            loop.call_soon_threadsafe(inputs.put_nowait, Input(data=END_OF_FILE * 2))

    loop.add_signal_handler(signal.SIGWINCH, lambda: inputs.put_nowait(Input(size=_size())))
    threading.Thread(target=read, daemon=True).start()
    yield Input(size=_size())
    while True:
        yield (typed := await inputs.get())
        if typed.data:
            room.release()
