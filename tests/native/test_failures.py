"""Real failures around a job, and what the rules make of them."""

import pytest

from backend.agent.procfs import is_running
from backend.api.jobs import Submit
from backend.api.nodes import SetQueues
from backend.model.errors import CorralError
from backend.model.jobs import Launch
from backend.model.rules import EVENT_TYPES
from tests.support.driver import is_frozen, local_cluster
from tests.support.waiting import wait_until

# Each hook runs the file of its name, once, if a test has left one.
HOOKS = ("node_prologue", "node_epilogue", "server_prologue", "server_epilogue")
CONFIG = '[hooks]\ntimeout = "2s"\n' + "".join(
    f"{hook} = 'cd WORK; if test -e {hook}.flag; then . ./{hook}.flag; fi'\n" for hook in HOOKS
)
RUN = "echo ran >> runs.flag"


@pytest.fixture(scope="module")
def module_site():
    with local_cluster(CONFIG, nodes=4) as site:
        yield site


def break_hook(site, hook, script):
    (site.work / f"{hook}.flag").write_text(script)


def runs(site):
    return (site.work / "runs.flag").read_text().count("ran") if (site.work / "runs.flag").exists() else 0


def suspected(site):
    return [name for name in ("local1", "local2", "local3", "local4") if site.node(name).state == "Suspected"]


def test_a_failed_node_prologue_suspects_the_node_and_runs_the_job_once_elsewhere(site):
    break_hook(site, "node_prologue", 'test "$CORRAL_NODE" != local1 || { echo no scratch; exit 1; }')
    job = site.wait(site.submit(RUN))
    assert job.state == "Error" and "no scratch" in job.reason and "PROLOGUE_ERROR" in site.types(job.id)
    again = site.wait(job.resubmitted_as)
    assert (again.state, again.nodes, runs(site), suspected(site)) == (
        "Terminated",
        ["local2"],
        1,
        ["local1"],
    )


def test_resubmission_stops_at_three_tries(site):
    break_hook(site, "node_prologue", "exit 1")
    chain = [site.wait(site.submit(RUN))]
    while chain[-1].resubmitted_as:
        chain.append(site.wait(chain[-1].resubmitted_as))
    assert (len(chain), runs(site), suspected(site)) == (3, 0, ["local1", "local2", "local3"])


def test_a_failed_node_epilogue_suspects_the_node_and_keeps_the_result(site):
    break_hook(site, "node_epilogue", "exit 1")
    job = site.wait(site.submit("exit 4"))
    assert (job.state, job.exit_status, job.resubmitted_as) == ("Terminated", 4, None)
    assert "EPILOGUE_ERROR" in site.types(job.id) and suspected(site) == ["local1"]


@pytest.mark.parametrize(
    ("script", "event"),
    [
        ("exit 1", "SERVER_PROLOGUE_EXIT_CODE_ERROR"),
        ("sleep 100", "SERVER_PROLOGUE_TIMEOUT"),
        ("/no/such/hook", "SERVER_PROLOGUE_ERROR"),
    ],
)
def test_a_failed_server_prologue_stops_the_queues_until_they_are_started(site, script, event):
    break_hook(site, "server_prologue", script)
    job = site.wait(site.submit(RUN))
    assert job.state == "Error" and event in site.types(job.id) and suspected(site) == []
    assert not site.queues()["default"].started and site.job(job.resubmitted_as).state == "Waiting"
    break_hook(site, "server_prologue", "")
    site.all(SetQueues(name=None, started=True))
    assert (site.wait(job.resubmitted_as).state, runs(site)) == ("Terminated", 1)


@pytest.mark.parametrize(
    ("script", "event"),
    [("exit 1", "SERVER_EPILOGUE_EXIT_CODE_ERROR"), ("sleep 100", "SERVER_EPILOGUE_TIMEOUT")],
)
def test_a_failed_server_epilogue_stops_the_queues_and_runs_nothing_again(site, script, event):
    break_hook(site, "server_epilogue", script)
    job = site.wait(site.submit(RUN))
    assert (job.state, job.exit_status, job.resubmitted_as) == ("Error", 0, None)
    assert event in site.types(job.id) and not site.queues()["default"].started


@pytest.mark.parametrize(("command", "directory"), [(b"no-such-command", None), (b"true", "/no/such/folder")])
def test_a_users_mistake_fails_the_job_and_no_node(site, command, directory):
    launch = Launch(
        command=[command], directory=directory or str(site.work), environment=[b"PATH=/usr/bin:/bin"]
    )
    job = site.wait(site.one(Submit(launch=launch)).id)
    assert job.state == "Error" and (directory or command.decode()) in job.reason
    assert "USER_ERROR" in site.types(job.id) and (job.resubmitted_as, suspected(site)) == (None, [])


def test_a_kill_during_the_prologue_never_starts_the_command(site):
    break_hook(site, "node_prologue", "touch prologue.flag; sleep 1")
    id = site.submit(RUN)
    wait_until((site.work / "prologue.flag").exists)
    site.act("kill", id)
    assert (site.job(id).resubmitted_as, runs(site), suspected(site)) == (None, 0, [])


def test_a_posted_failure_never_runs_started_work_again(site):
    id = site.start(nodes=2)
    pids = site.pids(id)
    site.post("cpuset_error", id, "local2")
    job = site.wait(id)
    assert (job.state, job.resubmitted_as, suspected(site)) == ("Error", None, ["local2"])
    assert not any(map(is_running, pids))


def test_posted_holds_really_freeze_and_thaw(site):
    id = site.start()
    site.post("HOLD_RUNNING_JOB", id)
    assert site.job(id).state == "Suspended" and all(map(is_frozen, site.pids(id)))
    site.post("RESUME_JOB", id)
    site.wait(id, "Running")
    assert not any(map(is_frozen, site.pids(id)))


def test_every_type_can_be_posted_and_an_ended_job_stays_ended(site):
    job = site.wait(site.submit("true"))
    for type in EVENT_TYPES:
        assert site.post(type, job.id, "local1").type == type
    assert (site.job(job.id).state, site.jobs()) == ("Terminated", [])
    with pytest.raises(CorralError, match="did you mean CPUSET_ERROR"):
        site.post("CPUSET_EROR")
