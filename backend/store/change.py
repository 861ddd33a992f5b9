"""A set of changes to the record, committed together or not at all."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from backend.model.callers import SYSTEM
from backend.model.events import ADMINS, Event, Notice
from backend.model.jobs import ENDED, FROZEN, Job, JobState, Launch
from backend.model.nodes import Node, NodeState, Queue, Source, Verdict

MAX_MESSAGE = 4000


class Record(Protocol):
    """What a change is made against: the ledger, or the changes ahead of it in its batch."""

    last_job: int
    last_event: int

    def job(self, key: int) -> Job | None: ...
    def node(self, name: str) -> Node | None: ...
    def queue(self, name: str) -> Queue | None: ...
    def queue_names(self) -> Iterable[str]: ...
    def marked(self, name: str) -> Any: ...


class Change:
    """Reads see earlier writes. Listeners get the committed change; None in a mapping means removed."""

    def __init__(self, base: Record) -> None:
        self._base = base
        self.now = time.time()
        self.last_job = base.last_job
        self.last_event = base.last_event
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node | None] = {}
        self.queues: dict[str, Queue | None] = {}
        self.marks: dict[str, Any] = {}
        self.launches: dict[int, Launch | int] = {}  # a launch, or the key of the job whose launch to copy
        self.events: list[Event] = []
        self.notices: list[Notice] = []
        self.jobs_before: Mapping[int, Job | None] = {}  # filled in for listeners
        self.nodes_before: Mapping[str, Node | None] = {}

    def __bool__(self) -> bool:
        written = self.jobs or self.nodes or self.queues or self.marks or self.events or self.notices
        return bool(written) or self.last_job != self._base.last_job

    def absorb(self, later: Change) -> None:
        self.last_job, self.last_event = later.last_job, later.last_event
        self.jobs |= later.jobs
        self.nodes |= later.nodes
        self.queues |= later.queues
        self.marks |= later.marks
        for key, launch in later.launches.items():
            self.launches[key] = self.launches.get(launch, launch) if isinstance(launch, int) else launch
        self.events += later.events
        self.notices += later.notices

    # Jobs

    def job(self, key: int) -> Job | None:
        """An unfinished or recently ended job."""
        return self.jobs.get(key) or self._base.job(key)

    def new_job_key(self) -> int:
        self.last_job += 1
        return self.last_job

    def put_job(self, job: Job, /, **fields: Any) -> Job:
        job = self.jobs[job.key] = replace(job, **fields) if fields else job
        return job

    def move_job(self, job: Job, state: JobState, reason: str, /, **fields: Any) -> Job:
        """Changes the state, and keeps the job's clock: its start, pauses and end."""
        clock: dict[str, Any] = {}
        paused = bool(job.pauses) and job.pauses[-1][1] is None
        if state in FROZEN and not paused:
            clock["pauses"] = (*job.pauses, (self.now, None))
        elif state not in FROZEN and paused:
            clock["pauses"] = (*job.pauses[:-1], (job.pauses[-1][0], self.now))
        if state is JobState.RUNNING and job.started is None:
            clock["started"] = self.now
        if state in ENDED and job.ended is None:
            clock["ended"] = self.now
        return self.put_job(job, state=state, reason=reason[:MAX_MESSAGE], **(clock | fields))

    # Nodes and queues

    def node(self, name: str) -> Node | None:
        return self.nodes[name] if name in self.nodes else self._base.node(name)

    def put_node(self, node: Node, /, **fields: Any) -> Node:
        node = replace(node, **fields)
        if node != self.node(node.name):
            self.nodes[node.name] = node
        return node

    def give_verdict(
        self, name: str, source: Source, state: NodeState, reason: str, actor: str = SYSTEM
    ) -> bool:
        """Sets this source's verdict on a whole node. True if its state is new, not only its reason."""
        node = self.node(name)
        if node is None:
            return False
        old = node.verdict_of(source)
        fresh = old is None or old.state is not state
        since = old.since if old and not fresh else self.now
        verdict = Verdict(source=source, state=state, reason=reason[:MAX_MESSAGE], actor=actor, since=since)
        if verdict != old:
            self.put_node(node, verdicts=(*(v for v in node.verdicts if v is not old), verdict))
        return fresh

    def lift_verdict(self, name: str, source: Source) -> bool:
        """True if there was one."""
        node = self.node(name)
        old = node.verdict_of(source) if node else None
        if node and old:
            self.put_node(node, verdicts=tuple(v for v in node.verdicts if v is not old))
        return old is not None

    def queue(self, name: str) -> Queue | None:
        return self.queues[name] if name in self.queues else self._base.queue(name)

    def queue_names(self) -> Iterable[str]:
        return {*self._base.queue_names(), *self.queues}

    def all_queues(self) -> list[Queue]:
        return list(filter(None, map(self.queue, self.queue_names())))

    def put_queue(self, queue: Queue, /, **fields: Any) -> None:
        queue = replace(queue, **fields)
        if queue != self.queue(queue.name):
            self.queues[queue.name] = queue

    # Marks, events and notices

    def marked(self, name: str) -> Any:
        return self.marks[name] if name in self.marks else self._base.marked(name)

    def mark(self, name: str, value: Any) -> None:
        """Stores plain JSON under a name; None removes it."""
        self.marks[name] = value

    def event(
        self,
        type: str,
        message: str,
        *,
        job: Job | None = None,
        nodes: Iterable[str] = (),
        actor: str = SYSTEM,
        time: float | None = None,
    ) -> Event:
        self.last_event += 1
        event = Event(
            id=self.last_event,
            time=time or self.now,
            type=type,
            job=job.id if job else None,
            job_key=job.key if job else None,
            nodes=tuple(nodes),
            actor=actor,
            message=message[:MAX_MESSAGE],
        )
        self.events.append(event)
        return event

    def notify(self, subject: str, text: str, *, nodes: Iterable[str] = (), job: Job | None = None) -> None:
        """Tells the admins."""
        self._notice(ADMINS, subject, text, nodes=tuple(nodes), job=job.id if job else None)

    def notify_owner(self, job: Job, subject: str, text: str) -> None:
        """Tells the address that the job gave, if any."""
        if job.ask.notify:
            self._notice(job.ask.notify, subject, text, job=job.id, uid=job.uid)

    def _notice(self, recipient: str, subject: str, text: str, **about: Any) -> None:
        self.notices.append(
            Notice(time=self.now, recipient=recipient, subject=subject, text=text[:MAX_MESSAGE], **about)
        )
