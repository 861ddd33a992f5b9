"""Who the caller is, how the server is, and stopping it."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from backend import __version__
from backend.api.server import Doctor, Finding, Hello, Session, ShowStatus, Shutdown, Status
from backend.clusters.base import Cluster
from backend.clusters.detect import detect
from backend.config.home import Home
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.model.nodes import Node
from backend.model.nodesets import fold
from backend.model.units import count_of, format_size
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger
from backend.tasks import as_finished

PING_SECONDS = 5


class StatusRequests:
    def __init__(
        self,
        settings: Settings,
        home: Home,
        config_path: Path | None,
        ledger: Ledger,
        fleet: Fleet,
        cluster: Cluster,
        stop: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._home = home
        self._config_path = config_path
        self._ledger = ledger
        self._fleet = fleet
        self._cluster = cluster
        self._stop = stop
        self._started = time.time()
        self._hint = None
        if cluster.kind == "native" and config_path is None and (found := detect()):
            self._hint = (
                f"This machine has {found}. To watch it: corral down --all; corral up --attach {found}"
            )

    def routes(self) -> Routes:
        return {Hello: self._hello, ShowStatus: self._status, Doctor: self._doctor, Shutdown: self._shutdown}

    async def _hello(self, call: Call, request: Hello) -> AsyncIterator[Session]:
        yield Session(
            version=__version__,
            user=call.caller.name,
            admin=call.caller.admin,
            kind=self._cluster.kind,
            refusals=self._cluster.refusals(call.caller),
            retention=float(self._settings.config.history.per_minute),
            hint=self._hint if call.caller.admin else None,
        )

    async def _status(self, call: Call, request: ShowStatus) -> AsyncIterator[Status]:
        ledger, cluster = self._ledger, self._cluster
        pids = self._fleet.agent_pids
        yield Status(
            version=__version__,
            kind=cluster.kind,
            home=str(self._home.path),
            config=str(self._config_path) if self._config_path else None,
            started=self._started,
            server_pid=os.getpid(),
            agent_pids={} if "see-nodes" in cluster.refusals(call.caller) else pids,
            database=ledger.away or ledger.database.trouble or "up",
            nodes=len(ledger.nodes),
            nodes_connected=len(pids),
            jobs=sum(cluster.may_see(call.caller, job) for job in ledger.jobs.values()),
        )

    async def _doctor(self, call: Call, request: Doctor) -> AsyncIterator[Finding]:
        yield await self._examine_database()
        for finding in await self._cluster.findings():
            yield finding
        alike: dict[Finding, list[str]] = {}
        async for name, findings in as_finished(map(self._examine_node, list(self._ledger.nodes.values()))):
            for finding in findings:
                alike.setdefault(finding, []).append(name)
        for finding, names in alike.items():
            nodes = fold(names)
            yield Finding(subject=nodes, status=finding.status, message=finding.message.replace("\0", nodes))

    async def _examine_database(self) -> Finding:
        database = self._ledger.database
        try:
            self._ledger.must_be_writable()
            async with database.connection() as connection:
                query = "SELECT current_setting('server_version'), pg_database_size(current_database())"
                ((version, size),) = await (await connection.execute(query)).fetchall()
        except CorralError as error:
            return Finding(subject="database", status="failed", message=str(error))
        where = "embedded" if database.embedded else "configured"
        message = f"{where} PostgreSQL {version.split()[0]}, {format_size(size)}"
        return Finding(subject="database", status="ok", message=message)

    async def _examine_node(self, node: Node) -> tuple[str, list[Finding]]:
        fleet, hardware = self._fleet, node.hardware
        try:
            await fleet.call(node.name, "clock", timeout=PING_SECONDS)
        except CorralError as error:
            # NUL stands for the name, so that nodes with the same trouble share a line and a command.
            message = (fleet.error(node.name) or str(error)).replace(f"trust {node.name}", "trust \0")
            return node.name, [Finding(subject="", status="failed", message=message)]
        warnings = fleet.warnings(node.name)
        if hardware and hardware.lacks:
            warnings += [f"cannot enforce {lack}" for lack in hardware.lacks]
            if hardware.containment == "cgroup2" and hardware.agent_uid == 0:
                warnings.append(
                    'its cgroup lacks controllers: delegate one with cluster.cgroup ("/" without systemd)'
                )
        if node.verdict:
            warnings.append(f"{node.state}: {node.reason}")
        summary = "the agent answers"
        if hardware:
            summary += f"; {count_of(len(hardware.cpus), 'CPU')}, {format_size(hardware.memory)}"
            summary += f", containment {hardware.containment}" if hardware.containment else ""
        findings = [Finding(subject="", status="warning", message=warning) for warning in warnings]
        return node.name, [Finding(subject="", status="ok", message=summary), *findings]

    async def _shutdown(self, call: Call, request: Shutdown) -> AsyncIterator[str]:
        call.caller.must_be_admin("stop the server")
        if request.all:
            if killed := await self._cluster.end_all_jobs(call.caller):
                yield f"killed {count_of(killed, 'job')}"
            failures = await self._fleet.stop_agents()
        else:
            failures = {}
        asyncio.get_running_loop().call_later(0.01, self._stop)  # after the answer has left
        if failures:
            reason = next(iter(failures.values()))
            yield f"agents may be left on {fold(failures)}: {reason}"
        yield "stopping the server"
