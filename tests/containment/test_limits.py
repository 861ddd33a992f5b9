"""Memory, virtual memory and walltime, under each choice of --on-limit."""

import hashlib
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from backend.agent.procfs import is_running
from tests.containment.node import MIB, UNTIL_RELEASED, holding, python, refusal, text_of
from tests.support.waiting import wait_until

GROWING = """
import hashlib, os, time
print(os.getpid())
pieces = []
for number in range(100):
    pieces.append(bytes([number]) * (1 << 20))
    time.sleep(0.004)
digest = hashlib.md5()
for piece in pieces:
    digest.update(piece)
print(digest.hexdigest())
"""


def assert_quiet(job):
    """For long enough to be polled several times."""
    with pytest.raises(TimeoutError):
        job.report(timeout=0.35)


def test_over_its_memory_the_whole_job_dies_and_says_why(node):
    job = node.job(mem=48 * MIB).prepare()
    job.start(["sh", "-c", 'sleep 600 & echo $!; "$@"; sleep 600', "sh", *holding(120)])
    (bystander,) = job.printed_pids(1)
    report = job.report()
    assert (report["what"], report["event"]) == ("killed", "MEMORY_LIMIT")
    peak = re.fullmatch(r"memory limit of 48 MiB reached on n1 \(peak ([\d.]+) MiB\)", report["message"])
    assert 40 < float(peak[1]) < 130
    wait_until(lambda: not is_running(bystander))
    assert job.end(report["message"])["exit_status"] == 137
    assert job.text().count(f"corral: job killed: {report['message']}\n") == 1


def test_a_command_that_the_kernel_kills_is_never_reported_as_having_exited(cgroup_node):
    for _ in range(5):
        assert cgroup_node.run(holding(64), mem=16 * MIB).report()["event"] == "MEMORY_LIMIT"


def test_swap_is_no_way_round_the_limit(cgroup_node):
    with open("/proc/swaps") as swaps:
        if len(swaps.readlines()) < 2:
            pytest.skip("needs swap")
    assert cgroup_node.run(holding(96, then=""), mem=32 * MIB).report()["event"] == "MEMORY_LIMIT"


@pytest.mark.parametrize("on_limit", ["kill", "suspend", "warn"])
def test_page_cache_is_not_memory(node, on_limit):
    reader = f"""
import mmap, time
with open({large_file(node)!r}, "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    print(sum(mapped[::4096]))
time.sleep(600)
"""
    job = node.run(python(reader), mem=24 * MIB, on_limit=on_limit)
    job.lines(1)
    assert_quiet(job)
    assert job.end()["usage"]["mem_peak"] < 24 * MIB


