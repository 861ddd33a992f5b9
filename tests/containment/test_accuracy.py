"""What a job is said to have used, against the kernel's own account and a known allocation."""

import pytest

from tests.containment.node import MIB, holding, python, text_of

SPINNER = """
import os, resource, time
def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until: pass
def confess():
    used = resource.getrusage(resource.RUSAGE_SELF)
    os.write(1, b"%f\\n" % (used.ru_utime + used.ru_stime)); os._exit(0)
done, doing = os.pipe()
for orphan in (False, True):
    if not os.fork():
        if orphan and os.fork(): confess()
        spin(SECONDS); confess()
os.close(doing); os.read(done, 1); os.wait(); os.wait()
spin(SECONDS); confess()
"""


def spinner(seconds):
    """Itself, a child and an orphan each print their rusage as they exit."""
    return python(SPINNER.replace("SECONDS", str(seconds)))


def cpu(usage):
    return usage["cpu_user"] + usage["cpu_system"]


def startup_cost(node):
    """The CPU time of a job that does nothing, which is large on an emulated machine."""
    job = node.run(spinner(0))
    job.finish()
    return cpu(job.end()["usage"])


def test_cpu_time_is_within_two_percent_of_rusage(node):
    job = node.run(spinner(max(0.2, 8 * startup_cost(node))))
    rusage = sum(map(float, job.finish().split()))
    ended = job.end()
    assert cpu(ended["usage"]) == pytest.approx(rusage, rel=0.02)
    assert cpu(ended["tasks"][0]["usage"]) == pytest.approx(rusage, rel=0.02)


@pytest.mark.parametrize("then", ["", "time.sleep(600)"], ids=["shorter than a tick", "running"])
def test_memory_is_within_five_percent_of_an_allocation(node, then):
    job = node.run(holding(200, then=then))
    job.lines(1) if then else job.finish()
    usage = (job.call("tally") if then else job.end())["usage"]
    assert usage["mem_peak"] == pytest.approx(200 * MIB, rel=0.05)


def test_each_task_has_its_own_tally_and_the_job_their_sum(node):
    job = node.run(["sleep", "600"])
    sized = "import os; b'x' * ((100 + 50 * int(os.environ['CORRAL_TASK_ID'])) << 20)"
    job.exec(python(sized), tasks=2).result()
    rusage = sum(map(float, text_of(job.exec(spinner(max(0.15, 8 * startup_cost(node))))).split()))
    running = job.exec(holding(30))
    next(running)
    job.call("tally")
    ended = job.end()
    tasks = {(task["step"], task["task"]): task["usage"] for task in ended["tasks"]}
    assert [tasks[1, rank]["mem_peak"] for rank in (0, 1)] == pytest.approx([100 * MIB, 150 * MIB], rel=0.1)
    assert cpu(tasks[2, 0]) == pytest.approx(rusage, rel=0.03)
    assert 30 * MIB < tasks[3, 0]["mem_peak"] < tasks[3, 0]["vmem_peak"]
    assert tasks[0, 0]["mem_peak"] < 10 * MIB
    assert cpu(ended["usage"]) == pytest.approx(sum(map(cpu, tasks.values())), rel=0.03)


@pytest.mark.parametrize("then", ["", "del held"], ids=["held", "let go"])
def test_a_peak_is_right_though_it_was_asked_for_all_the_way_up(cgroup_node, then):
    """Reading an inner cgroup while its leaf grows is what makes the kernel's figures for it lag."""
    code = f"import time\nheld = b'x' * (100 << 20)\n{then}\nprint()\ntime.sleep(600)"
    for _ in range(8):
        job = cgroup_node.run(python(code))
        while not job.text():
            job.call("tally")
        assert job.call("tally")["usage"]["mem_peak"] == pytest.approx(100 * MIB, rel=0.1)
        job.end()
