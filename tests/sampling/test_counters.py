"""Counters against real processes. It also runs on Python 3.9 and in the cgroup v2 lab, with --noconftest."""

import os
from contextlib import ExitStack

import pytest

from backend.agent import procfs
from backend.agent.counters.base import Counters, Details, Reading
from backend.agent.counters.cgroup1 import Cgroup1Counters
from backend.agent.counters.tallies import WorkTally
from backend.agent.job_meter import JobMeter, cores_used
from backend.agent.node_counters import NodeCounters
from tests.sampling.workloads import MIB, Unavailable, Workload
from tests.support.waiting import wait_until


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(driver, code):
            try:
                return stack.enter_context(Workload(driver, code))
            except Unavailable as reason:
                pytest.skip(str(reason))

        yield start


@pytest.fixture(params=["processes", "cgroup1", "cgroup2"])
def driver(request):
    return request.param


def grows_by(workload, size, before):
    """The kernel shows small changes up to a few seconds late."""
    wait_until(lambda: workload.counters.memory() - before == pytest.approx(size, rel=0.05), every=0.1)


def test_a_name_cannot_shift_the_fields(start):
    workload = start("processes", "open('/proc/self/comm', 'w').write('a) R 7 (b\\n) '); burn(0.1); ready()")
    workload.proceed()
    process = wait_until(lambda: (found := procfs.read_process(workload.process.pid)).state == "S" and found)
    assert (process.name, process.ppid) == ("a) R 7 (b\n) ", os.getpid())
    assert process.user + process.system >= 8


def test_cpu_time_agrees_with_rusage_and_includes_exited_children(start, driver):
    code = """
import resource
def spent(): return sum(sum(resource.getrusage(who)[:2]) for who in (0, resource.RUSAGE_CHILDREN))
ready(spent())
for _ in range(3):
    if not os.fork():
        burn(0.25); os._exit(0)
    os.wait()
end = time.process_time() + 0.25
while time.process_time() < end: os.urandom(1 << 16)
ready(spent())
"""
    workload = start(driver, code)
    [at_first] = workload.proceed()
    before = workload.counters.read().cpu_seconds
    spent = float(*workload.proceed()) - float(at_first)
    usage = workload.counters.usage()
    rounding = 0.04 if driver == "processes" else 0  # /proc cuts each of four counts to hundredths
    assert usage["cpu_user"] + usage["cpu_system"] - before == pytest.approx(
        spent, abs=0.02 * spent + rounding
    )
    assert usage["cpu_user"] > 0.4 and usage["cpu_system"] > 0.1


def test_memory_is_anonymous_and_shared(start, driver):
    code = """
anonymous = b'x' * (64 * MIB)
shared = mmap.mmap(-1, 32 * MIB)
for at in range(0, 32 * MIB, 4096): shared[at] = 1
ready()
"""
    workload = start(driver, code)
    before = workload.counters.memory()
    workload.proceed()
    grows_by(workload, 96 * MIB, before)
    assert workload.counters.exceeds(before + 104 * MIB) is None
    assert workload.counters.exceeds(90 * MIB) > 90 * MIB


def test_page_cache_is_not_memory(start, driver, tmp_path):
    code = f"""
with open({str(tmp_path / "file")!r}, 'w+b') as file:
    file.truncate(96 * MIB)
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    for at in range(0, 96 * MIB, 4096): mapped[at]
ready(open('/proc/self/status').read().split('RssShmem:')[1].split()[0])
with open(file.name + '.passing', 'wb') as passing:
    for _ in range(64): passing.write(bytes(MIB))
os.unlink(passing.name)
ready()
"""
    workload = start(driver, code)
    if workload.proceed() != ["0"]:
        pytest.skip("files in the temporary folder are shared memory, not cache")
    assert workload.counters.exceeds(16 * MIB) is None
    assert workload.counters.usage()["mem_peak"] < 16 * MIB
    workload.proceed()
    assert workload.counters.usage()["mem_peak"] < 16 * MIB
    if not workload.counters.walks:
        assert workload.counters.read().cache >= 90 * MIB