def large_file(node):
    """One that is not cached yet. In the lab a new file would be in memory, so an old one serves."""
    if os.uname().nodename != "vm-lab":
        sparse = node.work / f"sparse-{len(os.listdir(node.work))}"
        sparse.touch()
        os.truncate(sparse, 100 * MIB)
        if subprocess.check_output(["stat", "-fc%T", sparse]) != b"tmpfs\n":
            return str(sparse)
    files = [file for file in Path("/usr/lib").glob("*/*.so*") if file.stat().st_size > 28 * MIB]
    if not files:
        pytest.skip("needs a large file on a disk")
    smallest = min(files, key=lambda file: file.stat().st_size)
    with open(smallest, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return str(smallest)


def test_pages_shared_after_a_fork_count_once(node):
    forks = "for _ in range(8):\n    if not os.fork(): break\nos.write(1, b'forked\\n'); time.sleep(600)"
    job = node.run(holding(50, then=forks), mem=128 * MIB)
    job.lines(10)
    assert_quiet(job)
    assert 50 * MIB < job.end()["usage"]["mem_peak"] < 66 * MIB


def test_warn_raises_one_event_for_each_limit_and_the_job_goes_on(node):
    job = node.run(holding(60), mem=32 * MIB, time=0.2, on_limit="warn")
    (pid,) = wait_until(lambda: re.findall(r"^\d+$", job.text(), re.MULTILINE))
    reports = [job.report(), job.report()]
    assert {(report["what"], report["event"]) for report in reports} == {("notice", "LIMIT_WARNING")}
    assert sorted(report["message"].split(" of ")[0] for report in reports) == ["memory limit", "walltime"]
    job.lines(3)
    node.inventory()  # by the answer, the agent has seen the reports acknowledged
    node.agent.restart()
    assert_quiet(job)
    assert is_running(int(pid))
    assert job.text().count("corral: warning: ") == 2


def test_suspend_saves_the_work(node):
    job = node.run(python(GROWING), mem=40 * MIB, on_limit="suspend")
    for resumed in (False, True):  # resumed without more memory, it pauses again
        report = job.report()
        assert (report["what"], report["event"]) == ("paused", "MEMORY_LIMIT")
        assert "memory limit of 40 MiB reached on n1" in report["message"]
        assert node.inventory()[job.id]["paused"]
        if not resumed:
            job.call("thaw")
    job.set(mem=256 * MIB)
    assert node.inventory()[job.id]["frozen"]
    job.call("thaw")
    expected = hashlib.md5(b"".join(bytes([number]) * MIB for number in range(100))).hexdigest()
    assert expected in job.finish().splitlines()
    assert "corral: job suspended: memory limit" in job.text()


@pytest.mark.parametrize("then", ["raise", "end"])
def test_a_job_that_outruns_the_agent_is_held_by_the_kernel(cgroup_node, then):
    job = cgroup_node.job(mem=32 * MIB, on_limit="suspend").prepare()
    job.start(
        ["sh", "-c", f'{UNTIL_RELEASED}; exec "$@"', "sh", *holding(200, then="print(len(held) >> 20)")]
    )
    cgroup_node.agent.kill()
    if v1 := cgroup_node.driver == "cgroup1":  # as on a node with little room above the job's limit
        (job.cgroup("memory") / "memory.limit_in_bytes").write_text(str(48 * MIB))
    job.release()
    signs = job.cgroup("memory") / ("memory.oom_control" if v1 else "memory.events")
    wait_until(lambda: re.search(r"(under_oom|high) [1-9]", signs.read_text()))
    cgroup_node.agent.connect()
    assert job.report()["what"] == "paused"
    assert job.call("tally")["usage"]["mem_peak"] < 56 * MIB
    if then == "end":
        assert job.end()["failures"] == []
    else:
        job.set(mem=512 * MIB)
        job.call("thaw")
        assert "200" in job.finish().splitlines()


@pytest.mark.parametrize("on_limit", ["kill", "suspend"])
def test_a_limit_below_the_use_is_refused_and_one_above_it_holds(node, on_limit):
    grow = "while not os.path.exists(os.environ['CORRAL_JOB_ID'] + '.go'): time.sleep(0.02)\nmore = held * 3"
    job = node.run(holding(40, then=grow + "; time.sleep(600)"), on_limit=on_limit)
    (pid,) = job.printed_pids(1)
    assert re.match(
        r"it uses .*B now, which leaves no room in 32 MiB", refusal(job.set, mem=32 * MIB).message
    )
    for limit in (256, 512, None, 64):
        job.set(mem=limit and limit * MIB)
    assert is_running(pid)
    job.release()
    assert "memory limit of 64 MiB" in job.report()["message"]


def test_virtual_memory(node):
    job = node.run(python("import mmap, time; m = mmap.mmap(-1, 1 << 30); time.sleep(600)"), vmem=512 * MIB)
    report = job.report()
    assert (report["what"], report["event"]) == ("killed", "VMEM_LIMIT")
    assert report["message"] == "virtual memory limit of 512 MiB reached on n1 (peak 1 GiB)"


@pytest.mark.parametrize("parent", ["stays", "leaves"])
def test_an_address_space_that_forks_share_counts_once(node, parent):
    forks = f"""
import mmap, os, time
shared = mmap.mmap(-1, 200 << 20, flags=mmap.MAP_PRIVATE)
if all(os.fork() for _ in range(8)) and {parent == "leaves"}: os._exit(0)
os.write(1, b"forked\\n")
time.sleep(600)
"""
    job = node.run(["sh", "-c", '"$@"; sleep 600', "sh", *python(forks)], vmem=400 * MIB)
    job.lines(8)
    # Without cgroups, jobs share a look at /proc, which may be from just before the forks.
    wait_until(lambda: job.call("tally")["usage"]["vmem_peak"] > 200 * MIB)
    assert job.call("tally")["usage"]["vmem_peak"] < 300 * MIB
    job.exec(python("import mmap, time; own = mmap.mmap(-1, 200 << 20); time.sleep(600)"))
    assert job.report()["event"] == "VMEM_LIMIT"


@pytest.mark.parametrize(("reaction", "grace", "status"), [("exit 7", 60, 7), (":", 0.5, 137)])
def test_at_its_walltime_a_job_gets_sigterm_then_sigkill(node, reaction, grace, status):
    node.configure(kill_grace=grace)
    job = node.run(f"trap 'echo saving; {reaction}' TERM; echo; while :; do sleep 0.02; done", time=600)
    job.lines(1)
    job.set(time=0.2)
    report = job.report()
    assert (report["what"], report["event"]) == ("killed", "WALLTIME")
    assert job.end()["exit_status"] == status
    assert re.search(r"job killed: walltime of 0.2s reached on n1 \(ran .*saving", job.text(), re.DOTALL)


def test_a_job_in_its_grace_is_not_suspended(node):
    job = node.run("trap 'echo saving' TERM; echo; while :; do sleep 0.02; done", time=600)
    job.lines(1)
    job.set(time=0.01)
    wait_until(lambda: "saving" in job.text())
    assert refusal(job.call, "freeze").event == "JOB_ENDING"


def test_the_clock_stops_while_a_job_is_frozen(node):
    job = node.run(["sleep", "600"], time=600)
    began = time.monotonic()
    job.call("freeze")
    limit = time.monotonic() - began + 0.5
    job.set(time=limit)
    with pytest.raises(TimeoutError):
        job.report(timeout=limit + 0.2)
    thawed = time.monotonic()
    job.call("thaw")
    assert job.report()["event"] == "WALLTIME"
    assert time.monotonic() - thawed > 0.25


def test_another_node_of_the_job_only_stops_at_the_walltime_until_it_is_told(node):
    node.configure(kill_grace=0.1)
    began = time.monotonic()
    job = node.job(time=600, nodes=[["n0", 1, 2]]).prepare()
    step = job.exec("echo $$; exec sleep 600")
    pid = int(text_of([next(step)]))
    job.set(time=0.1)
    assert job.report()["what"] == "overdue"
    assert time.monotonic() - began > 1.1
    assert node.inventory()[job.id]["overdue"] and job.frozen_in_kernel([pid])
    job.call("set_clock", ran=0, release=True)
    assert job.report()["what"] == "overdue" and is_running(pid)
    job.call("expire")
    report = job.report()
    assert (report["what"], report["event"]) == ("killed", "WALLTIME")
    assert [chunk["exit_status"] for chunk in step if "exit_status" in chunk] == [143]


def test_one_large_read_is_paused_and_never_fails(cgroup_node):
    reader = f"""
import os, time
held = os.read(os.open({large_file(cgroup_node)!r}, os.O_RDONLY), 100 << 20)
while not os.path.exists(os.environ["CORRAL_JOB_ID"] + ".go"): time.sleep(0.02)
print(len(held) == min(100 << 20, os.fstat(3).st_size))
"""
    job = cgroup_node.run(python(reader), mem=12 * MIB, on_limit="suspend")
    assert job.report()["what"] == "paused"
    job.set(mem=512 * MIB)
    job.release()
    job.call("thaw")
    assert "True" in job.finish().splitlines()


def test_a_kill_by_the_kernel_shows_a_peak_of_the_limit_whatever_was_cached(cgroup_node):
    script = f'cat {large_file(cgroup_node)} >/dev/null; sleep 1.1; exec "$@"'
    job = cgroup_node.run(["sh", "-c", script, "sh", *holding(120)], mem=48 * MIB)
    assert job.report()["message"].endswith("(peak 48 MiB)")
    assert job.end()["usage"]["mem_peak"] == pytest.approx(48 * MIB, rel=0.02)


def test_a_short_peak_is_not_hidden_by_cache_that_came_later(cgroup_node):
    script = f'"$@"; cat {large_file(cgroup_node)} >/dev/null'
    job = cgroup_node.run(["sh", "-c", script, "sh", *holding(120, then="")])
    job.finish()
    assert job.end()["usage"]["mem_peak"] == pytest.approx(122 * MIB, rel=0.05)


def test_a_file_written_through_a_mapping_is_no_peak(cgroup_node):
    if not (file := large_file(cgroup_node)).startswith(str(cgroup_node.work)):
        pytest.skip("needs a temporary folder on a disk")
    writer = f"""
import mmap
with open({file!r}, "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
    for at in range(0, len(mapped), 4096): mapped[at] = 1
"""
    job = cgroup_node.run(python(writer))
    job.finish()
    assert job.end()["usage"]["mem_peak"] < 24 * MIB


def test_limits_hold_while_the_server_is_away(node):
    job = node.job(mem=32 * MIB).prepare()
    job.start(["sh", "-c", f'echo $$; {UNTIL_RELEASED}; "$@"; sleep 600', "sh", *holding(80)])
    (pid,) = job.printed_pids(1)
    node.agent.disconnect()
    job.release()
    wait_until(lambda: not is_running(pid))
    node.agent.connect()
    assert job.report()["event"] == "MEMORY_LIMIT"


def test_memory_that_grows_while_it_is_watched_is_never_missed(cgroup_node):
    """Reading an inner cgroup while its leaf grows is what makes the kernel's figures for it lag."""
    for _ in range(8):
        job = cgroup_node.run(holding(60, then="time.sleep(1)"), mem=40 * MIB, on_limit="suspend")
        assert job.report()["what"] == "paused"
        job.end()
        job.forget()
