"""Checks, healing, automatic draining and limits, through real schedulers."""

import time

import pytest

from tests.support.attached import WORKLOAD, Attached, attached, health_config
from tests.support.schedulers import OarLab, SlurmLab
from tests.support.waiting import wait_until

pytestmark = pytest.mark.lab
AUTO_DRAIN = "[attach]\nauto_drain = true"


def available(kind, conf=""):
    if kind.missing():
        pytest.skip(kind.missing())
    return kind(conf)


def is_drained(lab, node):
    if lab.kind == "slurm":
        return "drain" in lab.run("sinfo", "-h", "-n", node, "-O", "StateComplete:")
    return "drain=YES" in lab.run("oarnodes", node)


def await_state(corral, node, state):
    corral.wait_for_node(node, state)
    time.sleep(5)  # two more rounds of checks, in which nothing else may happen


@pytest.mark.parametrize("kind", [SlurmLab, OarLab])
def test_a_failing_node_is_drained_healed_and_undrained(kind):
    lab = available(kind)
    node, other = lab.nodes
    with attached(lab, health_config(lab, AUTO_DRAIN)) as corral:
        lab.run("touch", f"/run/broken-{node}")
        wait_until(lambda: is_drained(lab, node), every=0.5)
        assert not is_drained(lab, other)
        wait_until(lambda: "corral: " in corral.node(node)["reason"])
        assert "replace the fan" in corral.cli("node", "heal", node).stdout
        wait_until(lambda: not is_drained(lab, node), every=0.5)
        corral.wait_for_node(node, "Alive")

        corral.cli("node", "drain", node, "--reason", "swap fan")
        lab.run("touch", f"/run/broken-{node}")
        corral.wait_for_node(node, "Suspected")
        corral.cli("node", "heal", node)
        await_state(corral, node, "Alive")
        assert is_drained(lab, node) and corral.node(node)["reason"] == "swap fan"


def test_an_admin_who_takes_over_a_drain_in_slurm_keeps_it():
    lab = available(SlurmLab)
    with attached(lab, health_config(lab, AUTO_DRAIN)) as corral:
        lab.run("touch", "/run/broken-n1")
        wait_until(lambda: is_drained(lab, "n1"), every=0.5)
        lab.run("scontrol", "update", "NodeName=n1", "State=drain", "Reason=swap fan")
        lab.run("rm", "/run/broken-n1")
        await_state(corral, "n1", "Alive")
        assert lab.run("sinfo", "-h", "-R", "-o", "%N %E") == "n1 swap fan\n"


def test_by_default_nothing_automatic_changes_the_scheduler():
    lab = available(SlurmLab, "TaskPlugin=task/none\nJobAcctGatherType=jobacct_gather/none")
    with attached(lab, health_config(lab)) as corral:
        id = lab.submit(WORKLOAD, "--mem=50M")
        corral.await_job(id, lambda job: (job["mem"] or 0) > 100 << 20)
        lab.run("touch", "/run/broken-n1")
        await_state(corral, "n1", "Suspected")
        assert not is_drained(lab, "n1") and lab.state(id) == "RUNNING"


def test_a_job_over_its_memory_is_suspended_through_slurm_once():
    lab = available(SlurmLab, "TaskPlugin=task/none\nJobAcctGatherType=jobacct_gather/none")
    with attached(lab, '[attach]\non_memory_limit = "suspend"') as corral:
        within, over = lab.submit(WORKLOAD, "--mem=200M"), lab.submit(WORKLOAD, "--mem=50M")
        lab.wait_for_state(over, "SUSPENDED")
        event = wait_until(lambda: [e for e in corral.events("--job", over) if e["type"] == "MEMORY_LIMIT"])[
            0
        ]
        assert "limit of 50" in event["message"]
        corral.cli("resume", over)
        time.sleep(5)
        assert lab.state(over) == lab.state(within) == "RUNNING"


def test_healing_returns_a_node_that_oar_suspected():
    lab = available(OarLab, 'FINAUD_FREQUENCY="100000"\nSCHEDULER_MIN_TIME_BETWEEN_2_CALLS="0"')
    with attached(lab, health_config(lab)) as corral:
        suspect = "UPDATE resources SET next_state = 'Suspected' WHERE network_address = 'node1'"
        lab.run("runuser", "-u", "postgres", "--", "psql", "oar", "-c", suspect)
        lab.run("oarnotify", "ChState")
        corral.wait_for_node("node1", "Suspected")
        corral.cli("node", "heal", "node1")
        assert "Suspected" not in lab.run("oarnodes", "-s")
        assert corral.node("node1")["state"] == "Alive"


def slurm_state(lab):
    return lab.run("sinfo", "-h", "-p", "main", "-n", "n1", "-O", "StateComplete:").strip()


def test_a_drained_node_that_slurm_marks_down_at_its_reboot_is_healed():
    lab = available(SlurmLab)
    steps = """
        [[healing.steps]]
        name = "reboot"
        on = "server"
        command = "kill $(cat /run/slurmd-n1.pid); sleep 2; slurmd -b -N n1 >/dev/null 2>&1; sleep 16"
        [[healing.steps]]
        name = "second fan"
        command = "rm /run/worn-n1"
        [[health.checks]]
        name = "worn"
        command = "test ! -e /run/worn-$CORRAL_NODE"
        [healing]
        auto = true
        delay = "5s"
    """
    with attached(lab, health_config(lab, steps + AUTO_DRAIN)) as corral:
        lab.run("touch", "/run/worn-n1")
        wait_until(lambda: {"down", "drain"} <= set(slurm_state(lab).split("+")), timeout=90, every=0.5)
        wait_until(lambda: slurm_state(lab) == "idle", timeout=90, every=0.5)
        corral.wait_for_node("n1", "Alive")
        assert "HEALING_FAILED" not in [event["type"] for event in corral.events()]


def test_a_node_that_slurm_finds_not_responding_is_healed():
    lab = available(SlurmLab, "SlurmdTimeout=10")
    steps = """
        [[healing.steps]]
        name = "start slurmd"
        on = "server"
        command = "slurmd -N n1 >/dev/null 2>&1; sleep 2"
        [healing]
        auto = true
        delay = "1s"
    """
    with lab, Attached(lab, f'[cluster]\nkind = "slurm"\n{steps}') as corral:
        lab.shell("kill $(cat /run/slurmd-n1.pid)")
        wait_until(lambda: "down" in slurm_state(lab), timeout=90, every=0.5)
        corral.attach()
        wait_until(lambda: slurm_state(lab) == "idle", timeout=90, every=0.5)
        wait_until(lambda: "NODE_HEALED" in [event["type"] for event in corral.events()])
