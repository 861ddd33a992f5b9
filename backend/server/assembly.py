"""Puts the server's parts together, and starts, reloads and stops them in order."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from backend.api import health, history, nodes
from backend.clusters.attached import attach
from backend.clusters.base import Cluster
from backend.clusters.native.cluster import NativeCluster
from backend.config.home import Home
from backend.config.schema import Config, Settings
from backend.fleet.fleet import Fleet
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import JobState
from backend.model.units import count_of
from backend.server.auto_healing import AutoHealer
from backend.server.commands import NodeExec
from backend.server.diagnosis import Diagnosis
from backend.server.event_requests import EventRequests
from backend.server.healing import Healer
from backend.server.health import Checker
from backend.server.history_requests import HistoryRequests
from backend.server.job_requests import JobRequests
from backend.server.listener import Listener
from backend.server.node_requests import NodeRequests
from backend.server.notifications import Notifier
from backend.server.output import JobOutput
from backend.server.prometheus import Prometheus
from backend.server.routes import Routes
from backend.server.rows import Rows
from backend.server.status_requests import StatusRequests
from backend.server.telemetry import Telemetry
from backend.server.views import Views
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import Background

log = logging.getLogger(__name__)

FIRST_CONTACT_SECONDS = 15.0
_ABOUT_NODES = (nodes.ListNodes, nodes.WatchNodes, nodes.WatchNodeMap, nodes.ShowNode, health.ShowHealth)
_NEED_A_RESTART: dict[str, Callable[[Config], object]] = {
    "cluster.kind": lambda config: config.cluster.kind,
    "cluster.transport": lambda config: config.cluster.is_local,
    "cluster.containment": lambda config: config.cluster.containment,
    "cluster.cgroup": lambda config: config.cluster.cgroup,
    "[database]": lambda config: config.database,
}


def _make_cluster(settings: Settings, ledger: Ledger, fleet: Fleet) -> Cluster:
    if settings.config.cluster.kind == "native":
        return NativeCluster(settings, ledger, fleet)
    return attach(settings, ledger, fleet)


class Server:
    def __init__(
        self, config: Config, config_path: Path | None, home: Home, ledger: Ledger, stop: Callable[[], None]
    ) -> None:
        self.failure: BaseException | None = None
        self._ledger = ledger
        self._stop = stop
        self._tasks = Background()
        settings = self._settings = Settings(config)
        fleet = self._fleet = Fleet(settings, home, ledger.cluster_id)
        cluster = self._cluster = _make_cluster(settings, ledger, fleet)
        telemetry = Telemetry(settings, home, ledger, fleet, cluster)
        checker = Checker(settings, ledger, fleet, cluster)
        healer = Healer(settings, ledger, fleet, cluster, checker)
        rows = Rows(ledger, telemetry, fleet, cluster, healer)
        views = Views(rows, ledger, telemetry, cluster)
        routes: Routes = {}
        for part in (
            views,
            JobRequests(ledger, cluster, rows, views.select),
            NodeRequests(ledger, fleet, cluster),
            EventRequests(ledger, cluster),
            StatusRequests(settings, home, config_path, ledger, fleet, cluster, stop),
            Diagnosis(ledger, fleet, cluster),
            HistoryRequests(settings, ledger, fleet, cluster, telemetry),
            JobOutput(ledger, cluster, fleet),
            NodeExec(ledger, fleet, cluster),
            checker,
            healer,
        ):
            routes |= part.routes()
        self._listener = Listener(settings, home, routes, self._permit)
        self._loops: list[Callable[[], Awaitable[None]]] = [
            telemetry.run,
            views.run,
            checker.run,
            healer.run,
            AutoHealer(settings, ledger, cluster, checker, healer).run,
            Notifier(settings, ledger).run,
            Prometheus(settings, ledger, cluster, telemetry).run,
        ]

    def keep_running(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The server stops if this fails."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self.failure = self.failure or task.exception()
                self._stop()

        task = self._tasks.spawn(work)
        task.add_done_callback(ended)
        return task

    async def start(self) -> None:
        ledger, fleet = self._ledger, self._fleet
        self.keep_running(ledger.run())
        await ledger.commit(self._settle_kind)
        await self._cluster.start()
        fleet.set_nodes(ledger.nodes)
        ledger.listen(self._follow_nodes)
        for loop in self._loops:
            self.keep_running(_persevere(loop))
        await self._connect_fleet()
        self.keep_running(_persevere(self._cluster.run))
        await self._listener.open()

    async def close(self) -> None:
        await self._fleet.close()
        await self._tasks.cancel()
        await self._listener.close()

    async def reload(self, load_config: Callable[[], Config]) -> None:
        old = self._settings.config
        try:
            new = load_config()
            if fixed := [key for key, value in _NEED_A_RESTART.items() if value(old) != value(new)]:
                raise CorralError(f"{fixed[0]} changes only when the server is started again")
            self._settings.config = new
            await self._cluster.reload()
        except Exception as error:
            if not isinstance(error, CorralError):
                log.exception("the reload failed")
            self._settings.config = old
            event, message = "CONFIG_REFUSED", f"the old configuration stays in force: {error}"
        else:
            if new.cluster.admin_group != old.cluster.admin_group:
                self._listener.drop_others()
            self._fleet.retry_now()
            await self._fleet.greet_again()
            event, message = "CONFIG_RELOADED", "the configuration was read again"
        log.info("%s", message)
        with suppress(CorralError):
            await self._ledger.commit(lambda change: change.event(event, message))

    def _settle_kind(self, change: Change) -> None:
        """A database follows one cluster at a time; the history of the one before stays."""
        kind, before = self._cluster.kind, change.marked("kind")
        if before == kind:
            return
        jobs = list(self._ledger.jobs.values())
        if before == "native" and jobs:
            raise CorralError(
                f"this home still has {count_of(len(jobs), 'unfinished job')} of corral's own\n"
                "end them with `corral down --all`, or set CORRAL_HOME to another folder"
            )
        for job in jobs:
            change.move_job(job, JobState.ERROR, f"no longer followed: corral was detached from {before}")
        change.nodes.update(dict.fromkeys(self._ledger.nodes))
        change.queues.update(dict.fromkeys(self._ledger.queues))
        change.mark("kind", kind)

    def _follow_nodes(self, change: Change) -> None:
        if any((node is None) != (change.nodes_before[name] is None) for name, node in change.nodes.items()):
            self._fleet.set_nodes(self._ledger.nodes)

    async def _connect_fleet(self) -> None:
        """Returns once each node has been tried, so that the first answers are true."""
        untried, all_tried = set(self._ledger.nodes), asyncio.Event()

        def tried(node: str, _: object) -> None:
            untried.discard(node)
            if not untried:
                all_tried.set()

        async def connected(node: str, answer: object) -> None:
            tried(node, answer)

        self._fleet.on_connect(connected)
        self._fleet.on_disconnect(tried)
        self.keep_running(self._fleet.run())
        if untried:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_CONTACT_SECONDS):
                    await all_tried.wait()
        await self._ledger.insist(lambda change: None)  # queued behind the verdicts on silent nodes

    def _permit(self, caller: Caller, request: object) -> None:
        """An attached scheduler may keep its nodes and queues private."""
        if isinstance(request, _ABOUT_NODES) or (isinstance(request, history.ShowGraphs) and not request.job):
            self._cluster.must_allow(caller, "see-nodes")
        elif isinstance(request, nodes.ListQueues):
            self._cluster.must_allow(caller, "see-queues")


async def _persevere(loop: Callable[[], Awaitable[None]]) -> None:
    """A fault in one part costs that part a second, not the server its life."""
    while True:
        try:
            return await loop()
        except Exception:
            log.exception("%s failed, and starts again", loop.__qualname__)
            await asyncio.sleep(1)
