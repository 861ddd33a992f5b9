"""The product on a real OAR."""

import re

import pytest

from tests.support.attached import HOSTILE_NAME, Attached, attached, cpu_ticks
from tests.support.schedulers import OarLab
from tests.support.terminal import needs_tmux
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.skipif(bool(OarLab.missing()), reason=str(OarLab.missing()))]
MIB = 1 << 20
CONF = 'WALLTIME_CHANGE_ENABLED="YES"\nSCHEDULER_MIN_TIME_BETWEEN_2_CALLS="0"'
# Four processes that share 100 MiB, of which one keeps a core busy. OAR has no memory controller.
FORKING = """
import os, time
print("hello", flush=True)
held = b"x" * (100 << 20)
for _ in range(3):
    if not os.fork():
        time.sleep(600)
while True:
    pass
"""


@pytest.fixture(scope="module")
def corral():
    with attached(OarLab(CONF)) as corral:
        yield corral


@pytest.fixture
def lab(corral):
    yield corral.lab
    if corral.json("jobs"):
        corral.cli("kill", "--where", "user:alice", status=None)


def start(corral, script="sleep 600", *options):
    id = corral.lab.submit(script, *options)
    corral.wait(id, "Running")
    return id


def sql(lab, query):
    return lab.run("runuser", "-u", "postgres", "--", "psql", "-At", "oar", "-c", query).strip()


def freezer(lab, id):
    return lab.shell(f"cat /sys/fs/cgroup/freezer/node*/oar/alice_{id}/freezer.state").strip()


@needs_tmux
def test_the_console_shows_true_usage_and_controls_a_job(corral, lab):
    lab.run("tee", "work.py", user="alice", input=FORKING)
    id = start(corral, "python3 work.py", "-n", "solver")
    job = corral.await_job(id, lambda job: (job["mem"] or 0) > 100 * MIB and (job["cpu_seconds"] or 0) > 1)
    assert job["mem"] < 140 * MIB and job["user"] == "alice"
    assert corral.cli("logs", id).stdout == "hello\n"
    with corral.console() as console:
        console.wait_for(re.compile(r"solver.*Running.*1[0-3]\d(\.\d)? ?M"))
        console.press("s")
        console.wait_for(re.compile(r"solver.*Suspended"))
        assert (lab.state(id), freezer(lab, id)) == ("Suspended", "FROZEN")
        kernel = int(lab.shell(f"cat /sys/fs/cgroup/cpuacct/node*/oar/alice_{id}/cpuacct.usage")) / 1e9
        corral.await_job(id, lambda job: abs(job["cpu_seconds"] - kernel) < 0.05 and job["cpu"] == 0)
        stopped_at = cpu_ticks(lab, "python3 work.py")
        console.press("r")
        console.wait_for(re.compile(r"solver.*Running"))
        assert (lab.state(id), freezer(lab, id)) == ("Running", "THAWED")
        wait_until(lambda: cpu_ticks(lab, "python3 work.py") > stopped_at)
        console.press("x")
        console.wait_for(re.compile(rf"(?i)kill.*{id}"))
        console.press("y")
        lab.wait_for_state(id, "Error")
    job = corral.wait(id)
    assert job["reason"] == "killed" and job["run_seconds"] < job_seconds(lab, id)
    wait_until(lambda: not lab.shell(f"find /sys/fs/cgroup/freezer -name alice_{id}"))
    wait_until(
        lambda: ("FRAG_JOB_REQUEST", "oar") in [(e["type"], e["actor"]) for e in corral.events("--job", id)]
    )


def job_seconds(lab, id):
    return int(sql(lab, f"SELECT stop_time - start_time FROM jobs WHERE job_id = {id}"))


def test_killing_a_suspended_job_does_not_wait_for_oars_grace_time(corral, lab):
    id = start(corral)
    corral.await_job(id, lambda job: job["mem"])
    corral.cli("suspend", id)
    assert freezer(lab, id) == "FROZEN"
    corral.cli("kill", id)
    assert lab.state(id) == "Error"
    assert "EXTERMINATE" not in sql(lab, f"SELECT type FROM event_logs WHERE job_id = {id}")


def test_hold_release_walltime_and_signal(corral, lab, installed):
    id = start(
        corral, "trap 'exit 7' USR1; echo ready; while :; do sleep 0.1; done", "-l", "core=1,walltime=1"
    )
    corral.cli("set", id, "--time", "90m")
    assert "walltime = 1:30:0" in lab.run("oarstat", "-fj", id)
    waiting = lab.submit("true", "-a", id)
    corral.as_user("alice", installed, "hold", waiting)
    assert lab.state(waiting) == "Hold"
    assert "User alice" in sql(lab, f"SELECT description FROM event_logs WHERE job_id = {waiting}")
    corral.cli("resume", waiting)
    assert lab.state(waiting) == "Waiting"
    assert "oarsub --resubmit" in corral.cli("requeue", id, status=1).stderr
    wait_until(lambda: corral.cli("logs", id, status=None).stdout)
    corral.cli("signal", "USR1", id)
    assert corral.wait(id)["reason"] == "terminated"
    assert corral.wait(waiting)["exit_status"] == 0


