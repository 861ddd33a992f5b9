"""Jobs outlive their agent, and the next one takes them over."""

import os
import shutil
import signal

import pytest

from backend.agent import procfs
from backend.agent.jobs.keepers import Keeper
from backend.agent.jobs.record import Record
from backend.agent.procfs import is_running
from tests.containment.node import MIB, UNTIL_RELEASED, holding, refusal
from tests.support.waiting import wait_until


def test_a_job_that_ends_while_there_is_no_agent_keeps_its_status(node):
    job = node.run(f"echo $$; {UNTIL_RELEASED}; exit 42")
    (pid,) = job.printed_pids(1)
    node.agent.kill()
    job.release()
    wait_until(lambda: not is_running(pid))
    assert node.agent.connect()["jobs"]["jobs"][job.id]["started"]
    assert job.report()["exit_status"] == 42
    ended = job.end("a note")
    assert job.text().endswith("corral: a note\n")
    assert node.agent.restart()["jobs"]["jobs"][job.id]["ended"]
    assert job.end() == ended


def test_an_adopted_job_stays_frozen_and_keeps_its_orphans_and_its_limits(node):
    job = node.job(mem=32 * MIB).prepare()
    job.start(["sh", "-c", f'(setsid sleep 600 & echo $!); {UNTIL_RELEASED}; "$@"', "sh", *holding(80)])
    (orphan,) = job.printed_pids(1)
    job.call("freeze")
    assert node.agent.restart()["jobs"]["jobs"][job.id]["frozen"]
    assert job.frozen_in_kernel([orphan])
    job.release()
    job.call("thaw")
    assert job.report()["event"] == "MEMORY_LIMIT"
    wait_until(lambda: not is_running(orphan))


def test_a_new_agent_enforces_the_walltime_that_ran_out_meanwhile(node):
    job = node.run(["sleep", "600"], time=0.5)
    node.agent.restart()
    assert job.report()["event"] == "WALLTIME"


def test_a_job_that_ended_in_time_is_not_killed_by_an_agent_that_comes_late(node):
    jobs = [node.run(f"echo $$; {UNTIL_RELEASED}", time=600) for _ in range(6)]
    ids = {job.id for job in jobs}
    pids = [pid for job in jobs for pid in job.printed_pids(1)]
    node.agent.kill()
    for job in jobs:
        job.release()
    wait_until(lambda: not any(map(is_running, pids)))
    for job in jobs:  # as if the agent had been away for an hour
        record = Record.load(f"{node.agent.folder}/jobs/{job.id}")
        record.running_since -= 3600
        record.save()
    node.agent.connect()
    reports = [node.agent.next_report("job", lambda body: body["job"] in ids) for _ in jobs]
    assert [(report["what"], report["exit_status"]) for report in reports] == [("exited", 0)] * len(jobs)
    assert [job.text() for job in jobs] == [f"{pid}\n" for pid in pids]


def test_a_kill_by_the_kernel_while_there_is_no_agent_is_explained(cgroup_node):
    job = cgroup_node.job(mem=32 * MIB).prepare()
    job.start(["sh", "-c", f'echo $$; {UNTIL_RELEASED}; exec "$@"', "sh", *holding(80)])
    (pid,) = job.printed_pids(1)
    cgroup_node.agent.kill()
    job.release()
    wait_until(lambda: not is_running(pid))
    cgroup_node.agent.connect()
    assert job.report()["event"] == "MEMORY_LIMIT"


def test_a_job_outlives_its_keeper_and_the_spawner(node):
    job = node.run(f"echo $$; {UNTIL_RELEASED}")
    (pid,) = job.printed_pids(1)
    job.call("tally")
    for keeper in node.keepers():
        os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: not node.keepers())
    assert node.run("echo fine").finish() == "fine\n"
    assert is_running(pid)
    job.release()
    report = job.report()
    assert (report["what"], report["exit_status"]) == ("exited", None)
    assert "keeper" in report["message"]


def test_stale_cgroups_go_idle_ones_stay_and_unknown_work_is_only_reported(cgroup_node):
    node = cgroup_node
    stale, idle, unknown = node.run("true"), node.job().prepare(), node.run("echo $$; exec sleep 600")
    stale.finish()
    (pid,) = unknown.printed_pids(1)
    node.agent.kill()
    for job in (stale, unknown):
        Keeper.find(f"{node.agent.folder}/jobs/{job.id}/0.0.sock").dismiss()
        shutil.rmtree(f"{node.agent.folder}/jobs/{job.id}")
    held = node.agent.connect()["jobs"]["jobs"]
    assert {job: held[job]["known"] for job in held} == {idle.id: True, unknown.id: False}
    assert (stale.cgroup("freezer").exists(), idle.cgroup("freezer").exists()) == (False, True)
    assert len(os.listdir(node.tmp)) == 2
    assert refusal(unknown.prepare).event == "CPUSET_ERROR"
    assert is_running(pid)
    assert unknown.end()["failures"] == []
    assert not is_running(pid)


def test_a_change_of_driver_waits_until_no_job_is_left(cgroup_node):
    job = cgroup_node.run(["sleep", "600"])
    assert cgroup_node.configure(containment="processes")["hardware"]["containment"] == cgroup_node.driver
    job.end()
    job.forget()
    roots = cgroup_node.roots().values()
    assert cgroup_node.configure(containment="processes")["hardware"]["containment"] == "processes"
    assert not any(map(os.path.exists, roots))


@pytest.mark.parametrize("driver", ["cgroup", "processes"])
def test_stopping_for_good_leaves_nothing(new_node, driver):
    node = new_node(driver)
    (pid,) = node.run("echo $$; exec sleep 600").printed_pids(1)
    roots = node.roots().values()
    node.agent.stop()
    assert not procfs.read_process(pid)
    assert not any(map(os.path.exists, roots))
    assert os.listdir(node.tmp) == []
    wait_until(lambda: not node.keepers())


def test_a_configured_cgroup_holds_the_subtree(cgroup_node, new_node):
    site = cgroup_node.roots()
    if cgroup_node.driver != "cgroup2":
        pytest.skip("on cgroup v1 one path would lie outside this process's own cgroups")
    node = new_node(cgroup=f"{site['']}/site")
    try:
        job = node.run("cat /proc/self/cgroup", mem=64 * MIB)
        assert f"/site/corral-{node.agent.cluster}-n1/uid_0/job_1/step_0/task_0" in job.finish()
        assert node.hardware["lacks"] == []
    finally:
        node.agent.stop()
        os.rmdir(f"{site['']}/site")


def test_a_start_that_died_with_its_agent_runs_once_when_asked_again(node):
    job = node.job().prepare()
    (spawner,) = wait_until(  # it takes its name a moment after it starts
        lambda: [
            p.pid
            for p in procfs.read_processes().values()
            if p.ppid == node.agent.pid and p.name == "corral-keeper"
        ]
    )
    os.kill(spawner, signal.SIGSTOP)
    request = {"job": job.id, "launch": job.launch(["sh", "-c", "echo ran >> runs"]), "output": os.devnull}
    node.agent.request("start", **request)
    wait_until(lambda: os.path.exists(f"{node.agent.folder}/jobs/{job.id}/0.0.sock"))
    node.agent.kill()
    os.kill(spawner, signal.SIGKILL)
    wait_until(lambda: not is_running(spawner))
    assert not node.agent.connect()["jobs"]["jobs"][job.id]["started"]
    node.agent.call("start", **request)
    assert job.report()["exit_status"] == 0
    node.agent.restart()
    node.agent.call("start", **request)
    assert (node.work / "runs").read_text() == "ran\n"
