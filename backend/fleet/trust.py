"""`corral node trust`: fetches host keys, and records them in corral's own known_hosts."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from asyncssh import SSHKey

from backend.api.nodes import HostKey
from backend.fleet.dialer import Dialer
from backend.fleet.errors import ConnectFailure
from backend.fleet.known_hosts import KnownHosts, entry_name
from backend.fleet.ssh_config import Route
from backend.model.errors import CorralError

BATCH = 256  # keys are recorded together, because each recording rewrites the file


class Trust:
    def __init__(self, dialer: Dialer, known_hosts: KnownHosts, force: bool) -> None:
        self._dialer = dialer
        self._known_hosts = known_hosts
        self._force = force
        self._unrecorded: dict[str, SSHKey] = {}
        self._hops: dict[str, asyncio.Task[HostKey]] = {}

    async def run(self, nodes: Iterable[str]) -> AsyncIterator[HostKey]:
        names, shown = list(nodes), set()
        for start in range(0, len(names), BATCH):
            keys = await asyncio.gather(*map(self._trust_node, names[start : start + BATCH]))
            self._record()
            for name, hop in self._hops.items():
                if name not in shown:
                    shown.add(name)
                    yield hop.result()
            for key in keys:
                yield key

    async def _trust_node(self, node: str) -> HostKey:
        try:
            route = await self._dialer.route(node)
            hops = await self._dialer.hops(route)
        except ConnectFailure as failure:
            return HostKey(node=node, fingerprint=None, trusted=False, message=str(failure))
        for index, hop in enumerate(hops):
            if hop.name not in self._hops:
                self._hops[hop.name] = asyncio.create_task(self._trust(hop, hops[:index]))
            await self._hops[hop.name]
            self._record()
        return await self._trust(route, hops)

    async def _trust(self, route: Route, hops: list[Route]) -> HostKey:
        try:
            key = await self._dialer.fetch_key(route, hops)
        except ConnectFailure as failure:
            return HostKey(node=route.name, fingerprint=None, trusted=False, message=str(failure))
        known = self._dialer.known(route)
        if key in known.revoked:
            trusted, message = False, "its key is revoked in known_hosts"
        elif key in known.keys:
            trusted, message = True, "already trusted"
        elif known.keys and not self._force:
            trusted, message = False, "its key has changed; if it was reinstalled, add --force"
        else:
            self._unrecorded[entry_name(route.key_name, route.address[1])] = key
            trusted, message = True, "replaced the old key" if known.keys else "now trusted"
        return HostKey(node=route.name, fingerprint=key.get_fingerprint(), trusted=trusted, message=message)

    def _record(self) -> None:
        if self._unrecorded:
            try:
                self._known_hosts.record(self._unrecorded)
            except OSError as error:
                raise CorralError(f"cannot record host keys: {error}") from None
            self._unrecorded = {}
