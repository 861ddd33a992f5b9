import time

import pytest

from backend.api.nodes import SetQueues
from backend.model.errors import CorralError
from tests.support.driver import local_cluster

CONFIG = """
[jobs]
kill_grace = "1s"
[[queues]]
name = "default"
[[queues]]
name = "urgent"
priority = 10
[[queues]]
name = "short"
nodes = "local2"
max_time = "1h"
[[devices]]
name = "gpu0"
paths = ["/dev/full"]
nodes = "local2"
"""


@pytest.fixture(scope="module")
def module_site():
    with local_cluster(CONFIG) as site:
        yield site


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        ({"cpus": 9999}, r"local\[1-2\] have only \d+ CPU"),
        ({"mem": 1 << 50}, "of memory"),
        ({"nodes": 3}, "2 nodes can be used"),
        ({"devices": ("gpu:2",)}, "local2 has only gpu0"),
        ({"on": "n7"}, "there is no node n7"),
        ({"queue": "long"}, "the queues are default, urgent, short"),
        ({"queue": "short", "time": 7200}, "at most --time 1h"),
        ({"queue": "short", "on": "local1"}, "never run"),
        ({"temp_user": True}, "temp_uids"),
        ({"at": 1.0}, "in the future"),
    ],
)
def test_a_job_that_can_never_run_is_refused(site, ask, cause):
    with pytest.raises(CorralError, match=cause):
        site.submit(**ask)
    assert site.jobs() == []


def test_no_cpu_is_given_twice_and_a_waiting_job_says_why(site, cpus):
    running = [site.start(on="local1") for _ in range(cpus)]
    assert len(set().union(*(site.cpus(id)["local1"] for id in running))) == cpus
    waiting = site.submit(on="local1")
    assert site.reason(waiting, "waits for 1 CPU on local1").state == "Waiting"
    freed = site.cpus(running[-1])
    site.act("kill", running[-1])
    site.wait(waiting, "Running")
    assert site.cpus(waiting) == freed


def test_memory_and_devices_are_reserved(site, cpus):
    most = site.node("local1").mem_total * 2 // 3
    assert [site.job(site.start(mem=most)).nodes for _ in "12"] == [["local1"], ["local2"]]
    site.reset()
    first, second = site.start(devices=("gpu",)), site.submit(devices=("gpu0",))
    assert site.detail(first).shares[0].devices == ("gpu0",)
    assert site.job(second).state == "Waiting"
    site.act("kill", first)
    assert site.wait(second, "Running").nodes == ["local2"]


def test_small_jobs_do_not_starve_a_large_one(site, cpus):
    first = site.start(on="local1")
    large, small = site.submit(on="local1", cpus=cpus), site.submit(on="local1")
    site.reason(small, "behind earlier jobs")
    assert site.job(site.start()).nodes == ["local2"]
    site.act("kill", first)
    site.wait(large, "Running")
    assert site.job(small).state == "Waiting"


def test_a_job_for_a_drained_node_holds_up_no_other(site):
    site.act_on_nodes("local1", "drain", reason="swap fan")
    stuck = site.submit(nodes=2)
    site.reason(stuck, "local1 out of service")
    assert site.job(site.start()).nodes == ["local2"]
    site.act("kill", site.jobs()[-1].id)
    site.act_on_nodes("local1", "undrain")
    assert site.wait(stuck, "Running").nodes == ["local1", "local2"]


def test_a_higher_queue_goes_first(site, cpus):
    first = site.start(on="local1", cpus=cpus)
    ordinary, urgent = (site.submit(on="local1", cpus=cpus, queue=queue) for queue in ("default", "URGENT"))
    site.act("kill", first)
    site.wait(urgent, "Running")
    assert site.job(ordinary).state == "Waiting"


def test_a_queue_gives_its_nodes_and_walltime_and_can_be_stopped(site):
    site.all(SetQueues(name="short", started=False))
    id = site.submit(queue="short")
    site.start()
    assert site.reason(id, "stopped").state == "Waiting"
    site.all(SetQueues(name="short", started=True))
    job = site.wait(id, "Running")
    assert (job.nodes, job.time_limit) == (["local2"], 3600)


