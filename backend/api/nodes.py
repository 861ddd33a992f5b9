"""Requests about nodes and queues. `nodes` is always a node set as the user typed it."""

from typing import Literal

from msgspec import Struct

from backend.api.jobs import JobRow
from backend.api.request import Outcome, Request
from backend.model.nodes import Drain, Hardware, NodeState, Verdict

NodeVerb = Literal["drain", "undrain", "state"]


class NodeRow(Struct, kw_only=True, omit_defaults=True, gc=False):
    name: str
    state: NodeState
    drained: bool
    reason: str
    containment: str | None = None
    lacks: tuple[str, ...] = ()
    scheduler_state: str | None = None
    actor: str | None = None
    since: float | None = None
    jobs: int = 0
    cpus: int | None = None
    cpus_taken: int = 0
    cpu: float | None = None  # cores in use
    mem: int | None = None
    mem_total: int | None = None
    stale: bool = False  # its agent is not answering
    link_error: str | None = None
    healing: bool = False


class NodeWindow(Struct, kw_only=True):
    total: int
    offset: int
    rows: list[NodeRow]
    anchor_at: int | None = None


class NodeCell(Struct, array_like=True, gc=False):
    """A node on the heat map."""

    name: str
    state: NodeState
    drained: bool
    cpu: int | None  # percent
    mem: int | None


class Trouble(Struct):
    """Nodes that are out for one reason."""

    nodes: str
    count: int
    state: str
    reason: str


class NodeMap(Struct, kw_only=True):
    cells: list[NodeCell]
    troubles: list[Trouble]


class NodeDetail(Struct, kw_only=True):
    row: NodeRow
    hardware: Hardware | None
    verdicts: tuple[Verdict, ...]
    drain: Drain | None
    jobs: list[JobRow]
    holders: dict[int, list[str]]  # CPU -> job ids
    loads: dict[int, float]  # CPU -> how busy, 0 to 1


class QueueRow(Struct, kw_only=True):
    name: str
    started: bool
    reason: str
    priority: int
    scheduler_state: str | None
    waiting: int
    running: int


class ListNodes(Request[list[NodeRow]], kw_only=True):
    nodes: str | None = None


class WatchNodes(Request[NodeWindow], kw_only=True):
    """As `WatchJobs`. `filter` is a node set, or words found in a name, state or reason."""

    filter: str = ""
    sort: str = "name"  # a field of NodeRow
    descending: bool = False
    offset: int = 0
    limit: int = 100
    anchor: str | None = None
    anchor_row: int = 0


class WatchNodeMap(Request[NodeMap], kw_only=True):
    pass


class ShowNode(Request[NodeDetail], kw_only=True):
    name: str
    follow: bool = False


class NodeAction(Struct, frozen=True, kw_only=True, omit_defaults=True):
    verb: NodeVerb
    state: NodeState | None = None
    cpus: tuple[int, ...] = ()
    reason: str = ""
    force: bool = False  # --kill-jobs


class ActOnNodes(Request[Outcome], kw_only=True):
    action: NodeAction
    nodes: str


class HostKey(Struct, kw_only=True):
    node: str
    fingerprint: str | None  # None if it could not be fetched
    trusted: bool
    message: str


class TrustNodes(Request[HostKey], kw_only=True):
    """Fetches and records host keys. A key that differs from a known one is replaced only with `force`."""

    nodes: str
    force: bool = False


class ListQueues(Request[list[QueueRow]], kw_only=True):
    follow: bool = False


class SetQueues(Request[Outcome], kw_only=True):
    name: str | None  # None: all
    started: bool
