"""Starting and stopping."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from backend.agent.procfs import is_running
from tests.support.corral import ROOT, Corral
from tests.support.leftovers import processes_of
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.users import ANA, BEN
from tests.support.waiting import PATIENCE, wait_until


def test_jobs_outlive_the_server_and_a_plain_up_finds_the_same_cluster(corral):
    assert "not running" in corral.cli("down").stdout
    server = corral.json("up", "--local-nodes", 2)["server_pid"]
    assert "already running" in corral.cli("up").stdout
    assert "corral down" in corral.cli("up", "--local-nodes", 3, status=1).stderr
    id = corral.start("--", "sleep", 600)
    (process,) = corral.json("ps", id)

    corral.down()
    assert not is_running(server)
    assert is_running(process["pid"])
    assert {(found["subject"], found["status"]) for found in corral.json("doctor")} >= {
        ("server", "warning"),
        ("database", "ok"),
    }

    status = corral.json("up")
    assert status["agent_pids"].keys() == {"local1", "local2"}
    assert corral.job(id)["state"] == "Running"

    os.kill(status["server_pid"], signal.SIGKILL)
    wait_until(lambda: not is_running(status["server_pid"]))
    corral.down("--all")
    wait_until(lambda: not processes_of(corral.home.path))
    assert not any(map(is_running, [process["pid"], *status["agent_pids"].values()]))


def test_up_shows_why_the_server_cannot_start_and_remembers_nothing(corral):
    corral.configure("[cluster]\nnode = 1")
    assert f"{corral.home.config_file}: cluster.node" in corral.cli("up", status=1).stderr
    corral.configure(f'[database]\ndsn = "host={corral.folder} password=s3cret"')
    error = corral.cli("up", "--local-nodes", 2, status=1).stderr
    assert "dsn" in error
    assert len(error.splitlines()) <= 2
    diagnosis = corral.cli("doctor", status=1).stdout
    assert re.search("^failed +database", diagnosis, re.MULTILINE)
    assert "s3cret" not in error + diagnosis + corral.log()
    corral.home.config_file.unlink()
    assert corral.json("config", "check")["cluster"]["nodes"] == []


@pytest.mark.lab
def test_a_backup_brings_back_what_was_there(corral):
    kept = corral.up().run("--hold", "--", "true")
    corral.cli("backup", "saved")
    corral.run("--hold", "--", "true")
    assert "corral down" in corral.cli("restore", "saved", status=1).stderr
    corral.down()
    corral.cli("restore", "saved")
    assert [job["id"] for job in corral.up().json("jobs")] == [kept]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "corral.service"
    unit.write_text(
        (ROOT / "config/corral.service").read_text().replace("/opt/corral/bin/corral", "/bin/true")
    )
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert "corral.service" not in result.stderr


@needs_sshd
@pytest.mark.lab
def test_doctor_and_nodes_say_how_to_trust_an_unknown_host_key(corral):
    with SshNodes(1, trusted=False) as nodes:
        corral.configure(nodes.config())
        assert "corral node trust n1" in corral.cli("doctor", status=1).stdout
        assert "0 of 1 node connected" in corral.cli("up").stdout
        assert "corral node trust n1" in corral.cli("nodes").stdout
        assert "SHA256:" in corral.cli("node", "trust", "n1").stdout
        assert corral.wait(corral.run("--", "true"))["exit_status"] == 0
        corral.down("--all")
        assert {"subject": "n1", "status": "ok", "message": "SSH and Python work"} in corral.json("doctor")


@needs_sshd
@pytest.mark.lab
def test_down_all_fails_where_it_cannot_reach_an_agent(corral):
    with SshNodes(1, trusted=False) as nodes:
        corral.configure(nodes.config())
        server = corral.json("up")["server_pid"]
        error = corral.cli("down", "--all", status=1).stderr
        assert "agents may be left on n1" in error and "`corral down --all` again" in error
        assert not is_running(server)


def test_an_ordinary_user_runs_a_server_of_their_own(installed):
    with Corral(program=[installed], user=ANA) as corral:
        id = corral.up().run("--", "id", "-u")
        corral.wait(id)
        assert corral.cli("logs", id).stdout == f"{ANA}\n"
        assert "admin" in corral.cli("down", user=BEN, status=1).stderr
        corral.cli("doctor")


@pytest.mark.lab
def test_an_interactive_job_rides_out_a_restart(corral):
    corral.up()
    script = 'echo ready; read word; echo "got $word"; exit 4'
    with corral.popen("run", "--interactive", "--", "sh", "-c", script, stdin=subprocess.PIPE) as session:
        assert session.stdout.readline() == "ready\n"
        corral.down()
        corral.up()
        out, error = session.communicate("more\n", PATIENCE)
    assert (session.returncode, "got more" in out, "Reconnected" in error) == (4, True, True)


@pytest.mark.lab
@pytest.mark.skipif(not shutil.which("squeue"), reason="needs Slurm's commands")
def test_up_says_that_the_scheduler_does_not_answer_and_does_not_keep_it(corral):
    started = corral.cli("up", "--attach", "slurm", environment={"SLURM_CONF": os.devnull})
    assert "corral doctor" in started.stderr
    corral.down()
    assert corral.json("up")["kind"] == "native"
