"""What the server needs of a cluster, whoever schedules it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable

from backend.api.jobs import Exec, JobAction, Submit, TaskOutput
from backend.api.nodes import NodeAction
from backend.api.request import Outcome
from backend.api.server import Finding
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.events import Event
from backend.model.jobs import Job, Task, Usage
from backend.model.nodesets import natural_key
from backend.store.ledger import Ledger, no_such_job

ADMIN_ONLY = {
    "suspend": "suspend a job",
    "suspend-for": "suspend a job",
    "drain": "drain a node",
    "undrain": "undrain a node",
    "state": "change a node's state",
    "check": "check a node",
    "heal": "heal a node",
    "node-exec": "run commands on nodes",
    "trust": "trust a host key",
    "queue": "start or stop a queue",
    "post-event": "post events",
}


class Cluster(ABC):
    """The server has checked `refusals`, and that the caller owns each job, before it asks for an action.

    Actions run to their end even if the client leaves.
    """

    kind: str

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.stale: str | None = None  # why the scheduler's data is old
        self.final_usage: Callable[[int], Usage | None] = lambda key: None  # from samples, by job key

    @abstractmethod
    async def start(self) -> None:
        """Puts the nodes and queues in the ledger. The fleet connects afterwards."""

    @abstractmethod
    async def run(self) -> None: ...

    async def reload(self) -> None:  # noqa: B027
        """The configuration was replaced."""

    def refusals(self, caller: Caller) -> dict[str, str]:
        """As `Session.refusals`."""
        return {} if caller.admin else {name: f"only an admin may {to}" for name, to in ADMIN_ONLY.items()}

    def must_allow(self, caller: Caller, *actions: str) -> None:
        refusals = self.refusals(caller)
        for action in actions:
            if action in refusals:
                raise CorralError(refusals[action])

    def may_see(self, caller: Caller, job: Job) -> bool:
        return True

    def hides_jobs_from(self, caller: Caller) -> bool:
        """False where `may_see` is true of every job."""
        return False

    async def findings(self) -> list[Finding]:
        """For `corral doctor`."""
        return []

    async def find_job(self, id: str) -> Job:
        return await self.ledger.find_job(id)

    async def find_jobs(self, id: str) -> list[Job]:
        """Every row that an action on this id hits."""
        return [await self.find_job(id)]

    async def visible_job(self, caller: Caller, id: str) -> Job:
        job = await self.find_job(id)
        if not self.may_see(caller, job):
            raise no_such_job(id)
        return job

    # Agents know a job by a label.

    @abstractmethod
    def job_of(self, node: str, label: str) -> Job | None:
        """The unfinished or recently ended job of that label, if it is that node's. Must be quick."""

    async def find_job_of(self, node: str, label: str) -> Job | None:
        """As `job_of`, however long ago it ended."""
        return self.job_of(node, label)

    @abstractmethod
    def label(self, job: Job, node: str) -> str | None: ...

    async def tasks(self, job: Job) -> tuple[Task, ...]:
        return job.tasks

    # Actions. A cluster that lacks the first three lists them in `refusals`.

    async def submit(self, caller: Caller, request: Submit) -> Job:
        raise self._not_ours()

    def run_step(self, caller: Caller, job: Job, request: Exec) -> AsyncIterator[TaskOutput]:
        raise self._not_ours()

    def attach(
        self, caller: Caller, job: Job, size: tuple[int, int], inputs: AsyncIterable[object]
    ) -> AsyncIterator[TaskOutput]:
        raise self._not_ours()

    def _not_ours(self) -> CorralError:
        return CorralError(f"corral is attached to {self.kind}, which alone starts work here")

    async def end_all_jobs(self, caller: Caller) -> int:
        """Kills the jobs that corral itself runs, and says how many there were."""
        return 0

    @abstractmethod
    def act_on_jobs(self, caller: Caller, jobs: list[Job], action: JobAction) -> AsyncIterator[Outcome]: ...

    @abstractmethod
    def act_on_nodes(
        self, caller: Caller, names: list[str], action: NodeAction
    ) -> AsyncIterator[Outcome]: ...

    @abstractmethod
    def set_queues(self, caller: Caller, names: list[str], started: bool) -> AsyncIterator[Outcome]: ...

    async def post_event(
        self, caller: Caller, type: str, job: Job | None, nodes: list[str], message: str
    ) -> Event:
        """Only logs it, unless the cluster has rules of its own."""
        return await self.ledger.commit(
            lambda change: change.event(type, message, job=job, nodes=nodes, actor=caller.name)
        )

    async def drain_for_health(self, node: str, reason: str) -> None:  # noqa: B027
        """For a scheduler that cannot see corral's verdicts. Leaves another's drain as it is."""

    async def lift_health_drain(self, node: str) -> None:  # noqa: B027
        """Lifts only a drain that `drain_for_health` set."""

    def resource_ids(self, node: str) -> list[int]:
        """For OAR's healing scripts. A node is one resource, numbered by its place in the cluster."""
        own = natural_key(node)
        return [sum(natural_key(name) <= own for name in self.ledger.nodes)]

    async def revive(self, node: str) -> None:  # noqa: B027
        """The node was healed."""
