"""What must hold between faults, and after the last."""

import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from backend.api.history import ListSamples, ShowGraphs
from backend.api.jobs import ActOnJobs, JobAction
from tests.faults.workload import STARTS
from tests.support.waiting import wait_until

LONGEST_GAP = 3  # seconds between two samples; a busy machine may be a tick late
EVENTS_OF_ACTIONS = {"suspend": "HOLD_RUNNING_JOB", "resume": "RESUME_JOB", "kill": "FRAG_JOB_REQUEST"}


def _soon_none(find_wrong):
    with suppress(AssertionError):
        return wait_until(lambda: not find_wrong(), every=0.3)
    assert not (wrong := find_wrong()), wrong


def wait_for_live_graph(ground, node, seconds):
    """Until the witness's graph has that many new values from the node. An idle job's shows no spike."""
    since = time.time()

    def has_grown():
        graphs = ground.site.one(ShowGraphs(job=ground.witness, node=node.name, span=60, points=60))
        cpu, mem = (line.values for line in graphs.lines)
        assert all(0 <= value < 2 for value in cpu if value is not None), cpu
        return sum(value is not None and graphs.start + n > since for n, value in enumerate(mem)) >= seconds

    wait_until(has_grown, f"{node.name}'s live graph to go on", every=0.5)


def check_long_jobs(ground, workload):
    """The record says what was promised, and the kernel of each node agrees with the record."""

    def find_wrong():
        cgroups = {node.name: node.frozen_jobs() for node in ground.nodes if node.cgroups}
        for piece in workload.long:
            job = ground.site.job(piece.id)
            if job.started is None:
                continue
            if job.state not in ([piece.promised] if piece.promised else ["Running", "Suspended"]):
                return f"{piece} is {job.state}: {job.reason}"
            suspended = job.state == "Suspended"
            if (frozen := ground.nodes[job.nodes[0]].frozen_processes(piece.token)) != [suspended]:
                return f"{piece} is {job.state}, but its processes' frozen states are {frozen}"
            for node in cgroups.keys() & job.nodes:
                if (frozen := cgroups[node].get(job.id)) != suspended:
                    return f"{piece} is {job.state}, but on {node} its cgroup's frozen state is {frozen}"
        if any(frozen.get(ground.witness, True) for frozen in cgroups.values()):
            return f"the witness is frozen or gone: {cgroups}"
        return None

    _soon_none(find_wrong)


def check_work(ground, workload):
    jobs, events = ground.site.jobs(finished=True), ground.site.events()
    starts = Counter(
        word for node in ground.nodes for word in node.run(f"touch {STARTS}; cat {STARTS}").stdout.split()
    )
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
            assert len(chain) in (0, 3) or piece.may_be_killed, chain
            continue
        job = chain[-1]
        if piece.exit_status is not None:
            assert (job.state, job.exit_status) == ("Terminated", piece.exit_status), f"{piece}: {job}"
            assert types[job.id, "SWITCH_INTO_TERMINATE_STATE"] == types[job.id, "JOB_STARTED"] == 1, job
        else:
            assert job.state != "Error" or piece.may_be_killed, f"killed by mistake: {job}"
            assert job.state == piece.promised or piece.promised != "Error", f"a kill was lost: {job}"
        for verb, type in EVENTS_OF_ACTIONS.items():
            assert types[job.id, type] >= piece.acknowledged[verb], f"a {verb} was lost: {piece}"
    assert ground.site.job(ground.witness).state == "Running"
    assert [event.id for event in events] == list(range(1, len(events) + 1))
    assert all(events[id - 1].message == message for id, message in workload.followed.items())
    check_times(ground, jobs, events)
    return len(jobs), len(events)


def check_times(ground, jobs, events):
    """They are the server's, whatever the nodes' clocks say."""
    now = time.time()
    for job in jobs:
        times = [ground.began, *filter(None, (job.submitted, job.started, job.ended)), now]
        assert times == sorted(times) and (job.run_seconds or 0) <= now - job.submitted, job
    for event in events:
        assert event.job is None or ground.began <= event.time <= now, event


def check_samples(ground, unsampled):
    """Only a node that had no agent or did not run, in the spans of `unsampled`, may have gaps."""
    now = time.time()
    samples = [sample for page in ground.site.all(ListSamples(id=ground.witness)) for sample in page]
    assert all(ground.began - 1 <= sample.time <= time.time() + 1 for sample in samples)
    for node in ground.nodes.names:
        times = [sample.time for sample in samples if sample.node == node]
        assert len(times) == len(set(times)), f"{node}: a second was sampled twice"
        since = ground.witnessed_since
        excuses = sorted((start, end) for name, start, end in unsampled if name == node)
        for before, after in pairwise([since, *(at for at in times if at > since), now - LONGEST_GAP]):
            assert after - before - _covered(before, after, excuses) <= LONGEST_GAP, (
                f"{node}: no sample for {after - before} s at {before}"
            )
    return len(samples)


def _covered(since, until, spans):
    """The seconds that lie in at least one of the sorted spans."""
    seconds = 0
    for start, end in spans:
        seconds += max(0, min(end, until) - max(start, since))
        since = max(since, end)
    return seconds


def _traces_of_jobs(node):
    folders = node.run("find /run/corral-*-*-* /run/corral-agent/*/jobs/* -maxdepth 0", check=False)
    return node.pids("sleep") + node.find_cgroups("corral-*/uid_*/job_*") + folders.stdout.split()


def _traces_of_agents(node):
    files = node.run("find /run /var/lib -path '*/corral-*/*'", check=False)
    return node.pids("python") + node.find_cgroups("corral-*") + files.stdout.split()


def check_nothing_left(ground):
    """First with the agents running, since what they tidy as they stop would hide what jobs had left."""
    site = ground.site
    site.all(ActOnJobs(action=JobAction(verb="kill"), ids=[job.id for job in site.jobs()]))
    _soon_none(lambda: {node.name: left for node in ground.nodes if (left := _traces_of_jobs(node))})
    site.corral.down("--all")
    _soon_none(lambda: {node.name: left for node in ground.nodes if (left := _traces_of_agents(node))})
    for node in ground.nodes:
        assert node.run("cat ~root/.ssh/authorized_keys").stdout.count("\n") == 1


def conclude(ground, workload, unsampled=()):
    site = ground.site
    ground.settle()
    short = {piece.token for piece in workload.pieces if piece.exit_status is not None}
    wait_until(lambda: not any(job.name in short for job in site.jobs()), "the short jobs to end")
    jobs, events = check_work(ground, workload)
    samples = check_samples(ground, unsampled)
    check_nothing_left(ground)
    assert "Traceback" not in site.corral.log()
    print(f"{jobs} jobs, {workload.actions} actions, {events} events and {samples} samples are accounted for")
