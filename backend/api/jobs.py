"""Requests about jobs."""

from typing import Literal

from msgspec import Struct, field

from backend.api.request import Outcome, Request
from backend.model.jobs import Ask, JobState, Launch, Share, Task, Usage

JobVerb = Literal["suspend", "resume", "hold", "kill", "requeue", "signal", "set"]
Grouping = Literal["user", "queue"]


class JobRow(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A job with its latest sample. `cpu`, `mem` and `mem_peak` are totals; `mem_limit` is per node."""

    key: int
    id: str
    name: str
    user: str
    queue: str
    state: JobState
    reason: str
    submitted: float
    scheduler_state: str | None = None
    array_size: int = 1
    nodes: list[str] = []
    cpus: int = 1  # over all its nodes
    exit_status: int | None = None
    cpu: float | None = None
    cpu_seconds: float | None = None
    mem: int | None = None
    mem_peak: int | None = None
    mem_limit: int | None = None
    mem_fraction: float | None = None  # of the limit, on its fullest node
    run_seconds: float | None = None
    time_limit: float | None = None
    time_left: float | None = None
    started: float | None = None
    ended: float | None = None
    resubmitted_as: str | None = None
    flags: tuple[str, ...] = ()  # idle, underused, near-limit, unbalanced, at-limit
    forecast: str | None = None
    stale: bool = False
    cpu_recent: list[float | None] = []  # a value a second, oldest first; filled in windows only
    mem_recent: list[int | None] = []


class GroupRow(Struct, kw_only=True):
    """The jobs of one user or queue, summed."""

    name: str
    jobs: int
    running: int
    waiting: int
    cpus: int
    cpu: float | None
    mem: int | None


class JobWindow(Struct, kw_only=True):
    total: int  # rows that match
    offset: int  # the position of rows[0]
    rows: list[JobRow]
    anchor_at: int | None = None  # the anchor's position; None once it has left the list
    finished_cut: bool = False  # older finished jobs match too


class Efficiency(Struct, kw_only=True):
    """Fractions of what was asked; suspended time is left out."""

    cpu: float | None
    mem: float | None
    time: float | None


class JobDetail(Struct, kw_only=True):
    row: JobRow
    ask: Ask
    shares: tuple[Share, ...]
    pauses: tuple[tuple[float, float | None], ...]
    usage: Usage | None
    efficiency: Efficiency
    tasks: tuple[Task, ...]
    mine: bool  # the caller owns it or is an admin; otherwise the rest is None
    command: str | None
    directory: str | None
    output: str | None
    resume_at: float | None = None


class Process(Struct, kw_only=True, gc=False):
    node: str
    pid: int
    ppid: int
    name: str
    state: str
    cpu: float | None
    rss: int


class Processes(Struct, kw_only=True):
    processes: list[Process]
    unreachable: list[str] = []


class Output(Struct, kw_only=True):
    offset: int
    data: bytes
    size: int  # of the whole file


class Match(Struct, kw_only=True):
    offset: int | None  # where the matching line starts; None if there is none


class TaskOutput(Struct, kw_only=True, omit_defaults=True):
    """Output of one task; its last item has the exit status."""

    node: str
    task: int
    stdout: bytes = b""
    stderr: bytes = b""
    exit_status: int | None = None
    reason: str = ""


class Input(Struct, kw_only=True, omit_defaults=True):
    """Fed to a running `Attach`."""

    data: bytes = b""
    size: tuple[int, int] | None = None  # rows, columns


class Submit(Request[JobRow], kw_only=True):
    launch: Launch
    ask: Ask = Ask()
    name: str | None = None
    queue: str | None = None
    output: str | None = None
    hold: bool = False


class ListJobs(Request[list[JobRow]], kw_only=True):
    """Every matching job, oldest first, in pages."""

    filter: str = ""
    finished: bool = False


class WatchJobs(Request[JobWindow], kw_only=True):
    """A window of rows, sent again whenever it changes. To move it, cancel and ask anew.

    With an `anchor` (a job's key) the window moves with that job, which stays `anchor_row` rows from its top.
    """

    filter: str = ""
    node: str | None = None  # only its jobs, shown and sorted by what they use there
    finished: bool = False
    sort: str = "key"  # a field of JobRow
    descending: bool = False
    offset: int = 0
    limit: int = 100
    anchor: int | None = None
    anchor_row: int = 0


class WatchGroups(Request[list[GroupRow]], kw_only=True):
    by: Grouping
    filter: str = ""


class ShowJob(Request[JobDetail], kw_only=True):
    id: str
    key: int | None = None  # this very run, even if a scheduler has since given its id to another
    follow: bool = False


class ListProcesses(Request[Processes], kw_only=True):
    id: str
    follow: bool = False


class ReadOutput(Request[Output], kw_only=True):
    """From `offset` (negative: from the end) for `length` bytes, or to the end.

    With `follow`, goes on until the job has ended.
    """

    id: str
    offset: int = 0
    length: int | None = None
    follow: bool = False


class SearchOutput(Request[Match], kw_only=True):
    """The next line, after or before `offset`, that holds `text` in any letter case."""

    id: str
    text: str
    offset: int
    backwards: bool = False


class WaitForJob(Request[JobRow], kw_only=True):
    """Answers once the job is in `state`, or has ended; fails once `state` cannot come."""

    id: str
    state: JobState | None = None


class JobAction(Struct, frozen=True, kw_only=True, omit_defaults=True):
    verb: JobVerb
    duration: float | None = None  # suspend
    signal: int | None = None
    mem: int | None = None  # set
    cpus: int | None = None
    pin: tuple[int, ...] | None = None  # a cluster gets them sorted, each once
    time: float | None = None
    force: bool = False


class ActOnJobs(Request[Outcome], kw_only=True):
    """One outcome for each job, as its nodes confirm."""

    action: JobAction
    ids: list[str] = field(default_factory=list)
    where: str | None = None


class Exec(Request[TaskOutput], kw_only=True):
    """Runs a step: `tasks` tasks on each node of `on`, by default the job's first node."""

    id: str
    launch: Launch
    on: str | None = None
    tasks: int = 1
    cpus: int | None = None
    mem: int | None = None
    vmem: int | None = None
    time: float | None = None


class Attach(Request[TaskOutput], kw_only=True):
    """The terminal of an interactive job, once it runs. Takes `Input`; cancelling it hangs the job up."""

    id: str
    size: tuple[int, int]
