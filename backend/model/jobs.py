"""A job's record. Times are seconds since the epoch; sizes are bytes."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

OnLimit = Literal["kill", "suspend", "warn"]
JobType = Literal["idempotent", "noop"]
Pauses = tuple[tuple[float, float | None], ...]  # each from and until; None while it lasts

MAX_PATH = 4095
SHOWN_COMMAND = 2000  # characters of it that a job's record keeps


class JobState(StrEnum):
    WAITING = "Waiting"
    HOLD = "Hold"
    LAUNCHING = "Launching"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    RESUMING = "Resuming"
    FINISHING = "Finishing"
    TERMINATED = "Terminated"
    ERROR = "Error"


QUEUED = frozenset({JobState.WAITING, JobState.HOLD})
FROZEN = frozenset({JobState.SUSPENDED, JobState.RESUMING})
STARTED = FROZEN | {JobState.RUNNING}
ON_NODES = STARTED | {JobState.LAUNCHING, JobState.FINISHING}
ENDED = frozenset({JobState.TERMINATED, JobState.ERROR})


class Ask(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a job asked for. CPUs, memory and devices are per node."""

    nodes: int = 1
    on: str | None = None  # a node set to choose from
    cpus: int = 1
    mem: int | None = None
    vmem: int | None = None
    time: float | None = None
    on_limit: OnLimit = "kill"
    at: float | None = None
    type: JobType | None = None
    interactive: bool = False
    borrow: bool = False
    devices: tuple[str, ...] = ()  # a kind ("gpu"), a kind and a count ("gpu:2"), or a device's name
    temp_user: bool = False
    notify: str | None = None


class Launch(Struct, frozen=True, kw_only=True):
    """How to start a command. Arguments and variables are bytes, as they are to the kernel."""

    command: list[bytes]
    directory: str
    environment: list[bytes]  # NAME=VALUE
    umask: int = 0o022


class Share(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a job holds on one node."""

    node: str
    cpus: tuple[int, ...] = ()  # empty where a scheduler does not say
    mems: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Totals over a job's nodes, or for one task."""

    cpu_user: float | None = None
    cpu_system: float | None = None
    mem_peak: int | None = None
    vmem_peak: int | None = None
    major_faults: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None

    @property
    def cpu_seconds(self) -> float | None:
        return None if self.cpu_user is None else self.cpu_user + (self.cpu_system or 0)


class Task(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One process tree of a step. Step 0 is the job's own command."""

    step: int
    task: int
    node: str
    name: str
    exit_status: int | None = None  # None while it runs
    reason: str = ""
    usage: Usage = Usage()


class Resize(Struct, frozen=True):
    """A change that the nodes have not all confirmed. Until then the job holds both the old and the new."""

    ask: Ask
    shares: tuple[Share, ...]


class Control(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What the native cluster must remember to carry on after a crash."""

    gid: int = 0
    tries: int = 1
    output_template: str | None = None  # as the user gave it; None is corral-ID.out
    start_sent: bool = False  # the command may have started, so it must never be resubmitted
    killed: bool = False
    requeue: bool = False
    held_by_admin: bool = False
    at_limit: bool = False  # frozen by its own memory limit
    resume_at: float | None = None
    ending: str | None = None  # the event to raise once a Finishing job is cleaned up
    borrowed_from: tuple[int, ...] = ()
    temp_uid: int | None = None
    steps: int = 0
    resize: Resize | None = None
    unclean: tuple[str, ...] = ()  # nodes that did not confirm its clean-up


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    key: int  # unique for ever; a scheduler may use one id for several runs
    id: str
    name: str
    user: str
    uid: int
    queue: str
    state: JobState
    reason: str
    submitted: float
    ask: Ask = Ask()
    scheduler_state: str | None = None
    labels: tuple[str, ...] = ()  # what the scheduler's cgroups call it
    run: int = 0  # how often the scheduler had requeued it
    cpus: int | None = None  # over all nodes, where a scheduler says
    array_size: int = 1  # how many tasks a folded array row stands for
    command: str = ""  # for display
    directory: str = ""
    output: str | None = None
    shares: tuple[Share, ...] = ()  # the first runs the command
    started: float | None = None
    ended: float | None = None
    pauses: Pauses = ()
    exit_status: int | None = None
    resubmitted_as: str | None = None
    usage: Usage | None = None  # set when it ends
    tasks: tuple[Task, ...] = ()  # set when it ends
    control: Control = Control()

    @property
    def nodes(self) -> list[str]:
        return [share.node for share in self.shares]

    @property
    def cpu_count(self) -> int:
        return self.cpus or sum([len(share.cpus) for share in self.shares]) or self.ask.cpus * self.ask.nodes

    def with_control(self, **fields: object) -> Job:
        return replace(self, control=replace(self.control, **fields))

    def run_seconds(self, now: float) -> float | None:
        """Time spent running; suspended time does not count."""
        if self.started is None:
            return None
        end = self.ended or now
        paused = sum((stop or end) - start for start, stop in self.pauses)
        return max(0.0, end - self.started - paused)


def pauses_until(pauses: Pauses, end: float) -> Pauses:
    return tuple((start, min(stop or end, end)) for start, stop in pauses if start < end)
