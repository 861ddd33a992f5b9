"""Agents on the server's own machine, without SSH."""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from backend.agent.package import Package
from backend.fleet.errors import ConnectFailure
from backend.fleet.pipe import Pipe


class LocalTransport:
    def __init__(self, package: Package, cluster: str, folder: Path) -> None:
        self._package = package
        self._cluster = cluster
        self._folder = folder
        self._launches = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    async def open(self, node: str) -> Pipe:
        try:
            async with self._launches:
                return await self._launch(node)
        except OSError as error:
            raise ConnectFailure(f"its agent did not start: {error}") from None

    async def _launch(self, node: str) -> Pipe:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        pipe = Pipe()
        ours, theirs = socket.socketpair()
        with theirs:
            pipe.carrier, _ = await asyncio.get_running_loop().create_unix_connection(lambda: pipe, sock=ours)
            launcher = await asyncio.create_subprocess_exec(
                sys.executable,
                *self._package.arguments,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                env={},
                start_new_session=True,
            )
        try:
            order = self._package.order(self._cluster, node, folder=str(self._folder))
            await pipe.launch(self._package, order, sys.executable)
        except BaseException:
            pipe.close()
            with suppress(ProcessLookupError):
                launcher.kill()
            raise
        finally:
            await launcher.wait()
        return pipe
