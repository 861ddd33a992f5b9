"""Requests about the server, the cluster as a whole, and the event log."""

from typing import Literal

from msgspec import Struct

from backend.api.request import Request
from backend.model.events import Event

AGENTS_LEFT = "agents may be left"  # starts the line of a Shutdown that did not reach every node


class Session(Struct, kw_only=True):
    """`refusals` maps each action that this caller cannot take here to the reason.

    Actions are the job verbs and run, exec, set-mem, set-cpus, set-time, suspend-for; the node verbs and
    check, heal, node-exec, trust; queue; post-event; see-nodes and see-queues.
    """

    version: str
    user: str
    admin: bool
    kind: str
    refusals: dict[str, str]
    retention: float  # how far back graphs go, in seconds
    hint: str | None = None  # such as how to attach to a scheduler that was found


class Status(Struct, kw_only=True):
    version: str
    kind: str
    home: str
    config: str | None
    started: float
    server_pid: int
    agent_pids: dict[str, int]
    database: str  # "up", or what is wrong
    nodes: int
    nodes_connected: int
    jobs: int


class Alert(Struct, frozen=True, kw_only=True):
    """Something that needs attention now, and where to look."""

    level: Literal["warning", "critical"]
    text: str
    view: Literal["jobs", "nodes", "queues"] | None = None
    filter: str = ""


class Summary(Struct, kw_only=True):
    jobs: dict[str, int]  # unfinished, by state
    nodes: dict[str, int]  # by state
    drained: int
    cpus: int
    cpus_taken: int
    cpu: float | None
    mem: int | None
    mem_total: int
    alerts: list[Alert]
    banner: str | None  # the database or the scheduler is away, so data is stale


class Finding(Struct, frozen=True, kw_only=True):
    subject: str  # "database", "scheduler", or a node set
    status: Literal["ok", "warning", "failed"]
    message: str


class Hello(Request[Session], kw_only=True):
    pass


class ShowStatus(Request[Status], kw_only=True):
    pass


class WatchSummary(Request[Summary], kw_only=True):
    pass


class Doctor(Request[Finding], kw_only=True):
    pass


class Shutdown(Request[str], kw_only=True):
    """Lines of progress; the server exits after the last."""

    all: bool = False


class ListEvents(Request[list[Event]], kw_only=True):
    """The last `limit` events (None: all) with an id below `before`, oldest first, in pages."""

    job: str | None = None
    node: str | None = None
    limit: int | None = 100
    before: int | None = None
    follow: bool = False


class PostEvent(Request[Event], kw_only=True):
    type: str
    job: str | None = None
    nodes: str | None = None
    message: str = ""
