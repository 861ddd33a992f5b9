"""Jobs that hang in the kernel, on a mount that never answers."""

import pytest

from backend.agent.procfs import is_running
from backend.api.jobs import Submit
from tests.containment.hung_mount import hung_mount
from tests.support.driver import is_frozen, launch, local_cluster
from tests.support.waiting import wait_until

CONFIG = '[jobs]\nfreeze_timeout = "1s"\ncleanup_timeout = "1s"\nlaunch_timeout = "3s"\n'


@pytest.fixture(scope="module")
def module_site():
    with local_cluster(CONFIG, nodes=3) as site:
        yield site


def test_a_node_that_cannot_freeze_fails_the_suspend_everywhere_and_then_the_clean_up(site):
    id = site.start(nodes=3)
    (first,) = site.pids(id)
    with hung_mount(site.corral.folder / "hung") as mount:
        step = site.corral.popen("exec", id, "--on", "local2", "--", "cat", mount.path)
        mount.stdout.readline()
        (stuck,) = wait_until(lambda: set(site.pids(id)) - {first})

        outcome = site.attempt("suspend", id)
        assert not outcome.ok and "local2" in outcome.message and str(stuck) in outcome.message
        assert site.job(id).state == "Running" and not is_frozen(first) and site.detail(id).pauses == ()
        assert [event.nodes for event in site.events(id) if event.type == "SUSPEND_ERROR"] == [("local2",)]
        site.act_on_nodes("local2", "state", "Alive")

        assert "local2" in site.attempt("kill", id).message
        assert site.job(id).state == "Error" and not is_running(first)
        assert site.types(id)[-2:] == ["EXTERMINATE_JOB", "CPUSET_CLEAN_ERROR"]
        assert [site.node(f"local{n}").state for n in "123"] == ["Alive", "Suspected", "Alive"]
        assert str(stuck) in site.node("local2").reason
    step.communicate()
    wait_until(lambda: not is_running(stuck))


@pytest.mark.lab
def test_a_launch_that_hangs_times_out_and_is_not_run_again(site):
    with hung_mount(site.corral.folder / "hung-output") as mount:
        job = site.wait(site.one(Submit(launch=launch("true", site.work), output=mount.path)).id)
    assert (job.state, job.resubmitted_as) == ("Error", None)
    assert "LAUNCHING_OAREXEC_TIMEOUT" in site.types(job.id) and site.node("local1").state == "Suspected"


def test_suspending_a_job_in_the_grace_of_its_walltime_blames_no_node(site):
    id = site.start("trap 'touch warned.flag' TERM; while :; do sleep 0.05; done", time=1)
    wait_until((site.work / "warned.flag").exists)
    assert not site.attempt("suspend", id).ok
    assert "SUSPEND_ERROR" not in site.types(id) and site.node("local1").state == "Alive"
