"""Hooks, and the failures that a node raises as events."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.containment.node import UNTIL_RELEASED, refusal
from tests.support.waiting import wait_until


def test_hooks_run_around_the_job(node):
    log = node.work / f"hooks-{node.driver}"
    node.configure(
        prologue=f"echo before $CORRAL_JOB_ID $CORRAL_JOB_USER $CORRAL_NODE >> {log}",
        epilogue=f"echo after $CORRAL_EXIT_STATUS $(ls $CORRAL_JOB_TMPDIR) >> {log}",
    )
    job = node.job().prepare().prepare().start(f"echo during >> {log}; touch $TMPDIR/result; exit 3")
    job.report()
    job.end()
    job.end()
    assert log.read_text().splitlines() == [f"before {job.id} someone n1", "during", "after 3 result"]


@pytest.mark.parametrize(
    ("hook", "timeout", "words"),
    [("echo no scratch; exit 2", 30, "exited 2: no scratch"), ("sleep 600", 0.1, "took over 0.1 s")],
)
def test_failing_hooks(node, hook, timeout, words):
    node.configure(prologue=hook, hook_timeout=timeout)
    refused = refusal(node.job().prepare)
    assert (refused.event, refused.message) == ("PROLOGUE_ERROR", f"the node prologue {words}")
    node.assert_nothing_left()
    node.configure(epilogue=hook, hook_timeout=timeout)
    assert node.job().prepare().end()["failures"] == [["EPILOGUE_ERROR", f"the node epilogue {words}"]]


def test_ending_a_job_cuts_its_prologue_short(node):
    begun = node.work / f"begun-{node.driver}"
    node.configure(prologue=f"touch {begun}; sleep 600", hook_timeout=600)
    job = node.job()
    preparing = node.agent.request("prepare", **job.spec)
    wait_until(begun.exists)
    assert job.end()["failures"] == []
    assert refusal(preparing.result).event is None  # which is no fault of the node's


def test_no_place_for_the_temporary_directory(node):
    node.configure(tmp_root="/no/such/folder")
    assert refusal(node.job().prepare).event == "CANNOT_CREATE_TMP_DIRECTORY"


@contextmanager
def small_disk(node, folder):
    """Mounts a tmpfs in the agent's own namespace. Yields a function that fills it."""
    inside = ["nsenter", f"--target={node.agent.pid}", "--mount"]
    os.makedirs(folder, exist_ok=True)
    subprocess.run([*inside, "mount", "-t", "tmpfs", "-o", "size=256k", "small", folder], check=True)
    try:
        yield lambda: subprocess.run([*inside, "cp", "/dev/zero", f"{folder}/.full"], capture_output=True)
    finally:
        subprocess.run([*inside, "umount", "--lazy", folder], check=True)


def test_a_full_disk_refuses_new_jobs_and_still_reports_old_ones(new_node, root):
    node = new_node("auto", popen={"prefix": ["unshare", "--mount"]})
    with small_disk(node, str(node.tmp)) as fill:
        fill()
        assert refusal(node.job().prepare).event == "CANNOT_WRITE_NODE_FILE"
    with (
        small_disk(node, f"{node.agent.folder}/jobs") as fill,
        small_disk(node, f"{node.agent.folder}/spool") as too,
    ):
        job = node.run(f"{UNTIL_RELEASED}; exit 9")
        fill()
        too()
        assert refusal(node.job().prepare).event == "CANNOT_WRITE_PID_FILE"
        job.call("freeze")
        job.call("thaw")
        job.release()
        assert job.report()["exit_status"] == 9
        assert (job.end()["exit_status"], job.end()["failures"]) == (9, [])
        node.tidy()
    node.assert_nothing_left()


def test_clean_up_enters_no_mount(new_node, root):
    node = new_node("auto", popen={"prefix": ["unshare", "--mount"]})
    (node.work / "data").mkdir()
    (node.work / "data" / "precious").touch()
    job = node.run(f"mkdir $TMPDIR/data; mount --bind {node.work}/data $TMPDIR/data")
    job.finish()
    ((event, message),) = job.end()["failures"]
    assert (event, "cannot remove" in message) == ("CPUSET_CLEAN_ERROR", True)
    assert (node.work / "data" / "precious").exists()
