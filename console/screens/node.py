"""One node: why it is as it is, its jobs, cores, graphs, checks, healing runs and timeline."""

from textual.geometry import Region, Size

from backend.api.health import NodeHealth, ShowHealth
from backend.api.nodes import NodeDetail, ShowNode
from backend.model.errors import CorralError
from backend.model.nodes import NodeState
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.operations.nodes import NODE_OPERATIONS, node_target
from console.operations.targets import Selection, bind
from console.screens.view import Tiles, View, beside, stacked
from console.widgets.events import EventsTable
from console.widgets.graphs import GraphsPane, Subject
from console.widgets.jobs import JobsTable
from console.widgets.node_details import ChecksPane, CoreMap, HealingPane, NodeFacts


class NodeView(View):
    def __init__(self, desk: Desk, name: str, moment: float | None = None) -> None:
        self._node = name
        self._facts = NodeFacts(desk, name)
        self._jobs = JobsTable(desk, node=name)
        self._cores = CoreMap(desk)
        self._checks = ChecksPane(desk)
        self._healing = HealingPane(desk)
        self._timeline = EventsTable(desk, "Timeline", node=name, jump=self.jump_to)
        graphs = GraphsPane(desk)
        panes = [self._jobs, graphs, self._cores, self._checks, self._healing, self._timeline, self._facts]
        super().__init__(desk, graphs, panes)
        self._detail_feed = Feed(desk.link, self._receive_detail, self._facts.failed)
        self._health_feed = Feed(desk.link, self._receive_health, self._health_failed)
        graphs.follow(Subject("node", name))
        if moment is not None:
            graphs.jump_to(moment)

    def retile(self, terminal: Size) -> None:
        self._detail_feed.ask(ShowNode(name=self._node, follow=True) if terminal else None)
        self._health_feed.ask(ShowHealth(node=self._node, follow=True) if terminal else None)
        super().retile(terminal)

    def _receive_detail(self, detail: NodeDetail) -> None:
        first = self._facts.detail is None
        self._facts.detail = self._cores.detail = detail
        if first and detail.row.state is not NodeState.ALIVE and self.graphs.moment is None:
            self.bring_forward(self._checks)
            self.desk.navigator.rearrange()
        self._facts.redraw()
        self._cores.redraw()

    def _receive_health(self, health: NodeHealth) -> None:
        for pane in (self._checks, self._healing):
            pane.health, pane.problem = health, None
            pane.redraw()

    def _health_failed(self, error: CorralError) -> None:
        self._checks.failed(error)
        self._healing.failed(error)

    def handlers(self) -> Handlers:
        return (
            bind(NODE_OPERATIONS, self.desk, lambda: Selection([node_target(self._node)]))
            | super().handlers()
        )

    def tiles(self, body: Region) -> Tiles:
        facts, jobs, graphs, cores = self._facts, self._jobs, self.graphs, self._cores
        checks, healing, timeline = self._checks, self._healing, self._timeline
        if body.height < 18:
            top, bottom = stacked(body, 1, 1)
            return {(jobs, graphs, cores, checks, healing, timeline): bottom, (facts,): top}
        if body.width < 120 or body.height < 30:
            top, middle, bottom = stacked(body, 6, 6, 8)
            return {(jobs,): middle, (graphs, cores, checks, healing, timeline): bottom, (facts,): top}
        top, second, third, bottom = stacked(body, 5, 4, 5, 5)
        (facts_area, cores_area), (left, right) = beside(top, 1, 1), beside(bottom, 1, 1)
        tiles: Tiles = {(checks, healing): left, (timeline,): right}
        if body.width >= 200:
            left, middle, right = beside(bottom, 3, 3, 4)
            tiles = {(checks,): left, (healing,): middle, (timeline,): right}
        return {(jobs,): second, (graphs,): third, **tiles, (facts,): facts_area, (cores,): cores_area}