def test_a_users_kill_of_her_suspended_job_is_accepted(corral, lab, installed):
    id = start(corral)
    corral.cli("suspend", id)
    assert "grace time" in corral.as_user("alice", installed, "kill", id).stdout
    assert sql(lab, f"SELECT count(*) FROM frag_jobs WHERE frag_id_job = {id}") == "1"
    lab.run("oarresume", id)
    corral.wait(id)


def test_a_user_cannot_release_an_admins_hold(corral, lab, installed):
    id = lab.submit("true", "-a", start(corral))
    corral.cli("hold", id)
    assert "only an admin" in corral.as_user("alice", installed, "resume", id, status=1).stderr
    assert lab.state(id) == "Hold"
    corral.cli("resume", id)
    corral.as_user("alice", installed, "hold", id)
    corral.as_user("alice", installed, "resume", id)


def test_bytes_that_are_not_utf8_spoil_no_listing(corral, lab):
    def encode_as(name):
        sql(lab, f"UPDATE pg_database SET encoding = pg_char_to_encoding('{name}') WHERE datname = 'oar'")
        sql(lab, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'oar_ro'")

    id = lab.submit("true", "--hold")
    encode_as("SQL_ASCII")
    try:
        sql(lab, rf"UPDATE jobs SET job_name = E'caf\xe9 \xc3\xa9' WHERE job_id = {id}")
        wait_until(lambda: "caf\ufffd é" in [job["name"] for job in corral.json("jobs")], every=0.3)
        corral.cli("queue", "start", "default")
        wait_until(lambda: "stale" not in corral.cli("doctor", status=None).stdout)
    finally:
        sql(lab, f"UPDATE jobs SET job_name = '' WHERE job_id = {id}")
        encode_as("UTF8")
        wait_until(lambda: corral.cli("kill", id, status=None).returncode == 0)


def test_an_exit_status_is_decoded(corral, lab):
    assert corral.wait(lab.submit("exit 7"))["exit_status"] == 7


def test_a_hostile_name_is_one_row(corral, lab):
    """oarsub's admission rule rejects such a name, but a site may drop that rule."""
    id = lab.submit("true", "--hold")
    sql(lab, f"UPDATE jobs SET job_name = '{HOSTILE_NAME}' WHERE job_id = {id}")
    corral.await_job(id, lambda job: job["name"] == HOSTILE_NAME)
    _, row = corral.cli("jobs").stdout.splitlines()
    assert "a|b" in row and "x[/bold]y" in row and "\x1b" not in row


def test_nodes_and_queues(corral, lab):
    corral.cli("node", "drain", "node1", "--reason", "swap fan")
    assert sql(lab, "SELECT DISTINCT network_address FROM resources WHERE drain = 'YES'") == "node1"
    node = corral.node("node1")
    assert (node["drained"], node["reason"], node["actor"]) == (True, "swap fan", "root")
    id = start(corral)
    assert corral.job(id)["nodes"] == ["node2"]
    corral.cli("node", "undrain", "node1")
    assert not sql(lab, "SELECT * FROM resources WHERE drain = 'YES'")
    assert f"job {id}" in corral.cli("node", "state", "node2", "Absent", status=1).stderr
    corral.cli("node", "state", "node2", "Absent", "--kill-jobs")
    assert corral.wait(id)["state"] == "Error"
    corral.cli("node", "state", "node2", "Alive")
    cpu = sql(lab, "SELECT cpuset FROM resources WHERE resource_id = 1")
    corral.cli("node", "state", "node1", "Dead", "--cpus", cpu)
    assert sql(lab, "SELECT resource_id FROM resources WHERE state <> 'Alive'") == "1"
    corral.cli("node", "state", "node1", "Alive")
    assert "only OAR" in corral.cli("node", "state", "node1", "Suspected", status=1).stderr
    corral.cli("queue", "stop", "besteffort")
    assert sql(lab, "SELECT queue_name FROM queues WHERE state <> 'Active'") == "besteffort"
    corral.cli("queue", "start", "besteffort")


def test_a_lost_database_is_stale_data(corral, lab):
    id = start(corral)
    sql(lab, "ALTER ROLE oar_ro NOLOGIN")
    sql(lab, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'oar_ro'")
    wait_until(lambda: "OAR's data is stale" in corral.cli("doctor", status=None).stdout)
    assert [job["id"] for job in corral.json("jobs")] == [id]
    sql(lab, "ALTER ROLE oar_ro LOGIN")
    wait_until(lambda: "stale" not in corral.cli("doctor", status=None).stdout)


def test_init_detects_oar(lab):
    with Attached(lab) as other:
        other.cli("init")
        assert 'kind = "oar"' in other.home.config_file.read_text()
