"""A multi-node job's walltime, of which its first node is the judge."""

import pytest

from backend.agent.procfs import is_running
from tests.support.driver import is_frozen, local_cluster
from tests.support.waiting import wait_until

GROW = "until test -e go; do sleep 0.05; done; head -c 100M /dev/zero | sort -S 200M | (sleep 2; wc)"
WORKER = "$CORRAL_SSH local2 'echo $$ >worker; exec sleep 1000' & until test -s worker; do sleep 0.02; done"


@pytest.fixture
def site():
    with local_cluster('[jobs]\nkill_grace = "60s"') as site:
        yield site


def worker_of(site):
    file = site.work / "worker"
    return int(wait_until(lambda: file.exists() and file.read_text()))


def past_the_walltime_without_a_server(site, script, **ask):
    """The script goes past `go` once the server is down. Returns when the second node has stopped."""
    id = site.start(f"{WORKER}; {script}", nodes=2, time=600, **ask)
    worker = worker_of(site)
    site.act("set", id, time=site.corral.job(id)["run_seconds"] + 8)
    site.corral.down()
    (site.work / "go").touch()
    wait_until(lambda: is_frozen(worker))
    site.corral.up()
    return id, worker


def test_a_command_that_ended_in_time_is_not_overruled(site):
    id, worker = past_the_walltime_without_a_server(site, "until test -e go; do sleep 0.05; done")
    job = site.wait(id)
    assert (job.state, job.exit_status) == ("Terminated", 0)
    assert "WALLTIME" not in site.types(id) and not is_running(worker)


def test_work_that_was_paused_at_its_limit_is_kept_and_its_clocks_are_put_right(site):
    script = f"{GROW}; touch grown; until test -e done; do sleep 0.05; done"
    id, worker = past_the_walltime_without_a_server(site, script, mem=64 << 20, on_limit="suspend")
    site.wait(id, "Suspended")
    assert site.corral.job(id)["run_seconds"] < site.detail(id).ask.time
    site.act("set", id, mem=512 << 20)
    site.act("resume", id)
    wait_until((site.work / "grown").exists)
    assert not is_frozen(worker)
    (site.work / "done").touch()
    assert site.wait(id).state == "Terminated"


def test_at_the_walltime_every_node_gets_sigterm(site):
    saver = "trap 'touch saved; exit' TERM; echo $$ >worker; while :; do sleep 0.05; done"
    (site.work / "saver").write_text(saver)
    id = site.start("trap '' TERM; $CORRAL_SSH local2 exec sh saver", nodes=2, time=600)
    worker_of(site)
    site.act("set", id, time=site.corral.job(id)["run_seconds"] + 2)
    job = site.wait(id)
    assert job.state == "Error" and "walltime" in job.reason and (site.work / "saved").exists()


def test_a_pause_on_another_node_counts_from_when_it_happened(site):
    (site.work / "grow").write_text(f"echo $$ >worker; {GROW}; touch grown")
    id = site.start("$CORRAL_SSH local2 exec sh grow; sleep 1000", nodes=2, mem=64 << 20, on_limit="suspend")
    worker = worker_of(site)
    site.corral.down()
    (site.work / "go").touch()
    wait_until(lambda: is_frozen(worker))
    site.corral.up()
    site.wait(id, "Suspended")
    ((paused_at, _),) = site.detail(id).pauses
    (event,) = [event for event in site.events(id) if event.type == "MEMORY_LIMIT"]
    assert paused_at == pytest.approx(event.time, abs=0.001)
    site.act("set", id, mem=512 << 20)
    site.act("resume", id)
    wait_until((site.work / "grown").exists)