def test_pages_shared_after_a_fork_count_once_until_they_are_copied(start, driver):
    code = """
data = bytearray(b'x') * (100 * MIB)
go, done = os.pipe(), os.pipe()
for _ in range(8):
    if not os.fork():
        os.read(go[0], 1)
        for at in range(0, len(data), 4096): data[at] = 1
        os.write(done[1], b'.'); time.sleep(600)
ready()
os.write(go[1], b'.'); os.read(done[0], 1)
ready()
"""
    workload = start(driver, code)
    before = workload.counters.memory()
    workload.proceed()
    assert workload.counters.exceeds(150 * MIB) is None
    wait_until(lambda: workload.counters.memory() - before == pytest.approx(103 * MIB, rel=0.05))
    assert workload.counters.survey().processes == 9
    workload.proceed()
    assert wait_until(lambda: workload.counters.exceeds(180 * MIB)) < 230 * MIB


def test_forks_that_come_and_go_never_look_like_more_memory(start):
    code = """
import subprocess
data = b'x' * (60 * MIB)
print(flush=True)
while True:
    children = [os.fork() or (time.sleep(0.003), os._exit(0)) for _ in range(6)]
    subprocess.run(['true'])
    for child in children: os.waitpid(child, 0)
"""
    workload = start("processes", code)
    workload.proceed()
    assert [workload.counters.exceeds(90 * MIB) for _ in range(100)] == [None] * 100


def test_memory_counts_after_the_first_thread_has_exited(start):
    code = """
import ctypes, threading
def work():
    while open('/proc/self/stat').read().split()[2] != 'Z': time.sleep(0.01)
    data = b'x' * (40 * MIB); ready()
threading.Thread(target=work).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    workload = start("processes", code)
    workload.proceed()
    assert workload.counters.exceeds(40 * MIB)


@pytest.mark.parametrize("driver", ["cgroup1", "cgroup2"])
def test_a_peak_between_two_readings_is_found(start, driver):
    code = """
