"""Further steps of a job, and its terminal."""

import base64
import os
import signal
from contextlib import suppress
from pathlib import Path

from backend.agent.procfs import is_running
from tests.containment.node import MIB, STRANGER, UNTIL_RELEASED, allowed_cpus, holding, refusal, text_of
from tests.support.waiting import wait_until


def endings(chunks):
    return {
        chunk["task"]: (chunk["exit_status"], chunk["reason"]) for chunk in chunks if "exit_status" in chunk
    }


def first_pid(step):
    text = ""
    while "\n" not in text:
        text += text_of([next(step)])
    return int(text.split()[0])


def test_tasks_stream_their_output_and_statuses(node):
    job = node.run(["sleep", "600"])
    script = (
        "echo $CORRAL_JOB_ID.$CORRAL_STEP_ID.$CORRAL_TASK_ID/$CORRAL_TASKS; echo e >&2; exit $CORRAL_TASK_ID"
    )
    chunks = list(job.exec(script, tasks=3))
    assert sorted(text_of(chunks).split()) == [f"{job.id}.1.{rank}/3" for rank in range(3)]
    assert text_of(chunks, "stderr") == "e\n" * 3
    assert endings(chunks) == {0: (0, ""), 1: (1, ""), 2: (2, "")}
    assert not [cgroup for cgroup in node.cgroups() if "step_1" in cgroup]
    tasks = {(task["step"], task["task"]): (task["name"], task["exit_status"]) for task in job.end()["tasks"]}
    assert tasks == {(0, 0): ("sleep", 137), (1, 0): ("sh", 0), (1, 1): ("sh", 1), (1, 2): ("sh", 2)}


def test_no_output_is_lost_and_nothing_outlives_the_step(node):
    job = node.job().prepare()
    pid, *numbers = text_of(job.exec("setsid sleep 600 & echo $!; seq 100000")).split()
    assert numbers == [str(number) for number in range(1, 100001)]
    assert not is_running(int(pid))


def test_a_step_runs_as_the_jobs_user(node, root):
    job = node.job(uid=STRANGER).prepare()
    assert text_of(job.exec("id -u >/dev/stdout; id -G")).split() == [str(STRANGER)] * 2


def test_steps_take_different_cpus_and_follow_the_job(node):
    node.need_cpus(2)
    job = node.job(cpus=node.cpus[:2]).prepare()
    pids = [first_pid(job.exec("echo $$; exec sleep 600", cpus=count)) for count in (1, 1, None)]
    assert list(map(allowed_cpus, pids)) == [node.cpus[:1], node.cpus[1:2], node.cpus[:2]]
    job.set(cpus=node.cpus[1:2])
    assert list(map(allowed_cpus, pids)) == [node.cpus[1:2]] * 3
    assert "only 1 CPUs" in refusal(job.exec("true", cpus=2).result).message


def test_a_step_over_its_own_limit_dies_alone(node):
    job = node.run(f"{UNTIL_RELEASED}; echo survived", mem=512 * MIB)
    for limits, status, words in [
        ({"mem": 24 * MIB}, 137, "step 1 killed: memory limit of 24 MiB reached on n1"),
        ({"vmem": 48 * MIB}, 137, "step 2 killed: virtual memory limit of 48 MiB"),
        ({"time": 0.1}, 128 + signal.SIGTERM, "step 3 killed: walltime of 0.1s"),
    ]:
        ((seen, reason),) = endings(job.exec(holding(60), **limits)).values()
        assert (seen, words in reason) == (status, True), reason
        report = job.report()
        assert (report["what"], report["event"], report["message"]) == ("notice", "STEP_LIMIT", reason)
    job.release()
    assert "survived" in job.finish()
    wait_until(lambda: job.text().count("corral: step") == 3)


def test_a_step_counts_against_the_jobs_limit(node):
    job = node.run(["sleep", "600"], mem=32 * MIB)
    ((_, reason),) = endings(job.exec(holding(80), mem=256 * MIB)).values()
    assert reason.startswith("memory limit of 32 MiB")
    assert job.report()["event"] == "MEMORY_LIMIT"


def test_a_step_that_cannot_run_says_why(node):
    job = node.job().prepare()
    assert endings(job.exec(["no-such"])) == {0: (127, "cannot run no-such: no such command")}


