"""The node, queue and event commands, against a real server."""

import json
import subprocess

import pytest

from backend.api.server import Hello
from backend.api.wire import request_frame
from tests.support.corral import Corral

CONFIG = """
[cluster]
nodes = ["n[1-3]"]
transport = "local"

[[health.checks]]
name = "scratch"
command = "! test -e {work}/broken-$CORRAL_NODE"

[[healing.steps]]
name = "repair"
command = "printf 'repairing\\\\033[2J\\\\n'; rm {work}/broken-$CORRAL_NODE"
"""


@pytest.fixture(scope="module")
def cluster():
    with Corral() as corral:
        corral.configure(CONFIG.format(work=corral.work))
        yield corral.up()


def test_draining_folds_equal_outcomes_and_keeps_the_reason(cluster):
    assert cluster.cli("node", "drain", "n[1-2]", "--reason", "swap fan").stdout.count("node n[1-2]: ") == 1
    nodes = cluster.json("nodes")
    assert [(node["name"], node["drained"]) for node in nodes] == [("n1", True), ("n2", True), ("n3", False)]
    assert "swap fan" in cluster.cli("nodes", "n1").stdout
    assert len(cluster.json("node", "undrain", "n1,n2")) == 2
    assert "n9" in cluster.cli("node", "drain", "n9", status=1).stderr
    cluster.cli("nodes", "n[1-999999999]", status=2)


def test_a_state_that_kills_jobs_needs_its_flag(cluster):
    id = cluster.start("--on", "n3", "--", "sleep", 600)
    assert "--kill-jobs" in cluster.cli("node", "state", "n3", "dead", status=1).stderr
    assert cluster.job(id)["state"] == "Running"
    cluster.cli("node", "state", "n3", "dead", "--kill-jobs")
    assert cluster.wait(id)["state"] == "Error"
    cluster.cli("node", "state", "n3", "alive")


def test_a_failing_check_names_the_cure_and_healing_repairs_it(cluster):
    broken = cluster.work / "broken-n2"
    broken.touch()
    assert "corral node heal n2" in cluster.cli("node", "check", "n[1-3]", status=1).stderr
    assert "repair" in cluster.cli("node", "heal", "n2", "--dry-run").stdout
    assert broken.exists()
    healing = cluster.cli("node", "heal", "n2").stdout
    assert "n2:     repairing" in healing
    assert "\x1b" not in healing
    assert cluster.node("n2")["state"] == "Alive"
    assert [report["passed"] for report in cluster.json("node", "check", "n[1-3]")] == [True] * 3


def test_node_exec_groups_identical_output(cluster):
    script = '[ "$CORRAL_NODE" = n2 ] && { printf odd; exit 3; }; echo same'
    assert cluster.cli("node", "exec", "n[1-3]", "--", script, status=1).stdout.splitlines() == [
        "--- n[1,3] (2 nodes) ---",
        "same",
        "--- n2 (1 node, exit status 3) ---",
        "odd",
    ]
    assert cluster.json("node", "exec", "n1", "--", "echo", "hi") == [
        {"node": "n1", "exit_status": 0, "output": "hi\n"}
    ]


def test_a_stopped_queue_starts_nothing(cluster):
    cluster.cli("queue", "stop")
    id = cluster.run("--", "true")
    assert cluster.cli("queue", "list").stdout.splitlines()[1].split()[:2] == ["default", "stopped"]
    assert cluster.job(id)["state"] == "Waiting"
    cluster.cli("queue", "start", "default")
    assert cluster.wait(id)["state"] == "Terminated"
    cluster.cli("queue", "list", "nope", status=1)


def test_a_posted_event_is_in_the_log(cluster):
    id = cluster.run("--hold", "--", "true")
    event = cluster.json("event", "post", "USER_ERROR", "--job", id, "--message", "no\nlicence")
    assert event in cluster.events("--job", id)
    assert r"no\nlicence" in cluster.cli("events", "--job", id).stdout


def test_doctor_covers_the_database_and_the_nodes(cluster):
    subjects = {finding["subject"] for finding in cluster.json("doctor")}
    assert subjects >= {"configuration", "server", "database", "n[1-3]"}


def test_relay_carries_the_protocol(cluster):
    with cluster.popen("relay", stdin=subprocess.PIPE, text=False) as relay:
        relay.stdin.write(request_frame(1, Hello()))
        relay.stdin.flush()
        assert json.loads(relay.stdout.readline())["item"]["kind"] == "native"
        relay.stdin.close()
        assert relay.wait() == 0
