"""The job commands, against a real server."""

import csv
import json
import os
import signal
import subprocess
import sys
from datetime import datetime

import pytest

from tests.support.waiting import wait_until

HOSTILE = "x[/bold]y|=1\n\x1b[2J計"


@pytest.fixture(scope="module")
def sleeper(cluster):
    return cluster.start(
        "--nodes", 2, "--mem", "64m", "--name", "sleeper", "--", "sh", "-c", "sleep 600 & wait"
    )


def test_a_job_gets_the_submitters_directory_environment_umask_and_bytes(cluster):
    script = 'pwd; umask; printf "%s|%s|\\033[2J" "$ODD" "$1"; exit 3'
    printed = cluster.cli(
        "run", "--", "sh", "-c", script, "sh", b"\xff arg", environment={"ODD": "a\nb"}, umask=0o027
    ).stdout
    id = printed.removesuffix("\n")
    assert id.isdecimal()
    job = cluster.wait(id)
    assert (job["id"], job["state"], job["exit_status"]) == (id, "Terminated", 3)
    expected = f"{cluster.work}\n0027\na\nb|".encode() + b"\xff arg|\x1b[2J"
    assert cluster.cli("logs", id, text=False).stdout == expected
    assert (cluster.work / f"corral-{id}.out").read_bytes() == expected
    assert "Terminated" in cluster.cli("wait", id, "--state", "suspended", status=1).stderr
    assert cluster.cli("job", id).stdout.splitlines()[-1].startswith("Efficiency")


def test_the_list_is_plain_in_a_pipe_and_shows_a_hostile_name_on_one_row(cluster):
    id = cluster.run("--hold", "--name", HOSTILE, "--", "true")
    header, row = cluster.cli("jobs", "state:hold").stdout.splitlines()
    assert header.split()[:3] == ["ID", "NAME", "USER"]
    assert row.split()[:2] == [id, r"x[/bold]y|=1\n\x1b[2J計"]
    (job,) = cluster.json("jobs", "state:hold")
    assert (job["name"], job["nodes"], job["cpu"], job["mem_limit"]) == (HOSTILE, [], None, None)
    assert "timed out" in cluster.cli("wait", id, "--timeout", 0, status=1).stderr
    cluster.cli("resume", id)
    assert cluster.wait(id)["exit_status"] == 0
    assert cluster.json("jobs", "state:hold") == []


def test_control_reports_each_target(cluster):
    first, second = (cluster.start("--name", "two words", "--", "sleep", 600) for _ in range(2))
    assert len(cluster.cli("suspend", "--where", "name:two words").stdout.splitlines()) == 2
    cluster.cli("set", first, "--mem", "1 GiB", "--time", "1:30:00")
    job = cluster.job(first)
    assert (job["state"], job["mem_limit"], job["ask"]["time"]) == ("Suspended", 1 << 30, 5400)
    partly = cluster.cli("resume", first, 999999, status=1)
    assert f"job {first}" in partly.stdout
    assert "999999" in partly.stderr
    cluster.cli("signal", "usr1", first)
    assert cluster.wait(first)["exit_status"] == 128 + signal.SIGUSR1
    assert [(outcome["target"], outcome["ok"]) for outcome in cluster.json("kill", second)] == [
        (second, True)
    ]
    cluster.cli("kill", "--where", "name:nothing", status=1)


@pytest.mark.parametrize("name", ["job", "ps", "logs", "history", "wait"])
def test_an_unknown_job_is_named(cluster, name):
    result = cluster.cli(name, 999999, status=1)
    assert result.stdout == ""
    assert "999999" in result.stderr


def test_ps_shows_the_tree(cluster, sleeper):
    wait_until(lambda: len(cluster.json("ps", sleeper)) == 2)
    parent, child = cluster.cli("ps", sleeper).stdout.splitlines()[1:]
    assert child.index("sleep") == parent.index(" sh") + 3


