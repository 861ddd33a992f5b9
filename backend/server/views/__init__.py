"""What consoles look at. Each view is pushed when it changes, and costs what is shown, not what exists."""

from backend.clusters.base import Cluster
from backend.server.routes import Routes
from backend.server.rows import Rows
from backend.server.telemetry import Telemetry
from backend.server.views.jobs import JobViews
from backend.server.views.nodes import NodeViews
from backend.server.views.orderings import Orderings
from backend.server.views.pulse import Pulse
from backend.server.views.summary import Summaries
from backend.store.change import Change
from backend.store.ledger import Ledger

NODES_A_SECOND, JOBS_A_SECOND = 2000, 20_000


class Views:
    def __init__(self, rows: Rows, ledger: Ledger, telemetry: Telemetry, cluster: Cluster) -> None:
        self.pulse = pulse = Pulse(
            lambda: max(len(ledger.nodes) / NODES_A_SECOND, len(rows.on_nodes) / JOBS_A_SECOND)
        )
        self._orderings = orderings = Orderings(rows, ledger, telemetry, cluster, pulse)
        jobs = JobViews(rows, ledger, telemetry, cluster, orderings, pulse)
        nodes = NodeViews(rows, ledger, telemetry, cluster, orderings, pulse, jobs.shown)
        summaries = Summaries(rows, ledger, cluster, orderings, pulse, nodes.table)
        self._routes = jobs.routes() | nodes.routes() | summaries.routes()
        self.select = jobs.select
        ledger.listen(self._note)

    def routes(self) -> Routes:
        return self._routes

    async def run(self) -> None:
        try:
            async for _ in self.pulse.ticks():
                self._orderings.forget_unread()
        finally:
            self._orderings.close()

    def _note(self, change: Change) -> None:
        if change.jobs or change.nodes or change.queues:
            self.pulse.wake()
