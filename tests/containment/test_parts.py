"""Parts that are best tried alone."""

import os
import subprocess
import sys
from pathlib import Path

from backend.agent.containment.processes import ProcessDriver
from backend.agent.jobs.record import Record
from backend.agent.procfs import is_running

PID_REUSE = """
import subprocess, time
from backend.agent.containment.processes import ProcessDriver

def sleeper(pid):
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(pid - 1))
    process = subprocess.Popen(["sleep", "600"])
    assert process.pid == pid
    return process

for action in (lambda job: job.signal(9), lambda job: job.kill(5), lambda job: job.freeze(5)):
    job = ProcessDriver().job("1", 0)
    job.cpus = list(ProcessDriver().cpus())
    member = sleeper(4100)
    job.admit(member.pid)
    assert job.pids() == [4100]
    member.kill()
    member.wait()
    time.sleep(0.03)  # a later clock tick
    newcomer = sleeper(4100)
    action(job)
    assert job.pids() == []
    newcomer.terminate()
    assert newcomer.wait(20) == -15
"""


def test_a_reused_pid_is_neither_counted_nor_signalled(root):
    private = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    subprocess.run([*private, sys.executable, "-c", PID_REUSE], cwd=Path(__file__).parents[2], check=True)


def test_a_record_survives_a_write_that_was_cut_short(tmp_path):
    record = Record(str(tmp_path))
    record.create()
    for ran in (1.0, 2.0):
        record.ran = ran
        record.save()
    assert Record.load(str(tmp_path)).ran == 2.0
    os.truncate(tmp_path / f"record.{record.version % 2}", 100)
    assert Record.load(str(tmp_path)).ran == 1.0


def test_a_kill_finds_what_a_session_has_just_started():
    """Were the session killed first, its child would pass to init before anybody had seen it."""
    driver, pipes = ProcessDriver(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for _ in range(30):
        job = driver.job("1", 0)
        job.cpus = list(driver.cpus())
        with subprocess.Popen(
            ["sh", "-c", "read go; sleep 30 & echo $!; wait"], bufsize=0, **pipes
        ) as session:
            job.admit(session.pid)
            session.stdin.write(b"\n")
            child = int(session.stdout.readline())
            assert job.kill(30)
        assert session.returncode == -9 and not is_running(child)