def test_exec_returns_the_worst_status_and_keeps_the_streams_apart(cluster, sleeper):
    script = 'echo out; echo err >&2; if mkdir "$0" 2>/dev/null; then exit 7; else exit 2; fi'
    result = cluster.cli(
        "exec", sleeper, "--on", "local[1-2]", "--label", "--", "sh", "-c", script, "once", status=7
    )
    assert sorted(line.split(".")[0] + line[-4:] for line in result.stdout.splitlines()) == [
        "local1 out",
        "local2 out",
    ]
    assert result.stderr.count(": err\n") == 2


def test_history_as_json_csv_and_a_table(cluster, sleeper):
    samples = wait_until(lambda: cluster.json("history", sleeper), every=0.3)
    assert datetime.fromisoformat(samples[0]["time"]).tzinfo
    rows = list(csv.DictReader(cluster.cli("history", sleeper, "--csv").stdout.splitlines()))
    assert list(rows[0])[:4] == ["time", "node", "cpu", "mem"]
    assert (samples[0]["time"], samples[0]["node"]) in [(row["time"], row["node"]) for row in rows]
    assert cluster.cli("history", sleeper).stdout.split()[:4] == ["TIME", "NODE", "CPU", "MEM"]


def test_monitor_streams_until_the_end_and_keeps_oarmonitors_statuses(cluster):
    id = cluster.start("--on", "local2", "--", "sleep", 600)
    with cluster.popen("monitor", "-j", id, "-f", 1, "--json") as monitor:
        assert json.loads(monitor.stdout.readline())["node"] == "local2"
        cluster.cli("kill", id)
        assert monitor.wait() == 0
    cluster.cli("monitor", "-j", id, status=4)
    cluster.cli("monitor", "-j", 999999, status=4)


@pytest.mark.lab
def test_monitor_exits_with_5_when_a_node_falls_silent(corral):
    id = corral.up().start("--", "sleep", 600)
    agent = corral.json("status")["agent_pids"]["local"]
    with corral.popen("monitor", "-j", id, "-f", 1) as monitor:
        monitor.stdout.readline()
        os.kill(agent, signal.SIGSTOP)
        try:
            assert monitor.wait() == 5
        finally:
            os.kill(agent, signal.SIGCONT)
        assert "local timed out" in monitor.stderr.read()


def test_logs_follow_tail_and_a_closed_pipe(cluster):
    script = "seq 200000; until [ -e go ]; do sleep 0.1; done; echo last"
    id = cluster.start("--", "sh", "-c", script)
    wait_until(lambda: cluster.cli("logs", id, "-n", 2).stdout == "199999\n200000\n")
    assert cluster.cli("logs", id, "-n", 100000).stdout.split() == list(map(str, range(100001, 200001)))
    with cluster.popen("logs", id) as head:
        head.stdout.close()
        assert (head.wait(), head.stderr.read()) == (141, "")
    with cluster.popen("logs", id, "-f", "-n", 1) as follower:
        assert follower.stdout.readline() == "200000\n"
        (cluster.work / "go").touch()
        assert (follower.stdout.read(), follower.wait()) == ("last\n", 0)


def test_following_events_prints_an_object_a_line_and_ends_quietly_on_ctrl_c(cluster, sleeper):
    with cluster.popen("events", "-f", "--job", sleeper, "--json") as follower:
        event = json.loads(follower.stdout.readline())
        assert event.keys() >= {"id", "time", "type", "job", "nodes", "actor", "message"}
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stderr.read()) == (130, "")


def test_a_full_disk_is_a_plain_error(cluster):
    with open("/dev/full", "w") as full:
        assert cluster.cli("nodes", stdout=full, status=1).stderr == "corral: No space left on device\n"


def test_an_interactive_job_reads_a_pipe_and_returns_its_status(cluster):
    program = "import sys; print(sys.stdin.isatty(), sys.stdin.read().upper()); sys.exit(5)"
    result = cluster.cli("run", "--interactive", "--", sys.executable, "-c", program, input="hello", status=5)
    assert "True HELLO" in result.stdout


def test_giving_up_on_a_waiting_interactive_job_ends_it(cluster):
    with cluster.popen("run", "--interactive", "--hold", "--", "sh", stdin=subprocess.PIPE) as waiting:
        id = waiting.stderr.readline().split()[1]
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait() == 130
    assert cluster.wait(id)["state"] == "Error"
