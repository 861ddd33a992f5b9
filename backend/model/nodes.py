"""A node's record, and a queue's."""

from enum import StrEnum

from msgspec import Struct


class NodeState(StrEnum):
    """From best to worst."""

    ALIVE = "Alive"
    SUSPECTED = "Suspected"
    ABSENT = "Absent"
    DEAD = "Dead"


GIVEN_UP = frozenset({NodeState.ABSENT, NodeState.DEAD})  # no answer is expected, and no job stays


class Source(StrEnum):
    """Who took a node out of service. Each lifts only its own verdict; an admin lifts any."""

    ADMIN = "admin"
    SCHEDULER = "scheduler"
    HEARTBEAT = "heartbeat"
    EVENT = "event"  # a failure around a job; lifted by an admin or by healing
    CHECKER = "checker"


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    source: Source
    state: NodeState
    reason: str
    actor: str
    since: float
    cpus: tuple[int, ...] = ()  # empty: the whole node


class Drain(Struct, frozen=True, kw_only=True):
    reason: str
    actor: str
    since: float


class Cpu(Struct, frozen=True, gc=False):
    cpu: int
    core: int  # unique in the machine
    socket: int
    numa: int
    mems: tuple[int, ...]


class Device(Struct, frozen=True):
    name: str
    kind: str


class Hardware(Struct, frozen=True, kw_only=True):
    """What a node's agent last said of it."""

    cpus: tuple[Cpu, ...]  # those that jobs may use
    memory: int
    numa_memory: dict[int, int] = {}
    devices: tuple[Device, ...] = ()
    containment: str | None = None
    lacks: tuple[str, ...] = ()  # what the containment driver cannot enforce, in words
    agent_uid: int = 0
    boot_id: str = ""


_BADNESS = {state: rank for rank, state in enumerate(NodeState)}
_PRECEDENCE = {source: rank for rank, source in enumerate(Source)}


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    verdicts: tuple[Verdict, ...] = ()
    drain: Drain | None = None
    hardware: Hardware | None = None
    scheduler_state: str | None = None
    offered_cpus: int | None = None  # the scheduler's figures, for a node without an agent
    offered_memory: int | None = None

    @property
    def verdict(self) -> Verdict | None:
        """The worst verdict on the whole node."""
        whole = (verdict for verdict in self.verdicts if not verdict.cpus)
        return min(whole, key=lambda v: (-_BADNESS[v.state], _PRECEDENCE[v.source]), default=None)

    @property
    def state(self) -> NodeState:
        verdict = self.verdict
        return verdict.state if verdict else NodeState.ALIVE

    @property
    def reason(self) -> str:
        causes = [self.verdict, self.drain, *(verdict for verdict in self.verdicts if verdict.cpus)]
        return "; ".join(dict.fromkeys(cause.reason for cause in causes if cause and cause.reason))

    @property
    def in_service(self) -> bool:
        return self.drain is None and self.state is NodeState.ALIVE

    @property
    def cpus_out(self) -> set[int]:
        return {cpu for verdict in self.verdicts for cpu in verdict.cpus}

    def verdict_of(self, source: Source) -> Verdict | None:
        return next((v for v in self.verdicts if v.source is source and not v.cpus), None)


class Queue(Struct, frozen=True, kw_only=True):
    name: str
    started: bool = True
    reason: str = ""
    priority: int = 0
    scheduler_state: str | None = None
