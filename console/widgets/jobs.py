"""The table of jobs, and of their sums by user or queue."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

from backend.api.jobs import Grouping, GroupRow, JobRow, JobWindow, WatchGroups, WatchJobs
from backend.model.jobs import ENDED, JobState
from console import words
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.operations.jobs import JOB_OPERATIONS, job_target
from console.operations.targets import Target, bind
from console.spans import Line, joined, sparkline
from console.widgets.columns import Column, gauge, number_column, plain, share
from console.widgets.help import FILTER_EXAMPLE
from console.widgets.sources import ListTable, Window, WindowTable

STATE_ROLES = {
    JobState.WAITING: "dim",
    JobState.HOLD: "warn",
    JobState.LAUNCHING: "accent",
    JobState.RUNNING: "good",
    JobState.SUSPENDED: "paused",
    JobState.RESUMING: "paused",
    JobState.FINISHING: "accent",
    JobState.TERMINATED: "dim",
    JobState.ERROR: "bad",
}
SOON_SECONDS = 300


def job_state(job: JobRow) -> Line:
    if job.state is JobState.TERMINATED and job.exit_status:
        return ((f"! {words.job_state(job)}", "warn"),)
    return ((f"{words.JOB_SIGNS[job.state]} {words.job_state(job)}", STATE_ROLES[job.state]),)


def job_note(job: JobRow) -> Line:
    """What is pressing comes first, since a narrow column shows only the start."""
    flags = words.flags(job)
    flag_roles = "bad" if "at-limit" in job.flags else "dim" if flags == "underused" else "warn"
    reason_roles = "bad" if job.state is JobState.ERROR else "warn" if job.exit_status else "dim"
    parts = [(flags, flag_roles), (job.forecast or "", "warn"), (words.reason(job), reason_roles)]
    return joined((part,) for part in sorted(parts, key=lambda part: part[1] == "dim") if part[0])


def _cpu(job: JobRow, _: int) -> Line:
    return (*plain(words.cores(job.cpu), "dim" if job.stale else ""), (f"/{job.cpus}", "dim"))


def _cpu_trend(job: JobRow, width: int) -> Line:
    return ((sparkline(job.cpu_recent, max(job.cpus, 1), width), "cpu"),)


def _mem(job: JobRow, _: int) -> Line:
    return plain(words.size(job.mem), "dim" if job.stale else "")


def _mem_trend(job: JobRow, width: int) -> Line:
    top = (job.mem_limit or 0) * len(job.nodes) or 2 * max(filter(None, job.mem_recent), default=1)
    return ((sparkline(job.mem_recent, top, width), "mem"),)


def _time_left(job: JobRow, _: int) -> Line:
    left = None if job.state in ENDED else job.time_left
    return plain(words.duration(left), "warn" if left is not None and left < SOON_SECONDS else "")


COLUMNS: tuple[Column[JobRow], ...] = (
    Column("ID", lambda job, _: plain(job.id, "bold"), 12, 0, "key", most=24),
    Column("NAME", lambda job, _: plain(job.name), 12, 0, "name", most=32),
    Column("USER", lambda job, _: plain(job.user), 8, 2, "user", most=16),
    Column("QUEUE", lambda job, _: plain(job.queue, "dim"), 9, 9, "queue", most=16),
    Column("STATE", lambda job, _: job_state(job), 17, 0, "state", most=28),
    Column("NODES", lambda job, _: plain(words.node_set(job.nodes)), 12, 4, "nodes", most=28),
    Column("CPU", _cpu, 15, 0, "cpu", most=15, number=True, largest_first=True),
    Column("", _cpu_trend, 10, 6),
    Column("MEM", _mem, 8, 0, "mem", number=True, largest_first=True),
    Column("", _mem_trend, 10, 10),
    Column(
        "OF LIMIT",
        lambda job, w: gauge(job.mem_fraction, w, "mem"),
        10,
        1,
        "mem_fraction",
        largest_first=True,
    ),
    number_column("LIMIT", "mem_limit", words.size, 8, 11),
    number_column("PEAK", "mem_peak", words.size, 8, 12),
    number_column("TIME", "run_seconds", words.duration, 6, 7),
    Column("LEFT", _time_left, 6, 5, "time_left", number=True),
    number_column("SUBMITTED", "submitted", words.moment, 12, 13),
    Column("NOTE", lambda job, _: job_note(job), 11, 3, "reason", most=200, largest_first=True),
)


class JobsTable(WindowTable[JobRow]):
    noun = "job"
    filter_example = FILTER_EXAMPLE
    markable = True

    def __init__(self, desk: Desk, node: str | None = None) -> None:
        """With `node`, the jobs on that node, the hungriest first."""
        super().__init__(desk, "Jobs", COLUMNS, "mem" if node else "key")
        self.descending = node is not None
        self.finished = False
        self._node = node
        self._cut = False

    def identity(self, row: JobRow) -> int:
        return row.key

    def target(self, row: JobRow) -> Target:
        return job_target(row)

    def window_request(self, filter: str, **window: Any) -> WatchJobs:
        return WatchJobs(filter=filter, node=self._node, finished=self.finished, **window)

    def receive(self, window: Window) -> None:
        self._cut = isinstance(window, JobWindow) and window.finished_cut
        super().receive(window)

    def opener(self, row: JobRow) -> Callable[[], None]:
        return partial(self.desk.navigator.open_job, row.id)

    def toggle_finished(self) -> None:
        self.finished = not self.finished
        self.sort_by(self.sort, self.finished if self.sort == "key" else self.descending)
        self.desk.navigator.rearrange()

    def handlers(self) -> Handlers:
        handlers = super().handlers() | {"finished": self.toggle_finished}
        session = self.desk.link.session
        if self.selected and self.selected.user != session.user and not session.admin and not self.marks:
            return handlers
        if self.selected is not None:
            handlers["job-output"] = partial(self.desk.navigator.open_job, self.selected.id, output=True)
        if self.has_targets():
            handlers |= bind(JOB_OPERATIONS, self.desk, self.selection)
        return handlers

    def caption(self) -> Line:
        finished = "  with the latest finished" if self._cut else "  with finished"
        shares = self._node and self.total and f"  use on {self._node}"
        return (*super().caption(), (shares or "", "dim"), (finished * self.finished, "accent"))

    def about(self, row: JobRow) -> Line:
        return job_note(row)

    def nothing(self) -> list[str]:
        where = f" on {self._node}" if self._node else ""
        hints = [("run", "runs a job"), *[("finished", "shows finished jobs")] * (not self.finished)]
        return [f"No jobs{where}.", self.desk.hints(*hints)]


GROUP_COLUMNS: tuple[Column[GroupRow], ...] = (
    Column("NAME", lambda group, _: plain(group.name, "bold"), 14, 0, "name", most=32),
    number_column("JOBS", "jobs", "{:,}".format, 8, 0),
    number_column("RUNNING", "running", "{:,}".format, 8, 1),
    number_column("WAITING", "waiting", "{:,}".format, 8, 2),
    number_column("CPUS", "cpus", "{:,}".format, 7, 3),
    number_column("CPU", "cpu", words.cores, 7, 0),
    Column("BUSY", lambda group, width: gauge(share(group.cpu, group.cpus), width, "cpu", False), 15, 4),
    number_column("MEM", "mem", words.size, 9, 0),
)


class GroupsTable(ListTable[GroupRow]):
    """Sums of the jobs that match the jobs table's filter."""

    noun = "group"

    def __init__(self, desk: Desk, jobs: JobsTable) -> None:
        super().__init__(desk, "Jobs", GROUP_COLUMNS, "jobs")
        self.descending = True
        self.by: Grouping | None = None
        self._jobs = jobs
        self._feed: Feed[list[GroupRow]] = Feed(desk.link, self.load, self.failed)

    def group_by(self, by: Grouping | None) -> None:
        self.by, self.title, self.filter = by, f"Jobs by {by}", ""
        self.everything = self.total = None
        self.start_over()
        self.placed()

    def placed(self) -> None:
        self._feed.ask(
            WatchGroups(by=self.by, filter=self._jobs.applied_filter) if self.area and self.by else None
        )

    def identity(self, row: GroupRow) -> str:
        return row.name

    def opener(self, row: GroupRow) -> Callable[[], None]:
        narrowed = f"{self._jobs.applied_filter} {self.by}:{shlex.quote(row.name)}"
        return partial(self.desk.navigator.open_tab, "jobs", narrowed)

    def caption(self) -> Line:
        within = self._jobs.applied_filter
        return (*super().caption(), (within and f"  of {within}", "warn"))

    def nothing(self) -> list[str]:
        return ["No jobs.", self.desk.hint("group", "changes the grouping")]
