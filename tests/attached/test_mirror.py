"""The attached core on a real ledger. Slurm's answers are scripted: the lab tests use the real one."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from backend.api.jobs import JobAction
from backend.clusters.attached.job_actions import USERS_AT_ONCE, JobActions, Order
from backend.clusters.attached.job_mirror import JobMirror
from backend.clusters.attached.node_actions import NodeActions
from backend.clusters.attached.node_mirror import NodeMirror
from backend.clusters.attached.poller import Poller
from backend.clusters.oar import rows
from backend.clusters.slurm.scheduler import Slurm
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import JobState
from backend.model.nodes import NodeState
from backend.server.auto_healing import faults_of
from backend.store.ledger import Ledger
from tests.attached.test_slurm_output import listing, node

PENDING = {"State": "PENDING", "NodeList": "", "TimeUsed": "0:00"}


class Scripted(Slurm):
    def __init__(self):
        super().__init__()
        self.jobs, self.nodes, self.commands = {}, {}, []
        self.gate = None

    async def read_jobs(self, unfinished):
        jobs = self.jobs
        if self.gate:
            await self.gate.wait()
        return jobs

    async def read_job(self, number):
        return {number: self.jobs[number]}

    async def read_nodes(self):
        if self.nodes is None:
            raise CorralError("sinfo failed")
        return list(self.nodes.values()), []

    async def command_nodes(self, nodes, action):
        for report in nodes:
            self.commands.append((action.verb, report.name))
            drained = action.verb == "drain"
            self.nodes[report.name] = replace(report, drained=drained, reason=action.reason * drained)
        return {}


@pytest.fixture
async def site(database):
    ledger, slurm = await Ledger.open(database), Scripted()
    running = asyncio.create_task(ledger.run())
    jobs, nodes = (
        JobMirror(ledger, slurm, lambda known, job: job, lambda key: None),
        NodeMirror(ledger, slurm),
    )
    poller = Poller(slurm, jobs, nodes, lambda why: None)

    async def see(*changes):
        slurm.jobs = listing(*changes)
        await jobs.read_all()

    actions = NodeActions(ledger, slurm, nodes, poller)
    yield SimpleNamespace(ledger=ledger, slurm=slurm, jobs=jobs, nodes=nodes, see=see, actions=actions)
    running.cancel()
    await ledger.close()


async def test_each_run_of_a_requeued_job_is_its_own_record(site):
    await site.see({})
    await site.see({"State": "COMPLETING", "RestartCnt": "1", "StartTime": "130"})
    await site.see(PENDING | {"RestartCnt": "1", "SubmitTime": "131"})
    await site.see({"RestartCnt": "1", "SubmitTime": "131", "StartTime": "140"})
    await site.see({"RestartCnt": "2", "SubmitTime": "150", "StartTime": "160"})
    runs = [await site.ledger.find_job(id) for id in ("7~1", "7~2", "7")]
    assert [(run.started, run.state) for run in runs] == [(110, "Error"), (140, "Error"), (160, "Running")]
    assert site.jobs.labelled("7").key == runs[2].key


async def test_an_id_is_looked_for_only_in_the_rows_that_may_hold_it(site):
    running = [{"JobArrayID": f"7_{task}", "JobID": str(100 + task)} for task in range(50)]
    await site.see(*running, PENDING | {"JobArrayID": "7_[50-99]"})

    def rows(id):
        return {row.id for row in site.jobs.rows_of(id)}

    assert rows("7_3") == {"7_3", "7_[50-99]"}
    assert rows("7_[48-51]") == {"7_48", "7_49", "7_[50-99]"}
    assert len(rows("7")) == len(rows("7_[0-4000000]")) == 51


async def test_a_user_who_asks_and_leaves_has_only_so_many_actions_under_way(site):
    await site.see({})
    reads, gate = [], asyncio.Event()

    async def read_jobs(numbers):
        reads.append(numbers)
        await gate.wait()
        raise CorralError("squeue failed")

    actions = JobActions(site.ledger, site.slurm, None, SimpleNamespace(read_jobs=read_jobs))

    async def ask(rights):
        order = Order("someone", rights, JobAction(verb="kill"))
        return [outcome async for outcome in actions.act(order, [site.jobs.labelled("7")])]

    ana = Caller(1000, 1000, "ana", admin=False)
    for rights in [ana] * 100 + [None]:
        asking = asyncio.create_task(ask(rights))
        await asyncio.sleep(0)
        asking.cancel()
    await asyncio.sleep(0)
    assert len(reads) == USERS_AT_ONCE + 1
    gate.set()
    with pytest.raises(CorralError, match="squeue failed"):
        await ask(ana)


async def test_an_id_used_again_is_another_job(site):
    await site.see({"State": "COMPLETED", "EndTime": "115"})
    await site.see({"SubmitTime": "900", "StartTime": "901", "UserName": "ben"})
    old, new = await site.ledger.find_job("7~1"), await site.ledger.find_job("7")
    assert (old.user, old.state, old.resubmitted_as, new.user) == ("ana", "Terminated", None, "ben")


async def test_a_requeued_task_that_squeue_folds_back_is_not_lost(site):
    await site.see({"JobArrayID": "5_1"}, PENDING | {"JobArrayID": "5_[2-9]", "JobID": "5"})
    await site.see(PENDING | {"JobArrayID": "5_[1-9]", "JobID": "5"})
    assert [(job.id, job.array_size) for job in site.ledger.jobs.values()] == [("5_[1-9]", 9)]
    await site.see(
        {"JobArrayID": "5_1", "RestartCnt": "1"}, PENDING | {"JobArrayID": "5_[2-9]", "JobID": "5"}
    )
    assert (await site.ledger.find_job("5_1~1")).resubmitted_as == "5_1"
    assert (await site.ledger.find_job("5_1")).state is JobState.RUNNING


async def test_a_job_that_vanishes_ends_without_an_invented_result(site):
    await site.see({})
    await site.see()
    job = await site.ledger.find_job("7")
    assert (job.state, job.exit_status) == (JobState.ERROR, None) and "no longer lists" in job.reason


async def test_a_slow_listing_does_not_undo_newer_news(site):
    await site.see({})
    site.slurm.gate = asyncio.Event()
    slow = asyncio.create_task(site.jobs.read_all())
    await asyncio.sleep(0.001)
    site.slurm.jobs = listing({"State": "SUSPENDED"}, {"JobArrayID": "8", "JobID": "8"})
    await asyncio.gather(site.jobs.read_one("7"), site.jobs.read_one("8"))
    site.slurm.gate.set()
    await slow
    assert [job.state for job in site.ledger.jobs.values()] == [JobState.SUSPENDED, JobState.RUNNING]


@pytest.mark.parametrize("state", ["RUNNING", "SUSPENDED"])
async def test_a_suspension_that_corral_missed_is_not_run_time(site, state):
    now = time.time()
    await site.see(
        {"State": state, "StartTime": str(int(now) - 120), "TimeUsed": "0:20", "TimeLimit": "1:00"}
    )
    job = await site.ledger.find_job("7")
    assert job.ask.time - job.run_seconds(site.slurm.jobs["7"].seen) == pytest.approx(40)


async def test_failing_nodes_are_drained_whatever_their_flags_but_not_while_booting(site):
    words = {"n1": "mix-", "n2": "resv", "n3": "idle#"}
    site.slurm.nodes = {name: node(NodeList=name, StateComplete=word) for name, word in words.items()}
    await site.nodes.read()
    for name in words:
        await site.actions.drain_for_health(name, "fan")
    assert site.slurm.commands == [("drain", "n1"), ("drain", "n2")]
    await site.actions.lift_health_drain("n1")
    assert [site.ledger.nodes[name].reason for name in ("n1", "n2")] == ["", "corral: fan"]


async def test_an_admins_drain_is_kept_and_nothing_is_written_blind(site):
    site.slurm.nodes = {"n1": node()}
    await site.nodes.read()
    site.slurm.nodes = None
    await site.actions.drain_for_health("n1", "the check timed out")
    site.slurm.nodes = {"n1": node(StateComplete="idle+drain", Reason="swap fan", User="ana")}
    await site.actions.drain_for_health("n1", "the check timed out")
    await site.actions.lift_health_drain("n1")
    assert not site.slurm.commands
    assert (site.ledger.nodes["n1"].reason, site.ledger.nodes["n1"].drain.actor) == ("swap fan", "ana")


@pytest.mark.parametrize(
    ("word", "reason", "healed"),
    [
        ("idle+not_responding", "none", True),
        ("down+not_responding", "Not responding", True),
        ("down", "Not responding, vendor called", False),
        ("idle+fail", "swap fan", False),
        ("idle+drain+not_responding", "swap fan", False),
        ("idle+powered_down", "none", False),
    ],
)
async def test_what_the_user_slurm_set_is_not_slurms_own_doing(site, word, reason, healed):
    site.slurm.nodes = {"n1": node(StateComplete=word, Reason=reason, User="slurm")}
    await site.nodes.read()
    assert bool(faults_of(site.ledger.nodes["n1"], "slurm")) is healed


async def test_a_drain_that_corral_never_saw_take_effect_is_not_its_own(site):
    await site.ledger.commit(lambda change: change.mark("health-drain:n1", {"reason": "corral: fan"}))
    site.slurm.nodes = {"n1": replace(node(), drained=True, reason=None, drained_since=5)}  # as in OAR
    await site.nodes.read()
    await site.actions.lift_health_drain("n1")
    assert not site.slurm.commands


def test_an_oar_node_is_as_good_as_its_best_resource():
    resources = [
        rows.Resource("n1", 1, "0,32", "Alive", False, True, None, None),
        rows.Resource("n1", 2, "1+33", "Dead", True, True, 5, 6),
    ]
    report = rows.report("n1", resources)
    assert (report.state, report.cpus, report.cpus_out) == (NodeState.ALIVE, 4, ((NodeState.DEAD, (1, 33)),))
    assert report.partly_drained and not report.drained
