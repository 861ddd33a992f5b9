"""CPUs, memory nodes and devices."""

import os
import re
from pathlib import Path

import pytest

from backend.agent.units import parse_cpu_list
from tests.containment.node import STRANGER, allowed_cpus, holding, python, refusal
from tests.support.waiting import wait_until

THREADS = python("""
import os, threading, time
def idle():
    os.write(1, b"%d\\n" % threading.get_native_id()); time.sleep(600)
threading.Thread(target=idle).start()
idle()
""")
DEVICES = [
    {"name": "gpu0", "kind": "gpu", "paths": ["/dev/full", "/dev/random"]},
    {"name": "gpu1", "kind": "gpu", "paths": ["/dev/zero", "/dev/random"]},
    {"name": "absent", "kind": "gpu", "paths": ["/dev/no-such-device"]},
]


def cpus_of(cgroup):
    return parse_cpu_list((cgroup / "cpuset.cpus").read_text())


def test_a_job_can_be_repinned_grown_and_shrunk(node):
    node.need_cpus(2)
    job = node.run(THREADS, cpus=node.cpus[:1])
    threads = job.printed_pids(2)
    assert [allowed_cpus(thread) for thread in threads] == [node.cpus[:1]] * 2
    for cpus in (node.cpus[-1:], node.cpus, node.cpus[:1]):
        job.set(cpus=cpus)
        assert [allowed_cpus(thread) for thread in threads] == [cpus] * 2
        job.call("freeze")
    assert "offline" in refusal(job.set, cpus=[4095]).message
    assert allowed_cpus(threads[0]) == node.cpus[:1]


def test_a_job_cannot_leave_its_cpus(cgroup_node):
    cgroup_node.need_cpus(2)
    escape = f"import os; os.sched_setaffinity(0, {cgroup_node.cpus}); print(*os.sched_getaffinity(0))"
    assert cgroup_node.run(python(escape), cpus=cgroup_node.cpus[-1:]).finish() == f"{cgroup_node.cpus[-1]}\n"


def test_a_users_cpuset_covers_their_jobs_and_goes_with_the_last(cgroup_node):
    node = cgroup_node
    node.need_cpus(2)
    first = node.run(["sleep", "600"], cpus=node.cpus[:1])
    node.agent.restart()
    second = node.run(["sleep", "600"], cpus=node.cpus[1:2])
    user = first.cgroup("cpuset").parent
    assert cpus_of(user) == node.cpus[:2]
    first.end()
    assert cpus_of(user) == node.cpus[1:2]
    second.end()
    assert not user.exists()


def test_memory_follows_a_job_to_another_numa_node(cgroup_node):
    node = cgroup_node
    if len(node.mems_of(node.cpus)) < 2:
        pytest.skip("needs two NUMA nodes")
    job = node.run(holding(20), cpus=node.cpus[:1])
    (pid,) = job.printed_pids(1)

    def nodes_of_its_memory():
        lines = Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
        largest = max(lines, key=lambda line: int((re.findall(r"anon=(\d+)", line) or [0])[0]))
        return list(map(int, re.findall(r" N(\d+)=", largest)))

    assert nodes_of_its_memory() == node.mems_of(node.cpus[:1])
    job.set(cpus=node.cpus[-1:])
    wait_until(lambda: nodes_of_its_memory() == node.mems_of(node.cpus[-1:]))


def test_a_failed_creation_undoes_itself(cgroup_node):
    neighbour = cgroup_node.run(["sleep", "600"])
    before = sorted(cgroup_node.cgroups())
    for uid in {os.geteuid(), STRANGER if os.geteuid() == 0 else os.geteuid()}:
        job = cgroup_node.job(uid=uid)
        for wrong in ({"mems": [63]}, {"cpus": [4095]}, {"devices": ["absent"]}):
            assert refusal(cgroup_node.call, "prepare", **{**job.spec, **wrong}).event == "CPUSET_ERROR"
            assert sorted(cgroup_node.cgroups()) == before
    assert list(cgroup_node.inventory()) == [neighbour.id]
    job.prepare()


def test_a_job_opens_only_the_devices_that_it_was_given(cgroup_node, root):
    inventory = cgroup_node.configure(devices=DEVICES)
    assert [device["name"] for device in inventory["hardware"]["devices"]] == ["gpu0", "gpu1"]
    probe = "echo $CORRAL_DEVICES; for d in full zero random null; do (: </dev/$d) 2>&- && echo $d; done"
    for given, opened in [
        ([], "null"),
        (["gpu0"], "gpu0 full random null"),
        (["gpu1"], "gpu1 zero random null"),
    ]:
        assert cgroup_node.run(probe, devices=given, uid=STRANGER).finish().split() == opened.split()


def test_a_driver_says_what_it_cannot_enforce(node, root):
    lacks = " ".join(node.hardware["lacks"])
    assert ("affinity" in lacks and "devices" in lacks) if node.driver == "processes" else lacks == ""


def test_drift_is_reported_once_and_a_moved_process_still_dies_with_its_job(cgroup_node):
    node = cgroup_node
    job, other = node.run(holding(1), mem=256 << 20), node.run(["sleep", "600"])
    (pid,) = job.printed_pids(1)
    job.call("tally")
    (job.cgroup("pids") / "pids.max").write_text("max")
    for controller in node.roots():
        (other.cgroup(controller) / "step_0" / "task_0" / "cgroup.procs").write_text(str(pid))
    job.call("tally")
    report = job.report()
    assert (report["what"], report["event"]) == ("notice", "CONTAINMENT_DRIFT")
    assert "pids.max was 4096 and is now max" in report["message"]
    assert f"process {pid} " in report["message"]
    job.call("tally")
    with pytest.raises(TimeoutError):
        job.report(timeout=0.1)
    assert job.end()["exit_status"] == 137


def test_a_dropped_controller_is_reported(cgroup_node):
    if cgroup_node.driver != "cgroup2":
        pytest.skip("only cgroup v2 can take a controller away")
    job = cgroup_node.job(mem=256 << 20).prepare()
    for cgroup in (job.cgroup(""), job.cgroup("").parent):
        (cgroup / "cgroup.subtree_control").write_text("-memory -cpuset")
    job.call("tally")
    message = job.report()["message"]
    assert "memory.max was 268435456 and has gone" in message
    assert "no longer confined" in message
