"""The server's way to its nodes: one connection to each agent, kept up for as long as the server runs."""

import asyncio
import resource
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from backend.agent.package import Package
from backend.agent.protocol import FEW_HOSTS, JobHost
from backend.api.nodes import HostKey
from backend.config.home import Home
from backend.config.schema import Settings
from backend.fleet.errors import AgentRefusal, AgentTimeout, Unreachable
from backend.fleet.link import TICK_SECONDS, Link
from backend.fleet.local import LocalTransport
from backend.fleet.member import AgentFacts, Listeners, Member
from backend.fleet.pipe import Pipe
from backend.fleet.reports import Report, ReportHandler
from backend.fleet.streams import Stream
from backend.model.errors import CorralError
from backend.model.text import printable
lazy from backend.fleet.ssh import SshTransport  # asyncssh is slow to import, and local nodes do without

__all__ = ["AgentRefusal", "AgentTimeout", "Fleet", "Report", "Unreachable"]

CALL_SECONDS = 60.0
RECONNECT_SECONDS = 15.0
SHUTDOWN_SECONDS = 180.0


class Fleet:
    def __init__(
        self, settings: Settings, home: Home, cluster_id: str, package: Package | None = None
    ) -> None:
        self._settings = settings
        self._home = home
        self._cluster_id = cluster_id
        self._package = package or Package()
        self._local = LocalTransport(self._package, cluster_id, home.agents)
        self._listeners = Listeners()
        self._members: dict[str, Member] = {}
        self._running = False

    def provide(self, part: str, settings_for: Callable[[str], object]) -> None:
        """`settings_for(node)` gives that part of the greeting, or None to leave it out."""
        self._listeners.parts[part] = settings_for

    def on_connect(self, listener: Callable[[str, dict[str, Any]], Awaitable[object]]) -> None:
        """Gets the answer to each greeting, by part. If it raises, the node is greeted again."""
        self._listeners.connect.append(listener)

    def on_disconnect(self, listener: Callable[[str, str], object]) -> None:
        """Gets each new reason why a node cannot be reached. A prompt restart of the agent is not one."""
        self._listeners.disconnect.append(listener)

    def on_push(self, kind: str, type: Any, listener: Callable[[str, Any], object]) -> None:
        self._listeners.push[kind] = (type, listener)

    def on_report(self, kind: str, type: Any, listener: ReportHandler) -> None:
        """Acknowledged when the listener returns; tried again while it raises CorralError."""
        self._listeners.report[kind] = (type, listener)

    def set_nodes(self, names: Iterable[str]) -> None:
        """The agent of a node that is left out stays, with its jobs."""
        former = self._members
        self._members = {
            name: former.get(name) or Member(name, self._open, self._listeners) for name in names
        }
        for name in former.keys() - self._members.keys():
            former[name].stop()
        if self._running:
            self._start_members()

    @property
    def is_local(self) -> bool:
        return self._settings.config.cluster.is_local

    @property
    def agent_pids(self) -> dict[str, int]:
        return {name: facts.pid for name in self._members if (facts := self.facts(name))}

    def connected(self, node: str) -> bool:
        member = self._members.get(node)
        return member is not None and member.connected

    def error(self, node: str) -> str | None:
        """Why the node cannot be reached; None also while its first connection is under way."""
        member = self._members.get(node)
        return member.error if member else "it is not one of the cluster's nodes"

    def facts(self, node: str) -> AgentFacts | None:
        return self._members[node].facts if self.connected(node) else None

    def warnings(self, node: str) -> list[str]:
        """What an admin should know about how the node's agent runs."""
        facts = self.facts(node)
        found = [printable(warning) for warning in facts.warnings] if facts else []
        if facts and facts.uid and not self.is_local:
            found.append(
                f"the agent runs as the login user (uid {facts.uid}), so it can run only that user's jobs; "
                "log in as root, or allow `sudo -n`"
            )
        return found

    def clock_offset(self, node: str) -> float:
        """Seconds by which the node's clock is ahead of the server's."""
        member = self._members.get(node)
        return member.clock_offset if member else 0.0

    def job_hosts(self, nodes: Sequence[str], told: str) -> dict[str, JobHost]:
        """What one of a job's nodes needs in order to reach the others with the job's key."""
        known = {} if self.is_local else self._ssh.hosts
        names = nodes if len(nodes) <= FEW_HOSTS or told == nodes[0] else [told]
        return {name: known[name] for name in names if name in known}

    async def call(
        self,
        node: str,
        op: str,
        args: Mapping[str, object] | None = None,
        *,
        timeout: float | None = CALL_SECONDS,
        type: Any = Any,
    ) -> Any:
        """The result, checked against `type`."""
        link = None
        try:
            async with asyncio.timeout(timeout):
                link = await self._reach(node)
                return await link.call(op, args, type)
        except TimeoutError:
            if not link:
                raise Unreachable(node, "it is still being connected") from None
            raise AgentTimeout(f"{node} did not finish {op} in {timeout:g} s") from None

    def stream(
        self,
        node: str,
        op: str,
        args: Mapping[str, object] | None = None,
        inputs: AsyncIterable[object] | None = None,
        *,
        type: Any = Any,
    ) -> Stream:
        """The chunks, each checked against `type`."""
        return Stream(lambda: self._reach(node), op, args, inputs, type)

    async def trust(self, nodes: Iterable[str], force: bool = False) -> AsyncIterator[HostKey]:
        """Ends once the nodes have been tried again, so that the next command sees them connected."""
        if self.is_local:
            raise CorralError("these nodes run on this machine, without SSH, so they have no host keys")
        trusted = []
        async for key in self._ssh.trust(nodes, force):
            if key.trusted:
                self.retry_now([key.node])
                trusted.append(key.node)
            yield key
        await asyncio.gather(*(member.reconnect(RECONNECT_SECONDS) for member in self._chosen(trusted)))

    def retry_now(self, nodes: Iterable[str] | None = None) -> None:
        """Cuts short the pause before the next try to connect."""
        for member in self._chosen(nodes):
            member.retry_now()

    async def greet_again(self, nodes: Iterable[str] | None = None) -> None:
        """Sends the settings now in force, and gives the answers to the `on_connect` listeners."""
        await asyncio.gather(*(member.greet_again() for member in self._chosen(nodes)))

    async def run(self) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket a node
        self._running = True
        self._start_members()
        last = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            for member in list(self._members.values()):
                if member.link:
                    member.link.tick(now - last)
            last = now

    async def stop_agents(self, nodes: Iterable[str] | None = None) -> dict[str, str]:
        """Ends agents for good, with all that they made. Returns the nodes where that failed, and why."""
        failures = {}

        async def stop(member: Member) -> None:
            try:
                async with asyncio.timeout(SHUTDOWN_SECONDS):
                    await member.shut_down_agent()
            except Unreachable as error:
                failures[member.node] = error.reason
            except (CorralError, TimeoutError) as error:
                failures[member.node] = str(error) or f"its agent did not stop in {SHUTDOWN_SECONDS:g} s"
            await asyncio.gather(*member.stop(), return_exceptions=True)

        await asyncio.gather(*map(stop, self._chosen(nodes)))
        return failures

    async def close(self) -> None:
        """Lets go of the nodes. Their agents and jobs go on."""
        self._running = False
        ending = [task for member in self._members.values() for task in member.stop()]
        await asyncio.gather(*ending, return_exceptions=True)
        if "_ssh" in vars(self):
            self._ssh.close()

    @cached_property
    def _ssh(self) -> SshTransport:
        return SshTransport(self._package, self._cluster_id, self._settings, self._home.known_hosts)

    def _chosen(self, nodes: Iterable[str] | None) -> list[Member]:
        return [
            self._members[name]
            for name in (self._members if nodes is None else nodes)
            if name in self._members
        ]

    def _start_members(self) -> None:
        for member in self._members.values():
            member.start()

    async def _open(self, node: str) -> Pipe:
        return await (self._local if self.is_local else self._ssh).open(node)

    async def _reach(self, node: str) -> Link:
        if node not in self._members:
            raise Unreachable(node, "it is not one of the cluster's nodes")
        return await self._members[node].reach()
