"""Freezing, signalling and killing a job, whatever its processes do."""

import os
import signal
import subprocess
import time

import pytest

from backend.agent import procfs
from backend.agent.containment.cgroups import pids_beneath
from backend.agent.procfs import is_running
from tests.containment.hung_mount import hung_mount
from tests.containment.node import FORK_STORM, UNTIL_RELEASED, python, refusal
from tests.support.waiting import wait_until

ESCAPERS = """
trap '' TSTP TERM HUP
(setsid sh -c 'sleep 600 & echo $!' &)
(env -i setsid sleep 600 & echo $!)
echo $$
exec sleep 600
"""


def test_freezing_takes_what_double_forks_and_ignores_signals(node):
    job = node.run(ESCAPERS)
    pids = job.printed_pids(3)
    for _ in range(2):
        job.call("freeze")
        assert job.frozen_in_kernel(pids)
    assert node.inventory()[job.id]["frozen"]
    for _ in range(2):
        job.call("thaw")
    wait_until(lambda: all(procfs.read_process(pid).state == "S" for pid in pids))
    assert not job.frozen_in_kernel(pids)


def test_a_frozen_job_does_nothing_and_then_carries_on(node):
    job = node.run(f"echo $$; {UNTIL_RELEASED}; echo done")
    job.lines(1)
    job.call("freeze")
    job.release()
    job.call("signal", signal=signal.SIGCONT)
    node.run("sleep 0.1").finish()
    assert "done" not in job.text()
    job.call("thaw")
    assert job.finish().endswith("done\n")


@pytest.mark.parametrize("frozen", [False, True])
def test_ending_kills_everything(node, frozen):
    job = node.run(ESCAPERS)
    pids = job.printed_pids(3)
    if frozen:
        job.call("freeze")
    ended = job.end("killed by root")
    assert (ended["exit_status"], ended["failures"]) == (137, [])
    assert not procfs.read_processes(pids)
    assert node.cgroups() == []
    assert job.text().endswith("corral: killed by root\n")


def test_ending_thaws_a_cgroup_that_the_job_froze_inside_itself(cgroup_node):
    job = cgroup_node.run("sleep 600 & echo $!; wait")
    (pid,) = job.printed_pids(1)
    inner = job.cgroup("freezer") / "step_0" / "task_0" / "inner"
    inner.mkdir()
    (inner / "cgroup.procs").write_text(str(pid))
    file, value = ("freezer.state", "FROZEN") if cgroup_node.driver == "cgroup1" else ("cgroup.freeze", "1")
    (inner / file).write_text(value)
    job.call("freeze")
    assert job.end()["failures"] == []
    assert not is_running(pid)


def test_a_fork_storm_is_capped_and_killed(cgroup_node):
    cgroup_node.configure(max_processes=40)
    job = cgroup_node.run(FORK_STORM)
    wait_until(lambda: any(file.read_text() != "max 0\n" for file in job.cgroup("pids").rglob("pids.events")))
    assert int((job.cgroup("pids") / "pids.current").read_text()) <= 40
    job.call("freeze")
    pids = pids_beneath(str(job.cgroup("freezer")))
    job.call("thaw")
    assert job.end()["failures"] == []
    assert not any(map(is_running, pids))


def test_a_process_that_keeps_changing_its_pid_is_frozen_and_killed(node):
    hops = node.work / f"hops-{node.driver}"
    hopper = f"""
import os, time
log = os.open({str(hops)!r}, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
if os.fork():
    time.sleep(600)
while not os.fork():
    os.setsid(); os.write(log, b".")
os._exit(0)
"""
    job = node.run(python(hopper))
    wait_until(lambda: hops.exists() and hops.stat().st_size > 20)
    job.call("freeze")
    size = hops.stat().st_size
    node.run("sleep 0.1").finish()
    assert hops.stat().st_size == size
    job.call("thaw")
    wait_until(lambda: hops.stat().st_size > size)
    assert job.end()["failures"] == []


@pytest.mark.parametrize("node", ["processes"], indirect=True)
def test_a_job_is_not_taken_for_empty_between_a_parents_death_and_its_childs_discovery(node):
    """Many times over, since about one kill in fifty meets that moment."""
    hopper = """
import itertools, os, time
if os.fork():
    time.sleep(600)
for hop in itertools.count():
    if os.fork(): os._exit(0)
    if hop == 10: print()
"""
    for _ in range(100):
        job = node.run(python(hopper))
        job.lines(1)
        assert job.end()["failures"] == []


def test_a_signal_reaches_every_process(node):
    listener = "trap 'echo heard; exit' USR1; echo ready; while :; do sleep 0.02; done 2>/dev/null"
    job = node.run(["sh", "-c", 'trap : USR1; setsid sh -c "$0" & setsid sh -c "$0" & wait; wait', listener])
    job.lines(2)
    job.call("signal", signal=signal.SIGUSR1)
    assert job.finish().count("heard") == 2


def test_sigkill_reaches_a_frozen_job(node):
    job = node.run(["sleep", "600"])
    job.call("freeze")
    job.call("signal", signal=signal.SIGKILL)
    assert job.report()["exit_status"] == 137


def test_ending_one_job_spares_the_same_users_others(node):
    first, second = node.run(ESCAPERS), node.run(ESCAPERS)
    with subprocess.Popen(["sleep", "600"]) as outsider:
        spared = [*second.printed_pids(3), outsider.pid]
        first.printed_pids(3)
        first.end()
        assert all(map(is_running, spared))
        outsider.kill()


def test_a_stuck_process_fails_the_freeze_then_the_clean_up_and_goes_when_it_can(node):
    node.configure(freeze_timeout=0.2, cleanup_timeout=0.2)
    with hung_mount(node.folder / "hung") as mount:
        job = node.run(f"cat {mount.path} & echo $!; {UNTIL_RELEASED}; echo running; wait")
        (stuck,) = job.printed_pids(1)
        mount.stdout.readline()
        assert f"{stuck} (cat, state D)" in refusal(job.call, "freeze").message
        assert not node.inventory()[job.id]["frozen"]
        job.release()
        job.lines(2)
        ((event, message),) = job.end()["failures"]
        assert event == "CPUSET_CLEAN_ERROR"
        assert f"{stuck} (cat, state D)" in message
        job.forget()
        node.agent.restart()
        assert job.id not in node.inventory()
        assert "has ended" in refusal(job.prepare).message
    wait_until(lambda: not os.listdir(f"{node.agent.folder}/jobs"))
    assert not is_running(stuck)


def test_a_launch_that_hangs_holds_up_nothing_else(node):
    with hung_mount(node.folder / "hung-launch") as mount:
        job = node.job().prepare()
        launch = node.agent.request("start", job=job.id, launch=job.launch(["true"]), output=mount.path)
        assert node.run("echo fine").finish() == "fine\n"
        ending = node.agent.request("end", job=job.id, note="")
    assert ending.result()["failures"] == []
    wait_until(lambda: not launch.frames.empty())


def test_a_shell_that_is_starting_a_command_freezes(node):
    """On cgroup v1 the kernel misses a parent that is just beginning to wait in vfork."""
    job = node.run("for n in 1 2 3; do while :; do /bin/true; done & echo $!; done; wait")
    shells = job.printed_pids(3)
    for _ in range(150):
        job.call("freeze")
        assert node.driver == "processes" or job.frozen_in_kernel(shells)  # a signal waits for the vfork
        job.call("thaw")
        time.sleep(0.002)  # lets the shells run on to another moment