def test_cancelling_kills_a_step_and_losing_the_server_or_the_agent_does_not(node):
    job = node.job().prepare()
    cancelled, kept = (
        job.exec("echo $$; exec sleep 600"),
        job.exec(f"echo $$; {UNTIL_RELEASED}; seq 99999; exit 5"),
    )
    pid, _ = first_pid(cancelled), first_pid(kept)
    cancelled.cancel()
    cancelled.result()
    assert not is_running(pid)
    node.agent.connect()
    node.agent.restart()
    job.release()
    wait_until(lambda: [task["exit_status"] for task in job.call("tally")["tasks"]] == [137, 5])


def test_a_suspended_job_freezes_its_steps_and_takes_no_more(node):
    job = node.run(["sleep", "600"])
    step = job.exec("echo $$; exec sleep 600")
    pid = first_pid(step)
    job.call("freeze")
    assert job.frozen_in_kernel([pid])
    assert "suspended" in refusal(job.exec("true").result).message
    job.end("killed by root")
    assert endings(step) == {0: (137, "killed by root")}


def test_a_step_runs_once(node):
    job = node.job().prepare()
    job.exec("true").result()
    node.agent.restart()
    job.steps = iter([1])
    assert "already been run" in refusal(job.exec("true").result).message


class Screen:
    def __init__(self, job, size=(30, 100)):
        self.request = job.node.agent.request("attach", job=job.id, size=size)
        assert next(self.request) == {}
        self.text = ""

    def type(self, keys):
        self.request.input({"data": base64.b64encode(keys.encode()).decode()})

    def expect(self, text):
        while text not in self.text:
            self.text += text_of([next(self.request)])
        self.text = self.text.partition(text)[2]


def test_an_interactive_job_has_a_real_terminal(node):
    job = node.job().prepare()
    screen = Screen(job)
    job.start(["bash", "--norc"], output=None)
    screen.type("stty size </dev/tty\n")
    screen.expect("30 100")
    screen.request.input({"size": [40, 120]})
    screen.type("stty size; sh -c 'echo slee\"\"ping; exec sleep 600'\n")
    screen.expect("40 120")
    screen.expect("sleeping")
    job.call("freeze")
    job.call("thaw")
    screen.type("\x03")
    screen.type("echo status $?\n")
    screen.expect("status 130")
    node.agent.restart()
    screen = Screen(job)
    screen.type("exit 4\n")
    assert endings(screen.request) == {0: (4, "")}
    assert job.report()["exit_status"] == 4


def test_a_quick_commands_output_reaches_the_terminal(node, root):
    job = node.job(uid=STRANGER).prepare()
    screen = Screen(job)
    job.start("stat -c %u $(tty)", output=None)
    assert text_of(screen.request) == f"{STRANGER}\r\n"


def test_leaving_the_terminal_hangs_the_job_up(node):
    job = node.job().prepare()
    screen = Screen(job)
    job.start(["sleep", "600"], output=None)
    screen.request.cancel()
    assert job.report()["exit_status"] == 128 + signal.SIGHUP


def test_a_terminal_closes_when_its_job_never_starts(node):
    job = node.job().prepare()
    screen = Screen(job)
    job.end("killed by root")
    assert list(screen.request) == [{"task": 0, "reason": "killed by root"}]


def test_too_many_tasks_are_refused(node):
    job = node.job().prepare()
    assert "at most 1024 tasks" in refusal(job.exec("true", tasks=1025).result).message


def test_a_forgotten_job_keeps_no_descriptor_open_in_the_agent(new_node):
    """Neither a timer nor a cycle of references may hold it until Python next collects garbage."""
    node = new_node()

    def terminals_and_pipes():
        found = set()
        for fd in Path(f"/proc/{node.agent.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found.add(os.readlink(fd))
        return {target for target in found if "ptmx" in target or "pipe:" in target}

    before = terminals_and_pipes()
    job = node.job(mem=256 * MIB, time=600).prepare().start("sleep 600", output=None)
    job.exec("sleep 1", time=600).result()
    assert terminals_and_pipes() > before
    node.tidy()
    wait_until(lambda: terminals_and_pipes() <= before)
