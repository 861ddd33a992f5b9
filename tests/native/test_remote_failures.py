"""Nodes that break, go silent or reboot around a job, over real sshd servers."""

import threading
from contextlib import contextmanager

import pytest

from backend.api.jobs import Attach, Input
from tests.containment import hung_mount
from tests.support.corral import Corral
from tests.support.driver import Driver, is_frozen
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.waiting import PATIENCE, wait_until

pytestmark = needs_sshd

CONFIG = """
[jobs]
tmp_root = "/run/scratch"
launch_timeout = "3s"
kill_grace = "1s"
[hooks]
server_prologue = "cd WORK; touch asked.flag; while test -e gate.flag; do sleep 0.02; done"
"""
RUN = "echo $CORRAL_NODE >> runs.flag"


@pytest.fixture(scope="module")
def nodes():
    with SshNodes(2) as nodes:
        for node in nodes:
            node.run("mkdir /run/scratch")
        yield nodes


@pytest.fixture(scope="module")
def module_site(nodes):
    with Corral() as corral:
        corral.configure(nodes.config() + CONFIG.replace("WORK", str(corral.work)))
        yield Driver(corral.up())


@contextmanager
def broken(node, break_it, mend_it):
    node.run(break_it)
    try:
        yield
    finally:
        node.run(mend_it)


def assert_runs_once_on_n2(site, id, event):
    job = site.wait(id)
    assert job.state == "Error" and event in site.types(id) and site.node("n1").state == "Suspected"
    assert site.wait(job.resubmitted_as).state == "Terminated"
    assert (site.work / "runs.flag").read_text() == "n2\n"


@pytest.mark.parametrize(
    ("options", "event"),
    [("ro", "CANNOT_CREATE_TMP_DIRECTORY"), ("size=4k", "CANNOT_WRITE_NODE_FILE")],
)
def test_a_node_without_room_for_the_jobs_files(site, nodes, options, event):
    fill = f"mount -t tmpfs -o {options} full /run/scratch; head -c 8192 /dev/zero >/run/scratch/x || true"
    with broken(nodes["n1"], fill, "umount /run/scratch"):
        assert_runs_once_on_n2(site, site.submit(RUN), event)


def test_a_failure_on_the_second_node_does_not_blame_the_first(site, nodes):
    with broken(nodes["n2"], "mount -t tmpfs -o ro full /run/scratch", "umount /run/scratch"):
        assert site.wait(site.submit(RUN, nodes=2)).state == "Error"
    assert [site.node(name).state for name in ("n1", "n2")] == ["Alive", "Suspected"]


def test_a_cpuset_that_cannot_be_made(site, nodes):
    if "cpuset" not in nodes["n1"].cgroups:
        pytest.skip("needs cgroup v1")
    (root,) = nodes["n1"].cgroups["cpuset"].glob("corral-*")
    with broken(nodes["n1"], f"mount --bind -o ro {root} {root}", f"umount {root}"):
        assert_runs_once_on_n2(site, site.submit(RUN), "CPUSET_ERROR")


def at_the_gate(site):
    """A job that has been placed on n1, and that no node has heard of."""
    (site.work / "gate.flag").touch()
    id = site.submit(RUN)
    wait_until((site.work / "asked.flag").exists)
    return id


def test_a_node_found_dead_at_launch(site, nodes):
    id = at_the_gate(site)
    nodes["n1"].kill_sshd()
    (site.work / "gate.flag").unlink()
    assert_runs_once_on_n2(site, id, "PING_CHECKER_NODE_SUSPECTED")
    nodes["n1"].start_sshd()
    site.wait_for_node("n1", "Alive")


@pytest.mark.lab
def test_a_node_that_answers_but_never_takes_the_job(site, nodes):
    id = at_the_gate(site)
    server = f"python3 -IS - /run/scratch <{hung_mount.__file__} >/run/hung.out 2>&1 & echo $! >/run/hung.pid"
    with broken(nodes["n1"], server, "kill $(cat /run/hung.pid); umount -l /run/scratch"):
        wait_until(nodes["n1"].path("/run/hung.out").read_text)
        (site.work / "gate.flag").unlink()
        wait_until(lambda: "SSH_TRANSFER_TIMEOUT" in site.types(id))
    assert site.wait(id).state == "Error" and not (site.work / "runs.flag").exists()
    assert site.node("n1").state == "Suspected"


