"""Who the caller is, how the server is, and stopping it."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from backend import __version__
from backend.api.server import AGENTS_LEFT, Hello, Session, ShowStatus, Shutdown, Status
from backend.clusters.base import Cluster
from backend.clusters.detect import detect
from backend.config.home import Home
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.nodesets import fold
from backend.model.units import count_of
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger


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
        return {Hello: self._hello, ShowStatus: self._status, Shutdown: self._shutdown}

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
            yield f"{AGENTS_LEFT} on {fold(failures)}: {reason}"
        yield "stopping the server"