def test_a_held_job_waits_for_its_release(site):
    id = site.submit(hold=True)
    site.start()
    assert site.job(id).state == "Hold"
    assert site.act("resume", id) == "released"
    site.wait(id, "Running")
    assert "not Waiting" in site.attempt("hold", id).message
    with pytest.raises(CorralError, match="will never be Hold"):
        site.wait(id, "Hold")


def test_a_reservation_holds_its_cpus_against_jobs_that_would_overlap(site, cpus):
    reserved = site.submit(on="local1", cpus=cpus, at=time.time() + 3600, time=600)
    site.act("kill", site.start(on="local1", time=60))
    endless = site.submit(on="local1")
    site.reason(endless, f"reserved for job {reserved}")
    site.act("kill", site.start(on="local1", time=60))
    with pytest.raises(CorralError, match=f"job {reserved} may be there"):
        site.submit(on="local1", at=time.time() + 3900, time=60)
    site.act("kill", site.submit(on="local1", at=time.time() + 7200, time=60))
    assert site.job(endless).state == "Waiting"
    site.act("kill", reserved)
    site.wait(endless, "Running")


def test_a_reservation_starts_at_its_time_on_the_nodes_that_are_left(site):
    site.all(SetQueues(name=None, started=False))
    at = time.time() + 1
    both, lost = site.submit(nodes=2, at=at), site.submit(on="local1", at=at)
    site.act_on_nodes("local1", "state", "Dead")
    site.all(SetQueues(name=None, started=True))
    job = site.wait(both, "Running")
    assert job.nodes == ["local2"] and job.started >= at
    assert site.wait(lost).state == "Error" and "RESERVATION_NO_NODE" in site.types(lost)


def test_a_noop_job_holds_cpus_runs_nothing_and_outlives_its_node(site, cpus):
    id = site.start("touch ran.flag", on="local1", cpus=cpus, type="noop")
    waiting = site.submit(on="local1")
    site.act("suspend", id)
    site.act("resume", id)
    assert site.act_on_nodes("local1", "state", "Dead")[0].ok
    assert (site.job(id).state, site.job(waiting).state) == ("Running", "Waiting")
    assert site.wait(site.submit(type="noop", time=0.2)).state == "Terminated"
    assert not (site.work / "ran.flag").exists()


def test_cpus_out_of_service_are_not_given_out(site, cpus):
    first = site.start(on="local1")
    (cpu,) = site.cpus(first)["local1"]
    other = site.start(on="local1")
    (refusal,) = site.act_on_nodes("local1", "state", "Absent", cpus=(cpu,))
    assert refusal.needs_force and f"job {first}:" in refusal.message
    site.act_on_nodes("local1", "state", "Absent", cpus=(cpu,), force=True)
    assert (site.job(first).state, site.job(other).state, site.node("local1").state) == (
        "Error",
        "Running",
        "Alive",
    )
    site.act("kill", other)
    whole = site.submit(on="local1", cpus=cpus)
    site.reason(whole, "out of service")
    assert cpu not in site.cpus(site.start(on="local1"))["local1"]
    site.act("kill", site.jobs()[-1].id)
    site.act_on_nodes("local1", "state", "Alive", cpus=(cpu,))
    site.wait(whole, "Running")


def test_a_reservation_on_hold_past_its_time_keeps_nothing(site, cpus):
    site.submit(on="local1", cpus=cpus, at=time.time(), hold=True)
    assert site.job(site.start(on="local1")).state == "Running"


def test_many_jobs_that_wait_for_a_drained_node_hold_up_no_other(site):
    site.act_on_nodes("local1", "drain")
    for minutes in range(1, 60):
        site.submit(nodes=2, time=60 * minutes)
    assert site.job(site.start()).nodes == ["local2"]
