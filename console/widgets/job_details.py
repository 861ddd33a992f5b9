"""The facts, processes and steps of one job."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from backend.api.jobs import JobDetail, ListProcesses, Process, Processes
from backend.model.jobs import ENDED, JobState, Task
from backend.model.units import format_cpu_list
from console import words
from console.desk import Desk
from console.link import Feed
from console.processes import DEEPEST_INDENT, as_tree
from console.spans import Line, joined
from console.widgets.columns import Column, number_column, plain
from console.widgets.facts import fact, listed
from console.widgets.jobs import job_state
from console.widgets.pane import TextPane
from console.widgets.sources import ListTable

MOST_SHARES = 8


class JobFacts(TextPane):
    """The most telling lines come first, for a small screen."""

    def __init__(self, desk: Desk, job_id: str) -> None:
        super().__init__(desk, f"Job {job_id}")
        self.detail: JobDetail | None = None

    def caption(self) -> Line:
        if self.detail is None:
            return ()
        job = self.detail.row
        return joined([((job.name, "bold"),), job_state(job), ((job.user, ""),), ((job.queue, "dim"),)])

    def _short(self, path: str | None) -> str:
        home = os.environ.get("HOME", "").rstrip("/")
        if path and home and not self.desk.host and f"{path}/".startswith(f"{home}/"):
            return "~" + path.removeprefix(home)
        return path or ""

    def text(self, width: int) -> list[Line]:
        if self.detail is None:
            return []
        detail, job = self.detail, self.detail.row
        ended = job.state in ENDED
        flags = [f"it {words.FLAG_MEANINGS.get(flag, flag)}" for flag in words.telling_flags(job)]
        limit = job.mem_limit and f"limit {words.size(job.mem_limit)}{' a node' * (len(job.nodes) > 1)}"
        on_limit = f" (then {detail.ask.on_limit})" * (self.desk.link.session.kind == "native")
        memory = listed(
            job.mem is not None and f"{words.size(job.mem)} now",
            job.mem_peak is not None and f"peak {words.size(job.mem_peak)}",
            f"{limit}{on_limit}" if limit else "no limit",
        )
        cpu = listed(
            f"{job.cpus} asked" if job.cpu is None else f"{words.cores(job.cpu)} of {job.cpus} in use",
            job.cpu_seconds is not None and f"{words.duration(job.cpu_seconds)} of CPU time",
        )
        run = listed(
            job.run_seconds is not None and f"ran {words.duration(job.run_seconds)}",
            f"limit {words.duration(job.time_limit)}" if job.time_limit else "no limit",
            not ended and job.time_left is not None and f"{words.duration(job.time_left)} left",
            detail.resume_at and f"resumes at {words.moment(detail.resume_at)}",
        )
        moments = {"submitted": job.submitted, "started": job.started, "ended": job.ended}
        places = [
            " ".join(
                [share.node, *[f"(CPU {format_cpu_list(share.cpus)})"] * bool(share.cpus), *share.devices]
            )
            for share in detail.shares[: MOST_SHARES + 1]
        ]
        used = words.efficiency(detail.efficiency)
        exit_status = job.exit_status is not None and f"status {words.exit_status(job.exit_status)}"
        if exit_status and job.reason.endswith(exit_status):
            exit_status = False
        return [
            *fact("Why", words.reason(job), width, "bad bold" if job.state is JobState.ERROR else "bold"),
            *fact(
                "Exit",
                listed(exit_status, job.resubmitted_as and f"runs again as job {job.resubmitted_as}"),
                width,
            ),
            *fact("Note", listed(job.stale and "its samples are stale", *flags, job.forecast), width, "warn"),
            *fact("Memory", memory, width),
            *fact("CPU", cpu, width),
            *fact("Time", run, width),
            *fact(
                "Nodes", listed(*places) if len(places) <= MOST_SHARES else words.node_set(job.nodes), width
            ),
            *fact("Used", used * (used != words.UNKNOWN), width),
            *fact(
                "When", listed(*(at and f"{what} {words.moment(at)}" for what, at in moments.items())), width
            ),
            *fact("Command", (detail.command or "")[:2000], width),
            *fact("Folder", self._short(detail.directory), width),
            *fact("Output", self._short(detail.output), width),
        ]


class Branch(NamedTuple):
    """A process in the tree."""

    node: str
    pid: int
    name: str
    state: str
    cpu: float | None
    mem: int
    twigs: str


def process_tree(processes: Sequence[Process]) -> list[Branch]:
    tree = []
    stems: list[str] = []  # what each ancestor leaves in the margin, by depth
    for process, depth, last in as_tree(processes):
        stems[depth:] = ["  " if last else "│ "]
        twigs = "".join(stems[max(1, depth - DEEPEST_INDENT) : depth]) + ("└ " if last else "├ ") * bool(
            depth
        )
        tree.append(
            Branch(process.node, process.pid, process.name, process.state, process.cpu, process.rss, twigs)
        )
    return tree


PROCESS_COLUMNS: tuple[Column[Branch], ...] = (
    Column("NODE", lambda process, _: plain(process.node, "dim"), 10, 2, most=24),
    Column("PID", lambda process, _: plain(str(process.pid)), 7, 0, number=True),
    Column("S", lambda process, _: plain(process.state, "good" if process.state == "R" else "dim"), 1, 1),
    number_column("CPU", "cpu", words.cores, 5, 0),
    number_column("RSS", "mem", words.size, 8, 0),
    Column("TREE", lambda process, _: ((process.twigs, "faint"), (process.name, "")), 12, 0, most=80),
)


class ProcessesTable(ListTable[Branch]):
    noun = "process"

    def __init__(self, desk: Desk, job_id: str) -> None:
        super().__init__(desk, "Processes", PROCESS_COLUMNS)
        self._request = ListProcesses(id=job_id, follow=True)
        self._unreachable: list[str] = []
        self._job_runs = False
        self._feed = Feed(desk.link, self._receive, self.failed)

    def set_running(self, running: bool) -> None:
        self._job_runs = running
        if not running:
            self.selected = None
            self.load([])
        self.placed()

    def placed(self) -> None:
        self._feed.ask(self._request if self.area and self._job_runs else None)

    def _receive(self, found: Processes) -> None:
        self._unreachable = found.unreachable
        self.load(process_tree(found.processes))

    def identity(self, row: Branch) -> str:
        return f"{row.pid} on {row.node}"

    def step_back(self) -> Callable[[], None] | None:
        return super().step_back() or (partial(self.sort_by, None, False) if self.sort else None)

    def footnote(self) -> Line:
        silent = self._unreachable and ((f"no answer from {words.node_set(self._unreachable)}", "warn"),)
        return silent or super().footnote()

    def nothing(self) -> list[str]:
        return ["No processes." if self._job_runs else "It has processes only while it runs."]


def _task_state(task: Task, _: int) -> Line:
    if task.exit_status is None:
        return (("● running", "good"),)
    return ((f"exit {words.exit_status(task.exit_status)}", "bad" if task.exit_status else "dim"),)


STEP_COLUMNS: tuple[Column[Task], ...] = (
    Column("STEP", lambda task, _: plain(f"{task.step}.{task.task}", "bold"), 6, 0, most=10),
    Column("NODE", lambda task, _: plain(task.node, "dim"), 10, 1, most=24),
    Column("NAME", lambda task, _: plain(task.name), 12, 0, most=32),
    Column("STATE", _task_state, 10, 0, most=22),
    Column("CPU TIME", lambda task, _: plain(words.duration(task.usage.cpu_seconds)), 8, 3, number=True),
    Column("PEAK", lambda task, _: plain(words.size(task.usage.mem_peak)), 8, 2, number=True),
    Column("REASON", lambda task, _: plain(task.reason, "dim"), 10, 4, most=120),
)


class StepsTable(ListTable[Task]):
    noun = "step"

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Steps", STEP_COLUMNS)

    def identity(self, row: Task) -> str:
        return f"{row.step}.{row.task} on {row.node}"

    def nothing(self) -> list[str]:
        return ["No steps.", self.desk.hint("job-exec", "runs one inside the job")]
