"""Running a scheduler's commands."""

import asyncio
import os
import re
import shutil
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from backend.clusters.attached.scheduler import Rights
from backend.model.errors import CorralError
from backend.model.text import printable

TIMEOUT = 120.0
_MAX_COMPLAINT = 300


class Finished(NamedTuple):
    status: int
    output: bytes
    errors: str

    @property
    def complaint(self) -> str:
        text = self.errors.strip() or self.output[-2000:].decode(errors="replace").strip()
        return _one_line(text) or f"exit status {self.status}"

    def complaints(self, names: Mapping[str, Iterable[str]]) -> dict[str, str]:
        """By target, given the names by which the scheduler may speak of each."""
        about = {word: line for line in self.errors.splitlines() for word in re.findall(r"[\w+.-]*\w", line)}
        found = {
            target: _one_line(about[alias])
            for target, aliases in names.items()
            for alias in aliases
            if alias in about
        }
        return found if found or not self.status else dict.fromkeys(names, self.complaint)


def _one_line(text: str) -> str:
    return printable(" ".join(text.replace("/!\\", "").split())[:_MAX_COMPLAINT])


def chunks[Item](items: list[Item], size: int) -> list[list[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Commands:
    """Only the named variables are passed on: others, such as SQUEUE_FORMAT, change what commands do."""

    def __init__(self, kept: Iterable[str], **fixed: str) -> None:
        self._environment = {name: os.environ[name] for name in kept if name in os.environ}
        self._environment |= {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/local/sbin:/usr/sbin"}
        self._environment |= {"LC_ALL": "C", **fixed}

    def has(self, program: str) -> bool:
        return shutil.which(program, path=self._environment["PATH"]) is not None

    async def run(self, *command: str, rights: Rights = None) -> Finished:
        identity: dict[str, Any] = {}
        if rights and rights.uid != os.geteuid():
            groups = await asyncio.to_thread(os.getgrouplist, rights.name, rights.gid)
            identity = {"user": rights.uid, "group": rights.gid, "extra_groups": groups}
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=self._environment,
                cwd="/",
                start_new_session=True,
                **identity,
            )
        except OSError as error:
            raise CorralError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            async with asyncio.timeout(TIMEOUT):
                output, errors = await process.communicate()
        except TimeoutError:
            raise CorralError(f"{command[0]} did not finish within {TIMEOUT:.0f} s") from None
        finally:
            if process.returncode is None:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        return Finished(await process.wait(), output, errors.decode(errors="replace"))

    async def output(self, *command: str) -> bytes:
        finished = await self.run(*command)
        if finished.status:
            raise CorralError(f"{command[0]} failed: {finished.complaint}")
        return finished.output
