"""Runs the workload on three sshd nodes under seeded faults, or for a long soak, and checks what is left."""

import ctypes
import os
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from backend.agent.bootstrap import resident_pid
from backend.api.history import ListSamples
from backend.api.nodes import ListNodes
from backend.api.server import ShowStatus
from backend.model.errors import CorralError
from tests.faults import faults
from tests.faults.workload import Workload
from tests.support.corral import Corral
from tests.support.driver import Driver, is_frozen
from tests.support.sshd import SshNodes
from tests.support.waiting import wait_until

CONFIG = '[jobs]\ntmp_root = "/run"\n[health]\ninterval = "10s"\n'
LONGEST_GAP = 3  # seconds between two samples; a busy machine may be a tick late
SETTLE_SECONDS = 120
CLONE_NEWNS = 0x20000


@contextmanager
def proving_ground():
    """Moves this process into a private mount namespace."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "needs root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    with SshNodes(3) as nodes, Corral() as corral:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=600m,mode=755", "home", corral.home.path], check=True
        )
        corral.configure(nodes.config("jobs_per_cpu = 32") + CONFIG)
        try:
            yield Driver(corral.up()), nodes
        except BaseException:
            print(corral.log()[-6000:])
            raise
        finally:
            try:
                corral.down("--all")
            finally:
                subprocess.run(["umount", "-l", corral.home.path], check=True)


def settle(site):
    """Waits until the cluster is whole and no job is changing state. Lifts suspicions, as an admin would."""

    def is_whole():
        with suppress(CorralError):
            out = [node.name for node in site.one(ListNodes()) if node.state != "Alive"]
            if out:
                site.act_on_nodes(",".join(out), "state", "Alive")
            status = site.one(ShowStatus())
            changing = [job for job in site.jobs() if job.state not in ("Running", "Suspended")]
            return status.database == "up" and status.nodes_connected == 3 and not out and not changing
        return False

    wait_until(is_whole, "the cluster to settle", SETTLE_SECONDS, every=0.2)


def check_long_jobs(site, nodes, workload):
    """The record says what was promised, and the kernel agrees with the record."""

    def wrong():
        for piece in workload.long:
            job = site.job(piece.id)
            if job.started is None:
                continue
            if job.state not in ([piece.promised] if piece.promised else ["Running", "Suspended"]):
                return f"{piece} is {job.state}: {job.reason}"
            frozen = [is_frozen(pid) for pid in nodes[job.nodes[0]].pids(piece.token)]
            if frozen != [job.state == "Suspended"]:
                return f"{piece} is {job.state}, but its processes' frozen states are {frozen}"
        return None

    with suppress(AssertionError):
        wait_until(lambda: not wrong(), every=0.3)
    assert not wrong(), wrong()


def check_work(site, workload):
    jobs, events = site.jobs(finished=True), site.events()
    starts = Counter((site.work / "starts").read_text().split())
    runs = {}
    for job in jobs:
        runs.setdefault(job.name, []).append(job)
    types = Counter((event.job, event.type) for event in events)
    for piece in workload.pieces:
        chain = runs.get(piece.token, [])
        assert chain or piece.id is None, f"lost: {piece}"
        assert starts[piece.token] <= 1, f"ran twice: {piece} {chain}"
        assert all(job.started is None and job.resubmitted_as for job in chain[:-1]), chain
        if not starts[piece.token]:  # refused, or given up after three failed launches
            assert len(chain) in (0, 3) or piece.may_be_killed or piece.exit_status is None, chain
            continue
        job = chain[-1]
        if piece.exit_status is not None:
            assert (job.state, job.exit_status) == ("Terminated", piece.exit_status), f"{piece}: {job}"
            assert types[job.id, "SWITCH_INTO_TERMINATE_STATE"] == types[job.id, "JOB_STARTED"] == 1, job
        else:
            assert job.state != "Error" or piece.may_be_killed, f"killed by mistake: {job}"
            assert job.state == piece.promised or piece.promised != "Error", f"a kill was lost: {job}"
        for verb, type in (
            ("suspend", "HOLD_RUNNING_JOB"),
            ("resume", "RESUME_JOB"),
            ("kill", "FRAG_JOB_REQUEST"),
        ):
            assert types[job.id, type] >= piece.acknowledged[verb], (
                f"an acknowledged {verb} was lost: {piece}"
            )
    assert [event.id for event in events] == list(range(1, len(events) + 1))
    assert all(events[id - 1].message == message for id, message in workload.followed.items())
    return len(jobs), len(events)


def check_samples(site, witness, since, unsampled):
    """Only a node without an agent, in the spans of `unsampled`, may have gaps."""
    samples = [sample for page in site.all(ListSamples(id=witness)) for sample in page]
    for node in ("n1", "n2", "n3"):
        times = [since, *(sample.time for sample in samples if sample.node == node and sample.time > since)]
        for before, after in pairwise([*times, time.time() - LONGEST_GAP]):
            excused = any(name == node and start <= after and before <= end for name, start, end in unsampled)
            assert after - before <= LONGEST_GAP or excused, (
                f"{node}: no sample for {after - before} s at {before}"
            )
    return len(samples)


def check_nothing_left(site, nodes):
    site.corral.down("--all")
    for node in nodes:
        wait_until(
            lambda node=node: not node.pids("sleep") and not node.pids("python"), f"{node.name} to empty"
        )
        assert [path for root in node.cgroups.values() for path in root.glob("corral-*")] == []
        assert list(node.path("/run").rglob("corral-*/*")) == []
    assert (nodes.home("root") / ".ssh/authorized_keys").read_text().count("\n") == 1


def storm(seed, count):
    chance, dealt, unsampled = random.Random(seed), Counter(), []
    with proving_ground() as (site, nodes):
        witness, since = site.start("exec sleep 100001", nodes=3), time.time()
        with Workload(site, seed).running() as workload:
            deck = []
            while dealt.total() < count:
                deck = deck or chance.sample(every := faults.OF_A_NODE + faults.OF_THE_SERVER, len(every))
                together = [deck.pop()]
                if chance.random() < 0.3:
                    others = faults.OF_A_NODE if together[0] in faults.OF_THE_SERVER else faults.OF_THE_SERVER
                    together.append(chance.choice(others))
                node, length, began = chance.choice(list(nodes)), chance.choice([0.3, 1, 2, 7]), time.time()
                names = [fault.__name__ for fault in together]
                print(
                    f"{began:.0f} {dealt.total() + 1}: {' and '.join(names)}, {node.name}, {length} s",
                    flush=True,
                )
                time.sleep(chance.uniform(0.5, 1.5))
                with ExitStack() as stack:
                    for fault in together:
                        stack.enter_context(fault(site, node))
                    time.sleep(length)
                dealt.update(names)
                with workload.paused():
                    settle(site)
                    check_long_jobs(site, nodes, workload)
                if faults.kill_agent in together:
                    unsampled.append((node.name, began, time.time()))
        conclude(site, nodes, workload, witness, since, unsampled)
    print(f"seed {seed}: {dealt.total()} faults, {dict(dealt)}")


def conclude(site, nodes, workload, witness, since, unsampled=()):
    settle(site)
    short = {piece.token for piece in workload.pieces if piece.exit_status is not None}
    wait_until(lambda: not any(job.name in short for job in site.jobs()), "the short jobs to end")
    jobs, events = check_work(site, workload)
    samples = check_samples(site, witness, since, unsampled)
    assert "Traceback" not in site.corral.log()
    check_nothing_left(site, nodes)
    print(f"{jobs} jobs, {workload.actions} actions, {events} events and {samples} samples are accounted for")


def _footprint(pid):
    """MiB and descriptors."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / (1 << 20), len(os.listdir(f"/proc/{pid}/fd"))


def soak(seed, seconds):
    """The last quarter is compared with the second; caches fill in the first."""
    with proving_ground() as (site, nodes):
        witness, since = site.start("exec sleep 100001", nodes=3), time.time()
        (lock,) = nodes["n2"].path("/run/corral-agent").glob("*/agent.lock")
        pids = {"server": site.one(ShowStatus()).server_pid, "agent": resident_pid(str(lock.parent))}
        readings = {name: [] for name in pids}
        with Workload(site, seed).running() as workload:
            for _ in range(40):
                with faults.stall_console(site, None):
                    time.sleep(seconds / 40)
                for name, pid in pids.items():
                    readings[name].append(_footprint(pid))
        grown = []
        for name, series in readings.items():
            for index, (unit, slack) in enumerate((("MiB", 4), ("descriptors", 30))):
                quarters = [sorted(r[index] for r in series[n : n + 10])[5] for n in range(0, 40, 10)]
                print(f"{name} {unit}, median of each quarter: {', '.join(f'{q:.1f}' for q in quarters)}")
                grown += [f"{name} {unit}"] * (quarters[3] > quarters[1] + slack)
        conclude(site, nodes, workload, witness, since)
        assert not grown, grown
