"""What the server and the agent say to each other about jobs.

Each frame is one line of JSON.

    server -> agent   {"id": 1, "op": NAME, "args": {...}}   a request; every one is idempotent
                      {"id": 1, "input": ...}                feeds a running request
                      {"id": 1, "cancel": true}
    agent -> server   {"id": 1, "chunk": ...}                any number, then one of
                      {"id": 1, "result": ...}
                      {"id": 1, "error": TEXT, "event": TYPE or null}
                      {"push": KIND, "body": ...}            dropped while the server is away
                      {"report": KIND, "seq": N, "body": ...}    sent again until acknowledged

Bytes travel as base64. Nodes' clocks are not trusted, so times about jobs are durations.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from .node_runs import Run


class DeviceSettings(TypedDict):
    name: str
    kind: str
    paths: list[str]


class JobSettings(TypedDict):
    """The `jobs` part of the settings in `hello`."""

    containment: Literal["auto", "processes"]
    cgroup: str | None
    devices: list[DeviceSettings]
    prologue: str | None
    epilogue: str | None
    hook_timeout: float
    kill_grace: float
    freeze_timeout: float
    cleanup_timeout: float
    max_processes: int
    tmp_root: str  # holds each job's TMPDIR and node file


class HeldJob(TypedDict):
    frozen: bool
    paused: bool  # frozen by its own memory limit
    overdue: bool  # frozen at its walltime, on a node other than the first
    started: bool  # its command was started here
    ended: bool  # and not yet forgotten
    known: bool  # False: a populated cgroup of which the agent has no record


class Inventory(TypedDict):
    """The `jobs` part of the answer to `hello`. `hardware` has the fields of the model's Hardware."""

    hardware: dict[str, object]
    jobs: dict[str, HeldJob]


class Limits(TypedDict):
    mem: int | None
    vmem: int | None
    time: float | None  # of running, counted from `start` on the first node and from `prepare` on the others


class Clock(TypedDict):
    """The answer to `job_clock(job)`. At its walltime the first node ends a job; the others become overdue.

    `set_clock(job, ran, release)` puts a node's clock right, and with `release` thaws an overdue share.
    `expire(job)` ends an overdue share as the first node ends its own.
    """

    ran: float
    state: Literal["running", "paused", "expired", "over"]  # over: its command ended, or met another limit


FEW_HOSTS = 64  # in a larger job, only the first node is told of the others


class JobHost(TypedDict):
    """How the server reaches a node, and the host key that it has verified."""

    address: str
    port: int
    key: str


class JobKey(TypedDict):
    private: str
    public: str
    hosts: dict[str, JobHost]


class Prepare(TypedDict):
    """`prepare`: containment, temporary directory, node file, key, user and prologue; all or nothing."""

    job: str
    uid: int
    gid: int
    user: str
    cpus: list[int]
    mems: list[int]
    devices: list[str]
    limits: Limits
    on_limit: Literal["kill", "suspend", "warn"]
    nodes: list[Run]  # all of the job's, for the node file
    key: JobKey | None
    temp_uid: int | None


class Command(TypedDict):
    command: list[str]  # base64, as is each NAME=VALUE of the environment
    environment: list[str]
    directory: str
    umask: int


class Start(TypedDict):
    """`start`: runs the job's command once, as step 0, and answers when it has been executed.

    An error that names an event means that the command never ran.
    """

    job: str
    launch: Command
    output: str | None  # None: on a terminal, which `attach` reaches


class Exec(TypedDict):
    """`exec`: runs tasks of a step, streaming `TaskOutput`. Cancelling it kills the step."""

    job: str
    step: int
    tasks: list[int]  # the ranks that run on this node
    total_tasks: int
    launch: Command
    cpus: int | None
    limits: Limits


class TaskOutput(TypedDict, total=False):
    task: int
    stdout: str
    stderr: str
    exit_status: int
    reason: str


class Change(TypedDict):
    """`set`: a memory limit below current use is refused, and nothing changes."""

    job: str
    cpus: list[int]
    mems: list[int]
    limits: Limits


class Tally(TypedDict):
    """The answer to `tally` and to `end`, with the fields of the model's Usage and Task (less `node`)."""

    usage: dict[str, float | None]
    tasks: list[dict[str, object]]


class Ended(Tally):
    """`end(job, note)` kills what is left, runs the epilogue and removes everything.

    `note` is first written to the job's output, where this node has it. The answer is kept until
    `forget(job)`. A job that the agent does not know gives an empty answer. Once a job has been ended,
    a late `prepare` or `start` of it is refused.
    """

    exit_status: int | None  # of the job's command, where it ran here
    failures: list[tuple[str, str]]  # event type and message, such as CPUSET_CLEAN_ERROR


class JobReport(TypedDict):
    """A report of kind `job`. A new agent repeats `exited` and `killed` for jobs that were not ended."""

    job: str
    what: Literal[
        "exited",  # the command ended by itself
        "killed",  # over a limit; everything of it on this node is dead or dying
        "paused",  # frozen on this node at its memory limit
        "overdue",  # frozen on this node, which is not the first, at its walltime
        "notice",  # only for the event log
    ]
    event: str | None  # MEMORY_LIMIT, VMEM_LIMIT, WALLTIME, STEP_LIMIT, LIMIT_WARNING, CONTAINMENT_DRIFT...
    message: str  # for a limit: the limit, the usage and the node
    exit_status: int | None
    age: float  # seconds since it happened, as of sending