def test_a_resume_waits_for_a_node_whose_silence_is_not_yet_noticed(site, nodes):
    id = site.start("exec sleep 1006", nodes=2)
    site.act("suspend", id, duration=2)
    nodes["n2"].cut()
    try:
        site.wait_for_node("n2", "Suspected")
        wait_until(lambda: site.job(id).reason.startswith(("waits for n2", "could not", "running")))
    finally:
        nodes["n2"].restore()
    assert "RESUME_ERROR" not in site.types(id)
    site.wait_for_node("n2", "Alive")
    site.wait(id, "Running")
    assert [node.frozen_jobs().get(id, False) for node in nodes] == [False, False]


def test_silence_touches_no_job_and_a_returning_node_first_loses_the_ended_ones(site, nodes):
    node = nodes["n1"]
    kept, doomed = site.start("exec sleep 1001", on="n1"), site.start("exec sleep 1002", on="n1")
    node.cut()
    site.wait_for_node("n1", "Suspected")
    assert site.types(node="n1")[-1] == "NODE_UNREACHABLE"
    wait_until(lambda: site.job(kept).stale)
    assert "left as it is" in site.attempt("suspend", kept).message
    assert "left as it is" in site.attempt("requeue", kept).message
    assert not site.act_on_nodes("n1", "state", "Alive")[0].ok

    assert "may have processes left on n1" in site.attempt("kill", doomed).message
    assert "PING_CHECKER_NODE_SUSPECTED_END_JOB" in site.types(doomed) and node.pids("sleep 1002")
    node.restore()
    site.wait_for_node("n1", "Alive")
    assert not node.pids("sleep 1002")
    (pid,) = node.pids("sleep 1001")
    assert site.job(kept).state == "Running" and not is_frozen(pid)


def test_the_other_nodes_end_a_job_at_its_walltime_if_the_first_is_silent(site, nodes):
    id = site.start("exec sleep 1005", nodes=2, time=5)
    nodes["n1"].kill_sshd()
    job = site.wait(id)
    assert job.state == "Error" and "walltime of 5s reached on n2" in job.reason
    nodes["n1"].start_sshd()
    site.wait_for_node("n1", "Alive")


def test_a_reboot_ends_the_nodes_jobs_with_that_reason(site, nodes):
    both, other = site.start("exec sleep 1003", nodes=2), site.start(on="n1")
    nodes["n2"].reboot()
    nodes["n2"].run("mkdir /run/scratch")
    job = site.wait(both)
    assert (job.state, job.reason, job.resubmitted_as) == ("Error", "n2 rebooted", None)
    assert not nodes["n1"].pids("sleep 1003") and site.job(other).state == "Running"
    site.wait_for_node("n2", "Alive")


def test_a_terminal_outlives_its_link_and_its_agent(site, nodes):
    id = site.submit("while read line; do echo got $line; done", on="n1", interactive=True)
    with site.corral.client() as client:
        client.socket.settimeout(PATIENCE)
        screen = []
        reader = threading.Thread(target=lambda: screen.extend(client.stream(Attach(id=id, size=(24, 80)))))
        reader.start()
        site.wait(id, "Running")

        def answers(word):
            client.feed(Input(data=word + b"\n"))
            return any(b"got " + word in output.stdout for output in screen)

        nodes["n1"].kill_agent()
        wait_until(lambda: answers(b"one"), every=0.3)
        nodes["n1"].kill_sshd()
        nodes["n1"].start_sshd()
        wait_until(lambda: answers(b"two"), every=0.3)
        client.feed(Input(data=b"\x04"))
        reader.join()
    assert site.wait(id).state == "Terminated"


def test_the_jobs_of_a_node_that_is_declared_dead_can_be_requeued(site, nodes):
    id = site.start("exec sleep 1004")
    nodes["n1"].kill_sshd()
    site.wait_for_node("n1", "Suspected")
    site.attempt("kill", id)
    assert "may still run there" in site.attempt("requeue", id).message
    site.act_on_nodes("n1", "state", "Dead")
    assert site.wait(site.act("requeue", id).split()[-1], "Running").nodes == ["n2"]
    nodes["n1"].start_sshd()
    wait_until(lambda: not nodes["n1"].pids("sleep 1004"))
