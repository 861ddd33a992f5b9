"""Random events against the real ledger, rules and scheduler. The test plays the nodes."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from backend.api.jobs import Submit
from backend.api.nodes import NodeAction
from backend.clusters.native.admission import Admission
from backend.clusters.native.clocks import Clocks
from backend.clusters.native.consequences import kill, mark_running, raise_event
from backend.clusters.native.context import Context
from backend.clusters.native.node_control import NodeControl, follow_configuration
from backend.clusters.native.scheduler import Scheduler
from backend.clusters.native.suspension import Suspension
from backend.config import schema
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, FROZEN, ON_NODES, Ask, JobState
from backend.model.nodes import Cpu, Device, Hardware, NodeState, Source
from backend.model.rules import EVENT_TYPES, MAX_TRIES
from tests.support.driver import launch
from tests.support.ledgers import running_ledger

ADMIN = Caller(0, 0, "root", True)
NODES = ["n1", "n2", "n3"]
HARDWARE = Hardware(
    cpus=tuple(Cpu(n, n // 2, 0, 0, (0,)) for n in range(4)), memory=8 << 30, devices=(Device("gpu0", "gpu"),)
)


class Play:
    def __init__(self, ledger, seed):
        self.ledger, self.random = ledger, random.Random(seed)
        self.settings = schema.Settings(schema.Config(cluster=schema.Cluster(nodes=("n[1-3]",))))
        links = SimpleNamespace(ready=lambda node: True, on_ready=lambda wake: None)
        self.context = Context(self.settings, ledger, links)
        self.scheduler = Scheduler(self.settings, ledger, self.context.occupancy, links)
        self.ended, self.decided, self.broken, self.seen = {}, {}, [], Counter()
        ledger.listen(self.check)

    def check(self, change):
        for key, job in change.jobs.items():
            self.seen[job.state] += 1
            self.seen["borrowed"] += bool(job.control.borrowed_from)
            self.expect(self.ended.get(key, job.state) is job.state, "an ended job changed", job)
            self.expect(job.control.tries <= MAX_TRIES, "too many tries", job)
            self.expect(not (job.resubmitted_as and job.started), "started work ran again", job)
            if job.state in ENDED:
                self.ended[key] = job.state
        for name in NODES:
            there = [(j, s) for j in self.ledger.jobs_on(name) if j.state in ON_NODES for s in j.shares]
            there = [(job, share) for job, share in there if share.node == name]
            lenders = {key for job, _ in there for key in job.control.borrowed_from}
            cpus = [cpu for job, share in there if job.key not in lenders for cpu in share.cpus]
            self.expect(len(cpus) == len(set(cpus)), "a CPU was given out twice", there)
            busy = FROZEN | {JobState.FINISHING}
            self.expect(
                all(job.state in busy for job, _ in there if job.key in lenders), "a lender runs", there
            )
            self.expect(
                sum(job.ask.mem or 0 for job, _ in there) <= HARDWARE.memory, "too much memory", there
            )
            self.expect(sum(len(share.devices) for _, share in there) <= 1, "a device given twice", there)

    def expect(self, holds, what, evidence):
        if not holds:
            self.broken.append((what, evidence))

    async def submit(self):
        pick = self.random.choice
        reserved = self.random.random() < 0.1
        ask = Ask(
            nodes=pick([1, 1, 2]),
            cpus=pick([1, 2, 4]),
            mem=pick([None, 3 << 30]),
            devices=pick([(), (), ("gpu",)]),
            borrow=not reserved and self.random.random() < 0.3,
            at=time.time() if reserved else None,
        )
        admission = Admission(self.settings, self.ledger, self.context.occupancy)
        await admission.submit(ADMIN, Submit(launch=launch("true", "/"), ask=ask))

    async def event(self):
        type = self.random.choice([*EVENT_TYPES, *["HOLD_RUNNING_JOB", "RESUME_JOB"] * 15])
        key = self.random.choice([*self.ledger.jobs, self.random.randint(0, self.ledger.last_job)])
        nodes = [self.random.choice(NODES)]
        await self.ledger.commit(
            lambda change: raise_event(change, type, "", job=change.job(key), nodes=nodes)
        )

    async def progress(self):
        """What the agents' answers would bring about."""

        def decide(change):
            for job in map(change.job, list(self.ledger.jobs)):
                if job.state is JobState.LAUNCHING:
                    mark_running(change, job.with_control(start_sent=True))
                elif job.state is JobState.FINISHING:
                    raise_event(change, job.control.ending, "", job=job, cleaned_up=True)
                elif job.state is JobState.RESUMING and job.key in free_to_resume:
                    change.move_job(job, JobState.RUNNING, "")
                elif job.state not in ENDED and self.random.random() < 0.08:
                    kill(change, job, "", "root")

        suspension = Suspension(self.context, Clocks(self.context))
        resuming = [job for job in self.ledger.jobs.values() if job.state is JobState.RESUMING]
        free_to_resume = {job.key for job in resuming if not suspension.borrowers(job)}
        await self.ledger.commit(decide)

    async def recover(self):
        """What passing checks, healing and `queue start` bring about."""

        def decide(change):
            for name in NODES:
                change.lift_verdict(name, Source.CHECKER)
                change.lift_verdict(name, Source.EVENT)
            change.put_queue(change.queue("default"), started=True)

        await self.ledger.commit(decide)

    async def decide_as_admin(self):
        name = self.random.choice(NODES)
        action = self.random.choice(
            [NodeAction(verb="drain"), *(NodeAction(verb="state", state=state) for state in NodeState)]
            + [NodeAction(verb="undrain"), NodeAction(verb="state", state=NodeState.ALIVE)] * 4
        )
        await NodeControl(self.context).act(ADMIN, [name], action)
        self.decided[name] = self.standing(name)

    def standing(self, name):
        node = self.ledger.nodes[name]
        return node.drain, node.verdict_of(Source.ADMIN)

    async def turn(self):
        moves = [self.submit, self.event, self.event, self.progress, self.recover, self.decide_as_admin]
        # Together, so that they share commits with each other and with the scheduler.
        for outcome in await asyncio.gather(
            *(move() for move in self.random.sample(moves, 3)), return_exceptions=True
        ):
            assert outcome is None or isinstance(outcome, CorralError), outcome
        assert {name: self.standing(name) for name in self.decided} == self.decided
        assert not self.broken


@pytest.mark.parametrize("seed", range(4))
async def test_random_events_keep_the_invariants(database, seed):
    async with running_ledger(database) as ledger:
        play = Play(ledger, seed)

        def set_up(change):
            follow_configuration(change, ledger, play.settings.config)
            for name in NODES:
                change.put_node(change.node(name), hardware=HARDWARE)

        await ledger.commit(set_up)
        scheduling = asyncio.create_task(play.scheduler.run())
        for _ in range(600):
            await play.turn()
        scheduling.cancel()
        with suppress(asyncio.CancelledError):
            await scheduling
    assert all(play.seen[what] for what in (*JobState, "borrowed")), play.seen
