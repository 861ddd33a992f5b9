"""Agents on other machines, reached over SSH."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import asyncssh

from backend.agent.package import Package
from backend.agent.protocol import JobHost
from backend.api.nodes import HostKey
from backend.config.schema import Settings
from backend.fleet.dialer import Dialer
from backend.fleet.errors import ConnectFailure
from backend.fleet.known_hosts import KnownHosts, key_text
from backend.fleet.pipe import KEPT_NOISE, MAX_NOISE, Pipe
from backend.fleet.trust import Trust
from backend.model.text import printable

SESSION_SECONDS = 30


def python_command(python: str, arguments: list[str]) -> str:
    """One line in plain quotes, which csh and fish read as sh does."""
    program = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    return f"exec {program} {shlex.join(arguments)}"


class _Session(asyncssh.SSHClientSession[bytes]):
    """Carries a pipe. The connection has no other use, so the two end together."""

    def __init__(self, connection: asyncssh.SSHClientConnection, pipe: Pipe) -> None:
        self._connection = connection
        self._pipe = pipe
        self._complained = 0
        pipe.carrier = self

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is None:
            self._pipe.on_data(data)
            return
        self._pipe.complaints = (self._pipe.complaints + data)[-KEPT_NOISE:]
        self._complained += len(data)
        if self._complained > MAX_NOISE:
            self._pipe.close()

    def eof_received(self) -> bool:
        self._pipe.close()
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipe.close()

    def pause_writing(self) -> None:
        self._pipe.pause_writing()

    def resume_writing(self) -> None:
        self._pipe.resume_writing()

    def write(self, data: bytes) -> None:
        self._channel.write(data)

    def pause_reading(self) -> None:
        self._channel.pause_reading()

    def resume_reading(self) -> None:
        self._channel.resume_reading()

    def abort(self) -> None:
        self._connection.abort()


class SshTransport:
    def __init__(self, package: Package, cluster: str, settings: Settings, own_known_hosts: Path) -> None:
        self._package = package
        self._cluster = cluster
        self._settings = settings
        self._known_hosts = KnownHosts(own_known_hosts)
        self._dialer = Dialer(settings, self._known_hosts)
        self.hosts: dict[str, JobHost] = {}

    async def open(self, node: str) -> Pipe:
        config = self._settings.config
        python = config.cluster.python
        connection = await self._dialer.connect(node)
        pipe = Pipe()
        try:
            try:
                async with asyncio.timeout(SESSION_SECONDS):
                    await connection.create_session(
                        lambda: _Session(connection, pipe),
                        python_command(python, self._package.arguments),
                        request_pty=False,
                        x11_forwarding=False,
                        encoding=None,
                    )
            except (asyncssh.Error, OSError) as error:
                raise ConnectFailure(printable(f"its sshd gave no session: {error}"[:300])) from None
            order = self._package.order(self._cluster, node, sudo=config.ssh.sudo)
            await pipe.launch(self._package, order, python)
        except BaseException:
            connection.abort()
            raise
        if key := connection.get_server_host_key():
            address, port = connection.get_extra_info("host"), connection.get_extra_info("port")
            self.hosts[node] = JobHost(address=address, port=port, key=key_text(key))
        connection.set_keepalive(0)  # from here on, the agent's heartbeat does it
        return pipe

    def trust(self, nodes: Iterable[str], force: bool) -> AsyncIterator[HostKey]:
        return Trust(self._dialer, self._known_hosts, force).run(nodes)

    def close(self) -> None:
        self._dialer.close()
