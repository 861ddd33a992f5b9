import os
import signal

import psycopg
import pytest

from backend.agent.procfs import is_running
from backend.model.jobs import JobState
from tests.support.driver import is_frozen, local_cluster
from tests.support.ledgers import running_ledger
from tests.support.leftovers import job_folders_of
from tests.support.waiting import wait_until

GATED = "echo ran >> runs; until test -e go; do sleep 0.05; done; exit 5"


@pytest.fixture
def site():
    with local_cluster('[cluster]\njobs_per_cpu = 8\n[jobs]\nkill_grace = "1s"') as site:
        yield site


def crash(site):
    pid = site.corral.json("status")["server_pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize("stop", [crash, lambda site: site.corral.down()], ids=["crash", "down"])
def test_jobs_go_on_without_the_server_and_nothing_is_lost(site, stop):
    running, frozen, timed = site.start(), site.start(), site.start()
    ending, held = site.start(GATED), site.submit(hold=True)
    site.act("suspend", frozen)
    site.act("suspend", timed, duration=3)
    site.act_on_nodes("local2", "drain", reason="swap fan")
    (running_pid,), (frozen_pid,), ending_pids = map(site.pids, (running, frozen, ending))
    events = site.events()
    stop(site)
    (site.work / "go").touch()
    wait_until(lambda: not any(map(is_running, ending_pids)))
    site.corral.up()
    job = site.wait(ending)
    assert (job.state, job.exit_status, (site.work / "runs").read_text()) == ("Terminated", 5, "ran\n")
    assert [site.job(id).state for id in (running, frozen, held)] == ["Running", "Suspended", "Hold"]
    assert site.pids(running) == [running_pid] and is_frozen(frozen_pid)
    site.wait(timed, "Running")
    assert site.node("local2").reason == "swap fan" and site.events()[: len(events)] == events
    assert site.types(ending).count("SWITCH_INTO_TERMINATE_STATE") == 1


async def test_a_node_that_can_no_longer_prepare_a_job_does_not_end_one_that_has_started(database, dsn):
    def as_before_the_answer(change):
        change.put_job(change.job(int(id)), state=JobState.LAUNCHING, started=None)

    with local_cluster(f'[database]\ndsn = "{dsn}"') as site:
        id = site.start(GATED, nodes=2)
        site.corral.down()
        async with running_ledger(database) as ledger:
            await ledger.commit(as_before_the_answer)
        (folder,) = job_folders_of(max(site.corral.agents))
        (folder / "nodes.new").mkdir()  # the node file cannot be written again, as on a full disk
        site.corral.up()
        site.wait(id, "Running")
        (site.work / "go").touch()
        assert (site.wait(id).exit_status, (site.work / "runs").read_text()) == (5, "ran\n")
        assert site.node("local2").state == "Alive"


def test_a_suspension_that_the_database_refuses_is_undone(dsn):
    with local_cluster(f'[database]\ndsn = "{dsn}"') as site, psycopg.connect(dsn, autocommit=True) as admin:
        id = site.start()
        admin.execute("ALTER TABLE jobs ADD CHECK (state <> 'Suspended')")
        assert "nothing was changed" in site.corral.cli("suspend", id, status=1).stderr
        pids = site.pids(id)
        assert pids and not any(map(is_frozen, pids)) and site.job(id).state == "Running"


def test_a_new_agent_adopts_the_job_and_learns_its_exit_status(site):
    id = site.start(GATED, on="local1")
    old = site.corral.json("status")["agent_pids"]["local1"]
    os.kill(old, signal.SIGKILL)
    (site.work / "go").touch()
    assert site.wait(id).exit_status == 5
    assert site.corral.json("status")["agent_pids"]["local1"] != old


def test_a_reload_applies_a_good_file_and_keeps_the_old_one_over_a_bad_one(site):
    id, server = site.start(), site.corral.json("status")["server_pid"]
    good = '[[queues]]\nname = "default"\n[[queues]]\nname = "night"\n'
    for text, event in ((good, "CONFIG_RELOADED"), ("[clutser]\n", "CONFIG_REFUSED")):
        site.corral.configure(text)
        os.kill(server, signal.SIGHUP)
        wait_until(lambda event=event: event in site.types())
        assert set(site.queues()) == {"default", "night"}
    assert "clutser" in site.events()[-1].message
    site.corral.configure(good)
    site.act("kill", id)
    assert site.wait(site.submit("true", queue="night")).state == "Terminated"


def test_a_job_that_a_restored_record_does_not_know_is_reported_and_left(site):
    backup = site.corral.folder / "backup"
    site.corral.cli("backup", backup)
    id = site.start()
    (pid,) = site.pids(id)
    site.corral.down()
    site.corral.cli("restore", backup)
    site.corral.up()
    assert "UNKNOWN_JOB" in site.types(node="local1") and is_running(pid)
    assert int(site.start()) > int(id)
    os.kill(pid, signal.SIGKILL)
