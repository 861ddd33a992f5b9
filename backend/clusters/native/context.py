"""What every part of the native cluster works with."""

import asyncio
from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

from backend.agent.protocol import Limits
from backend.clusters.native.links import Links, describe
from backend.clusters.native.occupancy import Occupancy
from backend.config.schema import Config, Settings
from backend.model.errors import CorralError
from backend.model.jobs import Ask, Job, JobState
from backend.model.nodes import GIVEN_UP
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import Background


class Context:
    def __init__(self, settings: Settings, ledger: Ledger, links: Links) -> None:
        self.settings = settings
        self.ledger = ledger
        self.links = links
        self.occupancy = Occupancy(settings, ledger)
        self.background = Background()
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    @property
    def config(self) -> Config:
        return self.settings.config

    def lock(self, job: Job) -> asyncio.Lock:
        """Held while a job is frozen, thawed or resized. Ending a job never waits for it."""
        return self._locks.setdefault(job.key, asyncio.Lock())

    def latest(self, job: Job) -> Job:
        return self.ledger.job(job.key) or job

    def is_given_up(self, name: str) -> bool:
        """Nobody expects this node to answer."""
        node = self.ledger.node(name)
        return node is None or node.state in GIVEN_UP

    async def must_be_reachable(self, job: Job, nodes: Iterable[str] | None = None) -> None:
        if failures := await self.links.silent(places_of(job) if nodes is None else nodes):
            raise CorralError(f"job {job.id} is left as it is: {describe(failures)}")

    async def launched(self, job: Job) -> Job:
        """Lets an action follow `corral run` at once."""
        if job.state is not JobState.LAUNCHING:
            return job
        return await self.ledger.wait_for(job.key, lambda job: job.state is not JobState.LAUNCHING)

    async def record(self, job: Job, state: JobState, decide: Callable[[Change, Job], object]) -> None:
        """Commits what a node did, however long the database takes, unless the job has left `state`."""

        def if_unmoved(change: Change) -> None:
            latest = change.job(job.key)
            if latest and latest.state is state:
                decide(change, latest)

        await self.ledger.insist(if_unmoved)


def limits_of(ask: Ask) -> Limits:
    return {"mem": ask.mem, "vmem": ask.vmem, "time": ask.time}


def places_of(job: Job) -> list[str]:
    """The nodes where it has processes."""
    return [] if job.ask.type == "noop" else job.nodes


def wrong_state(job: Job, needed: str) -> CorralError:
    return CorralError(f"job {job.id} is {job.state}, not {needed}")
