"""Opens SSH connections: with verified host keys, through shared jump hosts, and a few at a time."""

import asyncio
import os
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import asyncssh
from asyncssh import SSHClientConnection, SSHKey

from backend.config.schema import Settings
from backend.fleet.backoff import Backoff
from backend.fleet.errors import ConnectFailure
from backend.fleet.known_hosts import Known, KnownHosts
from backend.fleet.ssh_config import Route, find_route
from backend.model.text import printable

AT_ONCE = 48
TURN_SECONDS = 0.5  # after which a host that is slow to answer no longer keeps others waiting
AT_ONCE_PER_SSHD = 8  # by default, sshd starts to drop connections at 10
BUSY_SECONDS = 20  # for which a connection that sshd drops is tried again in silence
MAX_HOPS = 8
KEEPALIVE_SECONDS = 3
FAST_CIPHERS_FIRST = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"


class Dialer:
    def __init__(self, settings: Settings, known_hosts: KnownHosts) -> None:
        self._settings = settings
        self._known_hosts = known_hosts
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._sshds: dict[object, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(AT_ONCE_PER_SSHD)
        )
        self._tunnels: dict[str, asyncio.Task[SSHClientConnection]] = {}

    async def route(self, name: str, *, is_hop: bool = False) -> Route:
        try:
            return await asyncio.to_thread(find_route, self._settings.config.ssh.config, name, is_hop=is_hop)
        except (OSError, ValueError) as error:
            raise ConnectFailure(printable(f"cannot read the ssh_config: {error}"), lasting=True) from None

    async def hops(self, route: Route) -> list[Route]:
        """The jump hosts on the way, nearest first."""
        hops: list[Route] = []
        while route.jump:
            named = [await self.route(hop.strip(), is_hop=True) for hop in route.jump.split(",")]
            hops[:0] = named
            route = named[0]
            if len(hops) > MAX_HOPS:
                raise ConnectFailure("the ssh_config's ProxyJump goes round in a circle", lasting=True)
        return hops

    async def connect(self, node: str) -> SSHClientConnection:
        async with self._turn():
            route = await self.route(node)
        return await self._log_in(route, await self.hops(route))

    async def fetch_key(self, route: Route, hops: list[Route]) -> SSHKey:
        """Asks for a key of a type that is already known, so that the two can be compared."""
        known = self.known(route).keys
        algorithms = ",".join(name.decode() for key in known for name in key.sig_algorithms)

        async def fetch(tunnel: SSHClientConnection | None) -> SSHKey | None:
            preferred: Any = f"^{algorithms}" if algorithms else ()
            no_keys = asyncssh.SSHClientConnectionOptions(config=None, client_keys=None)
            return await asyncssh.get_server_host_key(
                **route.where, tunnel=tunnel, server_host_key_algs=preferred, options=no_keys
            )

        if key := await self._attempt(route, hops, fetch):
            return key
        raise ConnectFailure("it offers no host key")

    def known(self, route: Route) -> Known:
        return self._known_hosts.find(route.known_hosts, route.key_name, route.address[1])

    def close(self) -> None:
        for opening in self._tunnels.values():
            if not opening.cancel() and not opening.cancelled() and not opening.exception():
                opening.result().abort()
        self._tunnels.clear()

    async def _log_in(self, route: Route, hops: list[Route]) -> SSHClientConnection:
        def known_hosts(host: str, _address: str, port: int | None) -> Known:
            return self._known_hosts.find(route.known_hosts, host, port)

        async def log_in(tunnel: SSHClientConnection | None) -> SSHClientConnection:
            return await asyncssh.connect(
                **route.where,
                **route.who,
                tunnel=tunnel,
                known_hosts=known_hosts,
                x509_trusted_certs=None,
                x509_trusted_cert_paths=None,
                agent_forwarding=False,
                encryption_algs=() if route.sets_ciphers else FAST_CIPHERS_FIRST,
                compression_algs=["none", "zlib@openssh.com"],
                keepalive_interval=KEEPALIVE_SECONDS,
                keepalive_count_max=3,
            )

        return await self._attempt(route, hops, log_in)

    async def _attempt[Result](
        self,
        route: Route,
        hops: list[Route],
        handshake: Callable[[SSHClientConnection | None], Awaitable[Result]],
    ) -> Result:
        seconds = route.timeout or self._settings.config.ssh.connect_timeout
        backoff, give_up_at = Backoff(0.1, 2), None
        while True:
            tunnel = await self._tunnel(hops, route.name) if hops else None
            recordings = self._known_hosts.recordings
            try:
                async with self._sshds[route.address, route.jump], self._turn(), asyncio.timeout(seconds):
                    return await handshake(tunnel)
            except asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError:  # as at MaxStartups
                give_up_at = give_up_at or time.monotonic() + BUSY_SECONDS
                if time.monotonic() > give_up_at:
                    raise ConnectFailure("its sshd keeps dropping the connection before login") from None
            except (OSError, ValueError, asyncssh.Error) as error:
                is_about_key = isinstance(error, asyncssh.HostKeyNotVerifiable)
                if not is_about_key or recordings == self._known_hosts.recordings:  # else just trusted, maybe
                    raise self._explain(route, error) from None
            await asyncio.sleep(backoff.pause())

    async def _tunnel(self, hops: list[Route], beyond: str) -> SSHClientConnection:
        name = ",".join(f"{hop.user}@{hop.address}" for hop in hops)
        opening = self._tunnels.get(name)
        if not opening or (opening.done() and (opening.exception() or opening.result().is_closed())):
            opening = self._tunnels[name] = asyncio.create_task(self._log_in(hops[-1], hops[:-1]))
        try:
            return await asyncio.shield(opening)
        except ConnectFailure as failure:
            reason = str(failure).replace(
                f" {hops[-1].name}`", f" {beyond}`"
            )  # trusting a node covers its hops
            raise ConnectFailure(f"jump host {hops[-1].name}: {reason}", lasting=failure.lasting) from None

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        held = [self._turns]

        def release() -> None:
            if held:
                held.pop().release()

        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    def _explain(self, route: Route, error: Exception) -> ConnectFailure:
        host, port = route.address
        no_common_key = isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in str(error)
        if isinstance(error, asyncssh.HostKeyNotVerifiable) or no_common_key:
            return ConnectFailure(self._explain_host_key(route, error), lasting=True)
        if isinstance(error, asyncssh.PermissionDenied):
            reason = f"sshd accepts no key for {route.user}; check the ssh_config and authorized_keys"
            return ConnectFailure(reason, lasting=True)
        if isinstance(error, TimeoutError):
            return ConnectFailure("no answer from its sshd")
        if isinstance(error, socket.gaierror):
            return ConnectFailure(f"the name {host} cannot be resolved")
        if isinstance(error, OSError) and error.errno and not error.filename:
            return ConnectFailure(f"{os.strerror(error.errno).lower()} (port {port})")
        return ConnectFailure(printable(str(error)[:300]))

    def _explain_host_key(self, route: Route, error: Exception) -> str:
        known = self.known(route)
        if "revoked" in str(error):
            return "its host key is revoked"
        if known.keys:
            return (
                "its host key has changed; if it was reinstalled, "
                f"run `corral node trust --force {route.name}`"
            )
        return f"its host key is unknown; run `corral node trust {route.name}`"
