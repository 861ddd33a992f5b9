"""What Slurm's part and OAR's part each provide."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from msgspec import Struct

from backend.api.jobs import JobAction
from backend.api.nodes import NodeAction
from backend.model.callers import SYSTEM, Caller
from backend.model.jobs import Job
from backend.model.nodes import NodeState, Queue

Rights = Caller | None  # whom a command runs as; None is the server
HEALTH_DRAIN = f"{SYSTEM}: "  # begins the reason of each drain that corral sets by itself


def itself(kind: str) -> str:
    """The actor of a fault that the scheduler found. No user has such a name, though one is called slurm."""
    return f"{kind} itself"


class Sighting(Struct, frozen=True, gc=False):
    """A job as the scheduler lists it. Its first label names it for as long as it is listed."""

    job: Job  # with no key
    ran: float | None = None  # seconds of running as of `seen`, where the scheduler does not list pauses
    seen: float = 0.0
    contained: bool = False  # it must have a cgroup on its first node while it runs


Sightings = dict[str, Sighting]  # by first label


class NodeReport(Struct, frozen=True, kw_only=True):
    name: str
    word: str
    state: NodeState = NodeState.ALIVE
    drained: bool = False
    reason: str | None = None  # None where the scheduler keeps none
    actor: str | None = None
    since: float | None = None
    drained_since: float | None = None
    cpus: int
    memory: int | None = None
    cpus_out: tuple[tuple[NodeState, tuple[int, ...]], ...] = ()
    cpus_in_state: tuple[int, ...] = ()  # where `cpus_out` are in another
    partly_drained: bool = False
    booting: bool = False
    own_doing: bool = False  # the scheduler gave it this state, not an admin


class LogEntry(Struct, frozen=True):
    number: int
    time: float
    type: str
    job: str | None
    nodes: tuple[str, ...]
    message: str


class Scheduler(ABC):
    """Reads raise CorralError when the scheduler is away or unreadable; they never return less instead.

    Commands return the scheduler's complaints by target. No complaint proves nothing: the caller verifies.
    """

    kind: str
    name: str
    cgroup_advice: str  # what to check when jobs have no cgroups
    version = ""
    private: Collection[str] = ()  # what users may not see: "jobs" (of others), "nodes", "partitions"
    keeps_log = False
    guards_holds = True  # it keeps a user from releasing an admin's hold

    @abstractmethod
    def check(self) -> None:
        """Raises if this machine cannot reach the scheduler however long we wait."""

    async def read_settings(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    async def read_jobs(self, unfinished: Collection[str]) -> Sightings:
        """Every job, and what became of those last seen `unfinished`. An unchanged job is the same object."""

    @abstractmethod
    async def read_job(self, number: str) -> Sightings:
        """The rows of one job, array or heterogeneous job."""

    async def read_tasks(self, number: str) -> list[Job]:
        """An array's waiting tasks, one by one."""
        return []

    @abstractmethod
    async def read_nodes(self) -> tuple[list[NodeReport], list[Queue]]: ...

    async def read_log(self, after: int | None) -> list[LogEntry]:
        """Oldest first. With no position, the last few."""
        return []

    async def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def refusals(self) -> dict[str, str]:
        """What this scheduler cannot do, and why."""

    @abstractmethod
    async def command_jobs(self, rights: Rights, jobs: list[Job], action: JobAction) -> dict[str, str]: ...

    @abstractmethod
    async def command_nodes(self, nodes: list[NodeReport], action: NodeAction) -> dict[str, str]: ...

    @abstractmethod
    async def command_queue(self, name: str, started: bool) -> str | None: ...

    @abstractmethod
    def check_node_action(self, action: NodeAction) -> None:
        """Raises if the scheduler has no such state."""

    def granted_time(self, seconds: float) -> float:
        """A walltime, rounded as the scheduler does."""
        return seconds

    async def clashes(self, resuming: list[Job], neighbours: Mapping[str, list[Job]]) -> dict[str, list[str]]:
        """For each job, the ids of the running `neighbours` (by node) whose cores it would share."""
        return {}

    async def hasten_kill(self, rights: Rights, jobs: list[Job]) -> dict[str, str]:
        """Follows a kill that was accepted. Returns what to say of each job whose end has to wait."""
        return {}

    def explain_delay(self, job: Job, action: JobAction) -> str | None:
        """Why an action that was accepted may still be waiting."""
        return None

    def resource_ids(self, node: str) -> list[int]:
        """The scheduler's own numbers for the parts of a node, if it has any."""
        return []

    async def hurry(self, rights: Rights) -> None:  # noqa: B027
        """Asks the scheduler to look at a resume that it has accepted."""
