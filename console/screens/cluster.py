"""The cluster as a whole. Its six views are arrangements of the same panes, which keep their cursors."""

from textual.geometry import Region

from backend.api.jobs import Grouping
from console.actions import Handlers
from console.desk import Desk
from console.screens.view import Tiles, View, beside, stacked
from console.widgets.events import EventsTable
from console.widgets.graphs import GraphsPane, Subject
from console.widgets.jobs import GroupsTable, JobsTable
from console.widgets.node_map import MapPane, TroublesTable
from console.widgets.nodes import NodesTable, QueuesTable
from console.widgets.pane import Pane

WIDE = 200
FEW_JOBS = 9
NEXT_GROUPING: dict[Grouping | None, Grouping | None] = {None: "user", "user": "queue", "queue": None}


class ClusterView(View):
    def __init__(self, desk: Desk) -> None:
        self.jobs = JobsTable(desk)
        self.groups = GroupsTable(desk, self.jobs)
        self.node_table = NodesTable(desk)
        self.node_map = MapPane(desk)
        self.troubles = TroublesTable(desk)
        self.queues = QueuesTable(desk)
        self.events = EventsTable(desk)
        graphs = GraphsPane(desk)
        panes = (
            self.jobs,
            self.groups,
            self.node_table,
            self.node_map,
            self.troubles,
            self.queues,
            self.events,
        )
        super().__init__(desk, graphs, [*panes, graphs])
        self.tab = "overview"
        self._lent_filter: tuple[str, str] | None = None  # not typed, so it goes with the next change of view
        self._graphed: Pane = self.jobs  # the pane whose cursor the graphs follow
        self.jobs.on_select = self.node_table.on_select = self.node_map.on_select = self._follow_cursor

    @property
    def _job_list(self) -> Pane:
        return self.groups if self.groups.by else self.jobs

    def _follow_cursor(self) -> None:
        job, node = self.jobs.selected, self.node_table.selected
        if self._graphed is self.jobs:
            self.graphs.follow(Subject("job", job.id) if job else None)
        else:
            name = self.node_map.selected if self._graphed is self.node_map else node and node.name
            self.graphs.follow(Subject("node", name) if name else None)

    def activate(self, pane: Pane) -> None:
        if pane in (self.jobs, self.node_table, self.node_map):
            self._graphed = pane
            self._follow_cursor()
        super().activate(pane)

    def open_tab(self, tab: str, filter: str | None) -> None:
        self.tab, self.enlarged = tab, False
        tables: dict[str, JobsTable | NodesTable] = {"jobs": self.jobs, "nodes": self.node_table}
        for name, table in tables.items():
            if name == tab and filter is not None:
                table.set_filter(filter)
            elif self._lent_filter == (name, table.filter):
                table.set_filter("")
        self._lent_filter = (tab, filter.strip()) if filter else None
        if tab == "jobs" and filter is not None:
            self.groups.group_by(None)
        first = {"nodes": self.node_table, "map": self.node_map, "queues": self.queues, "events": self.events}
        self.activate(first.get(tab, self._job_list))

    def _regroup(self) -> None:
        self.groups.group_by(NEXT_GROUPING[self.groups.by])
        self.activate(self._job_list)

    def handlers(self) -> Handlers:
        return super().handlers() | ({"group": self._regroup} if self.current is self._job_list else {})

    def tiles(self, body: Region) -> Tiles:
        match self.tab:
            case "jobs":
                return self._over_graphs(self._job_list, body)
            case "nodes":
                return self._with_troubles(self.node_table, body)
            case "map":
                return self._with_troubles(self.node_map, body)
            case "queues":
                return {(self.queues,): body}
            case "events":
                return {(self.events,): body}
        return self._overview(body)

    def _overview(self, body: Region) -> Tiles:
        jobs, graphs, nodes, events = self._job_list, self.graphs, self.node_table, self.events
        if body.height < 18:
            top, bottom = stacked(body, 1, 1)
            return {(jobs,): top, (nodes, graphs, events): bottom}
        top, middle, bottom = stacked(body, 8, 6, 6)
        if self._few_jobs() and top.height > FEW_JOBS + 3:
            top, rest = body.split_horizontal(FEW_JOBS + 3)
            middle, bottom = stacked(rest, 4, 3)
        left, right = beside(bottom, 1, 1)
        tiles: Tiles = {(jobs,): top, (nodes,): left, (graphs,): middle}
        if body.width >= WIDE and (self.desk.summary and sum(self.desk.summary.nodes.values()) > left.height):
            tiles[graphs,], tiles[self.node_map,] = beside(middle, 5, 3)
        return tiles | {(events,): right}

    def _few_jobs(self) -> bool:
        """Then the overview gives their room to the graphs."""
        summary = self.desk.summary
        return summary is not None and sum(summary.jobs.values()) <= FEW_JOBS and not self.jobs.finished

    def _over_graphs(self, pane: Pane, body: Region) -> Tiles:
        if body.height < 24:
            return {(pane,): body}
        top, bottom = body.split_horizontal(-min(16, body.height // 3))
        return {(pane,): top, (self.graphs,): bottom}

    def _with_troubles(self, pane: Pane, body: Region) -> Tiles:
        """The nodes that are out get room only while there are some."""
        summary = self.desk.summary
        out = summary.drained + sum(summary.nodes.values()) - summary.nodes.get("Alive", 0) if summary else 0
        tiles = self._over_graphs(pane, body)
        if not out or body.height < 14:
            return tiles
        height = min(body.height // 5 + (pane is self.node_table), 3 + out, 12)
        rest, strip = tiles.pop((pane,)).split_horizontal(-height)
        return {(pane,): rest, (self.troubles,): strip} | tiles
