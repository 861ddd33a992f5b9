"""What `corral doctor` finds in the database, the scheduler and the nodes."""

import asyncio
from collections.abc import AsyncIterator

from backend.api.server import Doctor, Finding
from backend.clusters.base import Cluster
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.model.nodes import Node
from backend.model.nodesets import fold
from backend.model.units import count_of, format_size
from backend.server.allowance import callers_line, callers_turn, start_metered
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger

PING_SECONDS = 5


class Diagnosis:
    def __init__(self, ledger: Ledger, fleet: Fleet, cluster: Cluster) -> None:
        self._ledger = ledger
        self._fleet = fleet
        self._cluster = cluster

    def routes(self) -> Routes:
        return {Doctor: self._doctor}

    async def _doctor(self, call: Call, request: Doctor) -> AsyncIterator[Finding]:
        yield await self._examine_database()
        for finding in await self._cluster.findings():
            yield finding
        if "see-nodes" in self._cluster.refusals(call.caller):
            return
        alike: dict[Finding, list[str]] = {}

        async def examine(node: Node) -> None:
            for finding in await self._examine_node(node):
                alike.setdefault(finding, []).append(node.name)

        async with callers_line():
            await callers_turn()
            await asyncio.gather(*(start_metered(examine(node)) for node in self._ledger.nodes.values()))
        for finding, names in alike.items():
            nodes = fold(names)
            yield Finding(subject=nodes, status=finding.status, message=finding.message.replace("\0", nodes))

    async def _examine_database(self) -> Finding:
        database = self._ledger.database
        try:
            self._ledger.must_be_writable()
            async with callers_line(), database.connection() as connection:
                query = "SELECT current_setting('server_version'), pg_database_size(current_database())"
                ((version, size),) = await (await connection.execute(query)).fetchall()
        except CorralError as error:
            return Finding(subject="database", status="failed", message=str(error))
        where = "embedded" if database.embedded else "configured"
        message = f"{where} PostgreSQL {version.split()[0]}, {format_size(size)}"
        return Finding(subject="database", status="ok", message=message)

    async def _examine_node(self, node: Node) -> list[Finding]:
        fleet, hardware = self._fleet, node.hardware
        try:
            await fleet.call(node.name, "clock", timeout=PING_SECONDS)
        except CorralError as error:
            # NUL stands for the name, so that nodes with the same trouble share a line and a command.
            message = (fleet.error(node.name) or str(error)).replace(f"trust {node.name}", "trust \0")
            return [Finding(subject="", status="failed", message=message)]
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
        return [Finding(subject="", status="ok", message=summary), *findings]
