import os
import signal
import sys

import pytest

from backend.agent.procfs import is_running
from backend.api.jobs import ActOnJobs, Exec, JobAction
from backend.model.errors import CorralError
from tests.support.driver import is_frozen, launch, local_cluster
from tests.support.waiting import wait_until

MIB = 1 << 20
CONFIG = """
[jobs]
kill_grace = "0.5s"
[hooks]
post_suspend = "test ! -e WORK/post.flag"
pre_resume = "test ! -e WORK/pre.flag || sleep 100"
timeout = "2s"
"""
# Takes 120 MiB, a little at a time, keeps it a while, then prints a sum that needs all of it.
GROW = (
    f"{sys.executable} -S -c 'import time; held = [bytes([i]) * 2**20 for i in range(120)]; "
    "time.sleep(1.5); print(sum(map(len, held)))'"
)


@pytest.fixture(scope="module")
def module_site():
    with local_cluster(CONFIG) as site:
        yield site


def on_both_nodes(site):
    """A two-node job with a process on each, and their pids."""
    id = site.start("sleep 1000 & exec sleep 1000", nodes=2)
    step = site.corral.popen("exec", id, "--on", "local2", "--", "sleep", "1000")
    wait_until(lambda: len(site.pids(id)) == 3)
    return id, site.pids(id), step


def test_suspend_freezes_every_node_and_kill_works_on_a_frozen_job(site):
    id, pids, step = on_both_nodes(site)
    with step:
        site.act("suspend", id)
        assert site.job(id).state == "Suspended" and all(map(is_frozen, pids))
        site.act("resume", id)
        assert site.job(id).state == "Running" and not any(map(is_frozen, pids))
        site.act("suspend", id)
        site.act("kill", id)
        assert not any(map(is_running, pids))
    job = site.job(id)
    assert (job.state, job.exit_status) == ("Error", 137) and job.reason.startswith("killed by ")
    assert len(site.detail(id).pauses) == 2


def test_a_suspension_for_a_time_ends_by_itself(site):
    id = site.start()
    site.act("suspend", id, duration=0.3)
    site.wait(id, "Running")
    assert site.types(id)[-3:] == ["HOLD_RUNNING_JOB", "RESUME_JOB", "JOB_RESUMED"]


def test_a_filter_suspends_all_the_jobs_of_a_node(site):
    here, there = site.start(on="local1"), site.start(on="local2")
    outcomes = site.all(ActOnJobs(action=JobAction(verb="suspend"), where="node:local2"))
    assert [outcome.target for outcome in outcomes] == [there]
    assert (site.job(here).state, site.job(there).state) == ("Running", "Suspended")


def test_a_failed_post_suspend_hook_resumes_the_job(site):
    id = site.start()
    (site.work / "post.flag").touch()
    outcome = site.attempt("suspend", id)
    assert not outcome.ok and "post-suspend hook exited 1" in outcome.message
    site.wait(id, "Running")
    assert "SUSPEND_SCRIPT_ERROR" in site.types(id) and not any(map(is_frozen, site.pids(id)))


def test_a_hung_pre_resume_hook_leaves_the_job_suspended(site):
    id = site.start()
    site.act("suspend", id)
    (site.work / "pre.flag").touch()
    outcome = site.attempt("resume", id)
    assert not outcome.ok and "timed out" in outcome.message
    assert site.job(id).state == "Suspended" and all(map(is_frozen, site.pids(id)))


def test_a_resume_waits_for_the_job_that_borrowed_its_cpus(site, cpus):
    lender = site.start(on="local1", cpus=cpus)
    ordinary, urgent = site.submit(on="local1"), site.submit(on="local1", borrow=True)
    site.act("suspend", lender)
    site.wait(urgent, "Running")
    assert f"waits for job {urgent}" in site.act("resume", lender)
    assert site.job(lender).state == "Resuming" and all(map(is_frozen, site.pids(lender)))
    site.act("kill", urgent)
    site.wait(lender, "Running")
    assert site.job(ordinary).state == "Waiting"


def test_set_grows_shrinks_and_pins_within_what_is_free(site, cpus):
    id = site.start(on="local1")
    (pid,) = site.pids(id)
    site.act("set", id, cpus=cpus)
    assert len(os.sched_getaffinity(pid)) == cpus
    waiting = site.submit(on="local1")
    last = max(os.sched_getaffinity(pid))
    site.act("set", id, pin=(last,))
    assert os.sched_getaffinity(pid) == site.cpus(id)["local1"] == {last}
    site.wait(waiting, "Running")
    assert (
        f"held by job {waiting}" in site.attempt("set", id, pin=tuple(site.cpus(waiting)["local1"])).message
    )
    assert "has only" in site.attempt("set", id, cpus=cpus).message


