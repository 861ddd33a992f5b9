"""One job: why it is as it is, its graphs, output, processes, steps and events."""

from textual.geometry import Region, Size

from backend.api.jobs import JobDetail, ShowJob
from backend.model.jobs import ENDED, STARTED
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.operations.jobs import JOB_OPERATIONS, job_target
from console.operations.targets import Selection, bind
from console.screens.view import Tiles, View, beside, stacked
from console.widgets.events import EventsTable
from console.widgets.graphs import GraphsPane, Subject
from console.widgets.job_details import JobFacts, ProcessesTable, StepsTable
from console.widgets.output import OutputPane


class JobView(View):
    def __init__(
        self,
        desk: Desk,
        job_id: str,
        moment: float | None = None,
        output: bool = False,
        key: int | None = None,
    ) -> None:
        self._facts = JobFacts(desk, job_id)
        self._output = OutputPane(desk, job_id)
        self._processes = ProcessesTable(desk, job_id)
        self._steps = StepsTable(desk)
        self._events = EventsTable(desk, job=job_id, jump=self.jump_to)
        graphs = GraphsPane(desk)
        super().__init__(
            desk, graphs, [self._output, self._processes, self._steps, self._events, graphs, self._facts]
        )
        self.enlarged = output
        self._request = ShowJob(id=job_id, key=key, follow=True)
        self._feed = Feed(desk.link, self._receive, self._facts.failed)
        graphs.follow(Subject("job", job_id))
        if moment is not None:
            graphs.jump_to(moment)

    def retile(self, terminal: Size) -> None:
        self._feed.ask(self._request if terminal else None)
        super().retile(terminal)

    def _receive(self, detail: JobDetail) -> None:
        job, before = detail.row, self._facts.detail
        if job.id != self._request.id and "~" in job.id:
            # A scheduler gave the id to a later run, whose graphs and output must not appear here.
            self.desk.navigator.reopen_job(job.id, self.graphs.moment)
            return
        self._facts.detail = detail
        self._steps.load(detail.tasks)
        self._processes.set_running(job.state in STARTED)
        if before is None and self.graphs.moment is None:
            self.graphs.cover(
                (job.run_seconds or 0) + sum((end or start) - start for start, end in detail.pauses)
            )
        if before is None and not detail.mine and not self.enlarged:
            self.activate(self._processes)
        if before is None or before.row.state != job.state:
            self.desk.navigator.rearrange()
        else:
            self._facts.redraw()

    def _show_output(self) -> None:
        self.enlarged = True
        self.activate(self._output)

    def handlers(self) -> Handlers:
        handlers = super().handlers() | {"job-output": self._show_output}
        if detail := self._facts.detail:
            bound = bind(JOB_OPERATIONS, self.desk, lambda: Selection([job_target(detail.row)]))
            if detail.mine:
                handlers |= {"job-requeue": bound["job-requeue"]} if detail.row.state in ENDED else bound
        return handlers

    def tiles(self, body: Region) -> Tiles:
        facts, graphs, output, events = self._facts, self.graphs, self._output, self._events
        processes, steps = self._processes, self._steps
        if body.height < 18:
            top, bottom = stacked(body, 1, 1)
            return {(output, processes, steps, events, graphs): bottom, (facts,): top}
        if body.width < 120 or body.height < 30:
            top, middle, bottom = stacked(body, 6, 7, 7)
            return {(output, processes, steps, events): bottom, (facts,): top, (graphs,): middle}
        top, rest = body.split_horizontal(min(14, body.height // 3))
        middle, bottom = stacked(rest, 1, 1)
        (facts_area, events_area), (left, right) = beside(top, 1, 1), beside(bottom, 3, 2)
        tiles: Tiles = {(output,): left, (processes, steps): right}
        if right.height >= 20:
            above, below = stacked(right, 2, 1)
            tiles = {(output,): left, (processes,): above, (steps,): below}
        return tiles | {(facts,): facts_area, (events,): events_area, (graphs,): middle}
