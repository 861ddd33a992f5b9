"""The graphs of a job or a node, with zoom and pan."""

import asyncio
import math
import time
from functools import partial
from typing import Literal, NamedTuple

from textual.geometry import Size

from backend.api.history import Graphs, Metric, ShowGraphs
from backend.api.jobs import JobDetail, ShowJob
from backend.api.nodes import NodeDetail, ShowNode
from backend.model.errors import CorralError
from console import words
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.spans import Line, fit, joined
from console.theme import SERIES, series
from console.widgets.chart import AXIS_WIDTH, Chart, draw_chart, finite, load_plotter, plotter_loaded
from console.widgets.dialogs import Choice, Picker
from console.widgets.pane import Pane, centred

HOUR, DAY = 3600, 86400
SPANS = (60, 120, 300, 900, HOUR, 3 * HOUR, 12 * HOUR, DAY, 3 * DAY, 7 * DAY, 30 * DAY, 90 * DAY, 365 * DAY)
SETTLE_SECONDS = 0.15  # a cursor that is passing through asks for nothing
MOST_CURVES = 2 * SERIES
BASICS = {"cpu": "CPU", "mem": "Memory"}
GUTTER = 2


class Subject(NamedTuple):
    kind: Literal["job", "node"]
    name: str


class GraphsPane(Pane):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Graphs")
        self.subject: Subject | None = None
        self.span: float = SPANS[1]
        self.end: float | None = None  # None: the latest samples
        self.moment: float | None = None
        self.per_node = False
        self.extra: str | None = None
        self._graphs: Graphs | None = None
        self._graphed: Subject | None = None  # whose graphs those are
        self._detail: JobDetail | NodeDetail | None = None
        self._drawing: list[Line] = []
        self._drawn_from: object = None
        self._pending = False
        self._graphs_feed = Feed(desk.link, self._receive_graphs, self._refused)
        self._job_feed: Feed[JobDetail] = Feed(desk.link, self._receive_detail)
        self._node_feed: Feed[NodeDetail] = Feed(desk.link, self._receive_detail)

    def follow(self, subject: Subject | None) -> None:
        if subject != self.subject:
            delay = SETTLE_SECONDS if self.subject else 0
            self.subject = subject
            self._ask(delay)
            if subject is None:
                self._graphs = self._graphed = self.problem = None
                self._schedule()

    def spans(self) -> list[float]:
        retention = max(self.desk.link.session.retention, SPANS[0])
        return [*(span for span in SPANS if span < retention), retention]

    def cover(self, seconds: float) -> None:
        """Zooms out to hold so much."""
        self.span = min(max(self.span, math.ceil(seconds / 60) * 60), self.spans()[-1])
        self._ask()

    def jump_to(self, moment: float) -> None:
        self.moment, self.span = moment, SPANS[2]
        self.end = moment + self.span / 4
        self._ask()

    def _job(self) -> JobDetail | None:
        """The details of the job that is graphed, once they have come."""
        detail = self._detail
        return detail if isinstance(detail, JobDetail) and self._graphed == ("job", detail.row.id) else None

    def _ended(self) -> float | None:
        return detail.row.ended if (detail := self._job()) else None

    def _zoom(self, step: int) -> None:
        spans = self.spans()
        if step > 0:
            span = min((span for span in spans if span > self.span), default=spans[-1])
        else:
            span = max((span for span in spans if span < self.span), default=spans[0])
        if self.end is not None:
            visible = self.moment is not None and self.end - self.span <= self.moment <= self.end
            pivot = self.moment if self.moment and visible else self.end - self.span / 2
            self.end = pivot + (self.end - pivot) * span / self.span
        self.span = span
        self._pan(0)

    def _pan(self, step: int) -> None:
        latest = self._ended() or time.time()
        oldest = time.time() - self.spans()[-1]
        end = max(min(self.end or latest, latest) + step * self.span / 2, oldest + self.span)
        self.end = None if end >= latest else end
        self._ask()

    def _go_live(self) -> None:
        self.end = self.moment = None
        self._ask()

    def _toggle_per_node(self) -> None:
        self.per_node = not self.per_node
        self._ask()

    def _pick_metric(self) -> None:
        others = [
            metric for metric in (self._graphs.available if self._graphs else ()) if metric.name not in BASICS
        ]
        choices = [Choice(metric.name, metric.name, metric.unit) for metric in others]
        self.desk.show(Picker("Graph beside CPU and memory", [*choices, Choice("", "none")]), self._set_extra)

    def _set_extra(self, name: str) -> None:
        self.extra = name or None
        self._ask()

    def graph_handlers(self) -> Handlers:
        """These work from any pane of the screen."""
        if self.subject is None:
            return {}
        handlers: Handlers = {
            "zoom-in": partial(self._zoom, -1),
            "zoom-out": partial(self._zoom, 1),
            "earlier": partial(self._pan, -1),
            "later": partial(self._pan, 1),
            "live": self._go_live,
            "metric": self._pick_metric,
        }
        return handlers | ({"per-node": self._toggle_per_node} if self.subject.kind == "job" else {})

    def handlers(self) -> Handlers:
        arrows = {"up": "zoom-in", "down": "zoom-out", "left": "earlier", "right": "later", "bottom": "live"}
        own = self.graph_handlers()
        return {arrow: own[action] for arrow, action in arrows.items() if own}

    def wheeled(self, direction: int) -> None:
        self._zoom(direction)

    def placed(self) -> None:
        self._ask()
        self._schedule()

    def _metrics(self) -> tuple[str, ...]:
        return (*BASICS, *filter(None, [self.extra]))

    def _cell(self, count: int) -> tuple[Size, bool]:
        """The size of each chart, and whether they are stacked."""
        width, height = self.inner
        if height // count >= 5 and width < 7 * height:
            return Size(width, height // count), True
        return Size((width - GUTTER * (count - 1)) // count, height), False

    def _ask(self, delay: float = 0) -> None:
        kind, name = self.subject if self.subject and self.area else (None, "")
        request = ShowGraphs(
            job=name if kind == "job" else None,
            node=name if kind == "node" else None,
            metrics=self._metrics(),
            per_node=self.per_node and kind == "job",
            span=self.span,
            end=self.end,
            points=max(10, 2 * (self._cell(len(self._metrics()))[0].width - AXIS_WIDTH)),
            follow=self.end is None,
        )
        self._job_feed.ask(ShowJob(id=name, follow=True) if kind == "job" else None, delay)
        self._node_feed.ask(ShowNode(name=name) if kind == "node" else None, delay)
        self._graphs_feed.ask(request if kind else None, delay)

    def _receive_graphs(self, graphs: Graphs) -> None:
        self._graphs, self._graphed, self.problem = graphs, self.subject, None
        self._schedule()

    def _receive_detail(self, detail: JobDetail | NodeDetail) -> None:
        before, self._detail = (self._marks(), self._ended()), detail
        if (self._marks(), self._ended()) != before:
            self._schedule()

    def _refused(self, error: CorralError) -> None:
        self._graphs, self._graphed, self.problem = None, self.subject, str(error)
        self._schedule()

    def _marks(self) -> tuple[dict[str, float | None], tuple[tuple[float, float | None], ...]]:
        """The limits by metric, and the suspended spans."""
        detail = self._detail
        if isinstance(detail, NodeDetail) and self._graphed == ("node", detail.row.name):
            return {"cpu": detail.row.cpus, "mem": detail.row.mem_total}, ()
        if detail := self._job():
            job, nodes = detail.row, max(1, len(detail.row.nodes))
            shown = 1 if self.per_node else nodes
            return {
                "cpu": job.cpus / nodes * shown,
                "mem": job.mem_limit and job.mem_limit * shown,
            }, detail.pauses
        return {}, ()

    def _schedule(self) -> None:
        if self.area and not self._pending:
            self._pending = True
            self.desk.link.spawn(self._plot())

    async def _plot(self) -> None:
        """Apart from `redraw`, so that no key waits for plotext; keys also get in between two charts."""
        if self._graphs and not plotter_loaded.is_set():
            await asyncio.sleep(SETTLE_SECONDS)  # lets the first frame out
            await asyncio.to_thread(load_plotter)
        self._pending = False
        graphs, (limits, pauses), inner = self._graphs, self._marks(), self.inner
        self._drawn_from = drawn_from = object()
        sampled = graphs and any(finite(line.values) for line in graphs.lines)
        metrics = list(dict.fromkeys(line.metric for line in graphs.lines)) if graphs and sampled else []
        size, stacked = self._cell(max(1, len(metrics)))
        charts = []
        for metric in metrics:
            assert graphs
            charts.append(self._chart(graphs, metric, size, limits.get(metric.name), pauses))
            await asyncio.sleep(0)
        if self._drawn_from is drawn_from and self.inner == inner:
            if stacked:
                self._drawing = [line for chart in charts for line in chart]
            else:
                self._drawing = [joined(row, (" " * GUTTER, "")) for row in zip(*charts, strict=True)]
            self.redraw()

    def _chart(
        self,
        graphs: Graphs,
        metric: Metric,
        size: Size,
        limit: float | None,
        pauses: tuple[tuple[float, float | None], ...],
    ) -> list[Line]:
        lines = [line for line in graphs.lines if line.metric == metric]
        own = metric.name if metric.name in BASICS else "accent"
        heading: list[Line] = [((BASICS.get(metric.name, metric.name), f"{own} bold"),)]
        if len(lines) == 1:
            curves = [(lines[0].values, own)]
            values = finite(lines[0].values)
            now = finite(lines[0].values[-3:])
            unit = " cores" * (metric.unit == "cores")
            if now and self.end is None and self._ended() is None:
                heading.append(((words.quantity(now[-1], metric.unit) + unit, "bold"),))
            heading.append(((f"peak {words.quantity(max(values, default=None), metric.unit)}", "dim"),))
        else:
            busiest = sorted(lines, key=lambda line: -max(finite(line.values), default=0))[:MOST_CURVES]
            shown = [line for line in lines if any(line is other for other in busiest)]
            curves = [(line.values, series(index)) for index, line in enumerate(shown)]
            if len(shown) < len(lines):
                heading.append(((f"top {len(shown)} of {len(lines)}", "dim"),))
            heading += [((f"━ {line.node}", series(index)),) for index, line in enumerate(shown)]
        word = "total" if self._graphed and self._graphed.kind == "node" else "limit"
        chart = Chart(metric.unit, graphs.start, graphs.step, curves, limit, word, pauses, self.moment)
        drawn = [joined(heading, ("  ", "")), *draw_chart(chart, size.width, size.height - 1)]
        return [fit(line, max(1, size.width)) for line in drawn + [()] * (size.height - len(drawn))]

    def body(self) -> list[Line]:
        if self._drawing:
            return self._drawing
        if self.subject is None:
            return centred(["Select a job or a node to see its graphs."], self.inner)
        if self.problem or not self._graphs or self._pending:
            return centred([self.problem or "Loading…"], self.inner)
        if (detail := self._job()) and detail.row.started is None:
            return centred(["Its graphs begin when it starts."], self.inner)
        if detail and detail.row.ended and (detail.row.run_seconds or 0) < 2:
            return centred(["It ended before its first sample."], self.inner)
        key = self.desk.keymap.shown("zoom-out")
        return centred(["No samples in this span.", key and f"Press {key} to zoom out."], self.inner)

    def caption(self) -> Line:
        if self._graphed is None:
            return ()
        name = f" {detail.row.name}" if (detail := self._job()) else ""
        return (
            (" ".join(self._graphed) + name, ""),
            ("  per node" * (self.per_node and bool(name)), "accent"),
        )

    def position(self) -> Line:
        if self._graphed is None:
            return ()
        span = words.duration(self.span)
        if self.end is None:
            return ((f"last {span}", "dim"),)
        live = self.desk.hint("live", "latest")
        return ((f"{span} to {words.moment(self.end)}", "warn"), (live and f" · {live}", "dim"))

    def footnote(self) -> Line:
        return () if self.moment is None else ((f"┃ event at {words.moment(self.moment)}", "accent"),)