def test_a_limit_below_use_is_refused_and_kills_nothing(site):
    id = site.start(
        f"{sys.executable} -S -c 'import time; x = b\"x\" * 2**26; time.sleep(1000)'", mem=200 * MIB
    )
    wait_until(lambda: (site.job(id).mem or 0) > 64 * MIB)
    assert not site.attempt("set", id, mem=16 * MIB).ok
    assert "already run" in site.attempt("set", id, time=0.001).message
    job = site.job(id)
    assert (job.state, job.mem_limit) == ("Running", 200 * MIB)
    site.act("set", id, mem=150 * MIB, time=1.0 + job.run_seconds + 1)
    assert "walltime" in site.wait(id).reason


def test_a_job_over_its_memory_is_ended_on_every_node_with_the_figures(site):
    id = site.submit(f"{GROW}; sleep 1000", nodes=2, mem=64 * MIB)
    job = site.wait(id)
    assert job.state == "Error" and "64 MiB" in job.reason and "local1" in job.reason
    assert "MEMORY_LIMIT" in site.types(id) and job.resubmitted_as is None
    assert (site.work / f"corral-{id}.out").read_text().count("64 MiB") >= 1
    assert site.node("local1").state == "Alive"


def test_a_job_paused_at_its_limit_finishes_once_the_limit_is_raised(site):
    id = site.submit(GROW, nodes=2, mem=64 * MIB, on_limit="suspend")
    job = site.wait(id, "Suspended")
    assert "at-limit" in job.flags and f"corral set {id} --mem" in job.reason
    site.act("set", id, mem=256 * MIB)
    site.act("resume", id)
    assert site.wait(id).exit_status == 0
    assert str(120 * MIB) in (site.work / f"corral-{id}.out").read_text().splitlines()


def test_a_signal_reaches_the_job(site):
    id = site.start("trap 'exit 7' USR1; touch ready.flag; while :; do sleep 0.05; done")
    wait_until((site.work / "ready.flag").exists)
    assert site.act("signal", id, signal=signal.SIGUSR1) == "sent SIGUSR1"
    job = site.wait(id)
    assert (job.state, job.exit_status) == ("Terminated", 7)


def test_requeue_ends_the_run_before_the_next_begins(site):
    id = site.start()
    (pid,) = site.pids(id)
    again = site.act("requeue", id).split()[-1]
    assert not is_running(pid) and site.job(id).resubmitted_as == again
    site.wait(again, "Running")
    assert "already resubmitted" in site.attempt("requeue", id).message
    done = site.wait(site.submit("echo once >> runs.flag")).id
    site.wait(site.act("requeue", done).split()[-1])
    assert (site.work / "runs.flag").read_text() == "once\nonce\n"


def test_steps_run_inside_the_job_and_are_tallied(site):
    id = site.start(nodes=2)
    outputs = site.all(
        Exec(id=id, on="local[1-2]", tasks=2, launch=launch("echo $CORRAL_NODE; exit 3", site.work))
    )
    assert (
        sorted(output.stdout for output in outputs if output.stdout) == [b"local1\n"] * 2 + [b"local2\n"] * 2
    )
    assert {output.task: output.exit_status for output in outputs if output.exit_status} == dict.fromkeys(
        range(4), 3
    )
    with pytest.raises(CorralError, match="has 1 CPU"):
        site.all(Exec(id=id, cpus=2, launch=launch("true", site.work)))
    site.act("kill", id)
    assert [(task.step, task.task) for task in site.detail(id).tasks] == [(0, 0), *((1, n) for n in range(4))]


def test_absent_is_refused_with_the_jobs_it_would_kill(site):
    id = site.start(nodes=2)
    (outcome,) = site.act_on_nodes("local2", "state", "Absent")
    assert not outcome.ok and f"job {id}" in outcome.message and "--kill-jobs" in outcome.message
    assert site.node("local2").state == "Alive"
    site.act_on_nodes("local2", "state", "Absent", reason="new disk", force=True)
    node = site.node("local2")
    assert (node.state, node.reason, site.job(id).state) == ("Absent", "new disk", "Error") and node.actor


@pytest.mark.lab
def test_an_idempotent_job_runs_again_after_exit_99_unless_it_was_short(site):
    script = "test -e again.flag && exit 99; touch again.flag; sleep 61; exit 99"
    id = site.submit(script, type="idempotent")
    wait_until(lambda: site.job(id).ended and site.job(id).resubmitted_as, timeout=150, every=1)
    second = site.wait(site.job(id).resubmitted_as)
    assert (second.exit_status, second.resubmitted_as) == (99, None)