data = mmap.mmap(-1, 80 * MIB, flags=mmap.MAP_PRIVATE)
data.madvise(mmap.MADV_HUGEPAGE, 0, 40 * MIB)
for at in range(0, 80 * MIB, 4096): data[at] = 1
data.close()
ready()
"""
    workload = start(driver, code)
    if workload.counters.walks:
        pytest.skip("no memory controller here")
    before = workload.counters.memory()
    workload.proceed()
    assert workload.counters.usage()["mem_peak"] - before == pytest.approx(80 * MIB, rel=0.05)


@pytest.mark.parametrize("missing", ["memory", "cpuacct"])
def test_a_missing_controller_is_made_up_for(start, missing):
    workload = start("cgroup1", "data = b'x' * (50 * MIB); burn(0.2); ready()")
    workload.counters = workload.make_counters(without=[missing])
    before = workload.counters.memory()
    workload.proceed()
    grows_by(workload, 50 * MIB, before)
    assert workload.counters.walks and workload.counters.read().cpu_seconds >= 0.18
    assert workload.counters.usage()["cpu_user"] > 0.05


def test_totals_outlive_the_cgroup():
    try:
        workload = Workload("cgroup1", "burn(0.1); ready()")
    except Unavailable as reason:
        pytest.skip(str(reason))
    with workload:
        meter = JobMeter("1", workload.counters, {})
        workload.proceed()
        usage = meter.usage()
    assert meter.sample(1e12) is None
    assert meter.usage() == usage and usage["cpu_user"] > 0.05


class Scripted(Counters):
    walks = False

    def __init__(self, seconds):
        super().__init__()
        self._seconds = iter(seconds)

    def read(self):
        return Reading(next(self._seconds), MIB, 0, 0, 0)

    def details(self):
        return Details()


def test_a_counter_that_goes_backwards_gives_a_gap_and_a_new_baseline():
    meter = JobMeter("1", Scripted([0, 900, 950, 20, 70]), {})
    meter.sample(1e9)
    assert [meter.sample(1e9 + 50 * tick)[0] for tick in (1, 2, 3)] == [1, None, 1]


def process(pid, started=1, user=0, child_user=0):
    return procfs.read_process(os.getpid())._replace(
        pid=pid, started=started, user=user, child_user=child_user, system=0, child_system=0
    )


def test_a_reused_pid_inherits_nothing():
    old, new = process(4100, started=5, user=900), process(4100, started=77, user=1000)
    assert cores_used(old, new, 1) is None
    tally = WorkTally()
    tally.update({4100: old}, {})
    tally.update({4100: new._replace(user=3)}, {})
    assert tally.user.total == 903


@pytest.mark.parametrize(
    ("parent_has_reaped", "total"),
    [([50, 50], 50), ([0, 50], 50), ([0, 0], 40)],
    ids=["by its parent", "by its parent, during the walk", "by a stranger"],
)
def test_a_reaped_child_counts_once(parent_has_reaped, total):
    tally = WorkTally()
    tally.update({1: process(1), 2: process(2, user=40)}, {})
    for reaped in parent_has_reaped:
        tally.update({1: process(1, child_user=reaped)}, {})
    assert tally.user.total == total


def test_the_node_with_an_offline_cpu_and_an_interface_that_was_reset(tmp_path):
    def write(busy, idle, forks, received):
        cpus = f"cpu0 {busy} 0 0 {idle} 0 0 0 0 0 0\ncpu2 0 0 {idle} {busy} 0 0 0 0 0 0\n"
        (tmp_path / "stat").write_text(f"cpu  1 1 1 1 1 1 1 1 0 0\n{cpus}intr 1 2\nprocesses {forks}\n")
        counts = {"lo": received, "eth0": received, "ib0": 10_000 - received, "unused": 0}
        rows = "".join(f"{name:>6}:{count} 0 0 0 0 0 0 0 {count} 0\n" for name, count in counts.items())
        (tmp_path / "net/dev").write_text("head\nhead\n" + rows)

    (tmp_path / "net").mkdir()
    write(0, 0, 10, 1000)
    node = NodeCounters(str(tmp_path))
    assert node.cpu(1) == (None, "", None) and node.network(1) == {}
    write(80, 20, 30, 5000)
    assert node.cpu(2) == (1.0, "e-A", 10)
    assert node.network(2) == {"net.eth0.rx": 2000, "net.eth0.tx": 2000}


def test_a_sleeper_is_read_again_once_it_has_run(start, driver):
    workload = start(driver, "ready(); held = mmap.mmap(-1, 512 * MIB); ready()")
    workload.proceed()
    wait_until(lambda: procfs.read_process(workload.process.pid).state == "S")
    before = workload.counters.survey()
    assert workload.counters.survey() == before
    workload.proceed()
    assert workload.counters.survey().vmem >= before.vmem + 512 * MIB


def test_a_kernel_whose_memory_counters_lack_shared_memory(tmp_path):
    (tmp_path / "memory.stat").write_text("rss 1\ntotal_cache 900\ntotal_rss 100\ntotal_pgmajfault 3\n")
    (tmp_path / "cpuacct.usage").write_text("2000000000\n")
    counters = Cgroup1Counters({"memory": str(tmp_path), "cpuacct": str(tmp_path)})
    assert counters.read() == Reading(2, 100, 900, None, 3)


def test_a_peak_that_passes_while_the_mark_is_being_read(tmp_path):
    def kernel(rss, faulted, mark):
        stat = f"rss 0\ntotal_cache 0\ntotal_rss {rss * MIB}\ntotal_pgfault {faulted * MIB // procfs.PAGE}\n"
        (tmp_path / "memory.stat").write_text(stat)
        (tmp_path / "memory.max_usage_in_bytes").write_text(str(mark * MIB))

    (tmp_path / "cpuacct.usage").write_text("1")
    kernel(0, 0, 0)
    counters = Cgroup1Counters({"memory": str(tmp_path), "cpuacct": str(tmp_path)})
    kernel(90, 90, 90)
    counters.read()
    kernel(2, 200, 90)  # the mark as it was a moment before the rest
    counters.details()
    kernel(2, 200, 200)
    counters.details()
    assert counters.mem_peak == 200 * MIB
