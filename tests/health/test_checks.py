"""A real agent looks, and the server's code judges."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from backend.agent import checks as agent_checks
from backend.agent.commands import Finished
from backend.agent.odd_processes import StrayWatch, StuckWatch
from backend.agent.procfs import all_pids, read_process
from backend.config.health import Check, Expect, Health
from backend.config.load import load
from backend.server.findings import Examination, Seen
from tests.support.agent import LocalAgent
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def examine(tmp_path_factory):
    with LocalAgent(tmp_path_factory.mktemp("agent"), {}) as agent:

        def examine(offset=0.0, **keys):
            examination = Examination(Health(**keys), "n1")
            seen = msgspec.convert(agent.call("check", **examination.request()), Seen)
            return {result.name: result for result in examination.judge(seen, offset)}

        yield examine


def failures(results):
    return {name: result.message for name, result in results.items() if result.status == "failed"}


def test_defaults_only_warn(examine):
    results = examine(offset=-90)
    assert len(results) == 8 and failures(results) == {}
    assert results["clock"].status == "warning" and "behind" in results["clock"].message
    assert list(failures(examine(offset=90, strict=("clock",)))) == ["clock"]
    assert "clock" not in examine(skip=("clock", "disk", "mounts"))


def test_what_is_expected_must_hold(examine, tmp_path):
    modest = Expect(mounts=("/proc/",), disks=(str(tmp_path),), free_disk=1, memory=1, free_memory=1, cpus=1)
    greedy = {
        "mounts": (str(tmp_path),),
        "disks": ("/",),
        "free_disk": 1 << 60,
        "memory": 1 << 60,
        "cpus": 9999,
    }
    assert failures(examine(expect=(modest, Expect(nodes="n[2-3]", **greedy)))) == {}
    found = failures(examine(expect=(modest, Expect(nodes="n[1-3]", **greedy))))
    assert list(found) == ["mounts", "disk", "memory", "cpus"]
    assert found["mounts"] == f"{tmp_path} is not mounted"


def test_site_checks_are_named_and_a_hung_one_stops_no_other(examine):
    checks = (
        Check(name="hangs", command="sleep 600", timeout=0.3),
        Check(name="fails", command=r"printf 'no\033[2J  GPU\n'; exit 3"),
        Check(name="mild", command="false", warn_only=True),
        # What LBNL NHC relies on: it leads its process group, and its watchdog may outlive it.
        Check(name="leader", command="exec bash -c 'kill -0 -- -$$ && sleep 1 & test \"$MARK_OFFLINE\" = 0'"),
    )
    results = examine(checks=checks)
    assert failures(results) == {"hangs": "no answer in 0.3 s", "fails": "no\\x1b[2J GPU (exit status 3)"}
    assert (results["mild"].status, results["leader"].status) == ("warning", "ok")


class Handlers:
    node = "n1"

    def __init__(self):
        self.ops = {}
        self.handle = self.ops.__setitem__
        self.cancelled = False


def test_a_probe_that_survives_its_kill_is_not_started_again(monkeypatch):
    """The unkillable probe is a stand-in: a real one would stay on the machine."""
    started, real = [], agent_checks.run_command

    def run_command(command, timeout, **options):
        if command[-1] != "/proc":
            return real(command, timeout, **options)
        started.append(subprocess.Popen(["sleep", "600"]))
        return Finished(None, True, b"", started[-1])

    monkeypatch.setattr(agent_checks, "run_command", run_command)
    agent = Handlers()
    agent_checks.Checks(agent, [], list)
    examination = Examination(Health(expect=(Expect(mounts=("/proc",)),)), "n1")

    def found():
        seen = msgspec.convert(agent.ops["check"](agent, **examination.request()), Seen)
        return failures({result.name: result for result in examination.judge(seen, 0)})

    try:
        assert found() == {"mounts": "/proc: no answer in 10 s"}
        assert found() == found() == {"mounts": "/proc: hung, and cannot be killed"}
        assert len(started) == 1
        started[0].kill()
        started[0].wait()
        found()
        assert len(started) == 2
    finally:
        for process in started:
            process.kill()
            process.wait()


@needs_root
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_hung_then_broken_mount_is_named(tmp_path):
    script = """
import os, subprocess, sys, msgspec
from backend.agent.checks import Checks
from backend.config.health import Expect, Health
from backend.server.findings import Examination, Seen
class Agent:
    node, cancelled, ops = "n1", False, {}
    handle = ops.__setitem__
path, fd = sys.argv[1], os.open("/dev/fuse", os.O_RDWR)
options = f"fd={fd},rootmode=40000,user_id=0,group_id=0"
subprocess.run(["mount", "-ic", "-t", "fuse", "-o", options, "silent", path], pass_fds=[fd], check=True)
Checks(Agent, [], list)
def look(timeout):
    exam = Examination(Health(probe_timeout=timeout, expect=(Expect(mounts=(path,)),)), "n1")
    print(exam.judge(msgspec.convert(Agent.ops["check"](Agent, **exam.request()), Seen), 0)[0].message)
look(0.5)
os.close(fd)
look(30)
"""
    scratch = tmp_path / "scratch space"
    scratch.mkdir()
    command = ["unshare", "--mount", sys.executable, "-c", script, str(scratch)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    hung, broken = done.stdout.splitlines() or (done.stderr,)
    assert f"{scratch}: no answer in 0.5 s" in hung
    assert f"{scratch}: Transport endpoint is not connected" in broken


@needs_root
def test_a_users_process_is_stray_only_outside_a_job():
    with subprocess.Popen(["sleep", "600"], user=54321, cwd="/") as process:

        def others():
            return set(all_pids()) - {process.pid}

        try:
            assert StrayWatch(others).strays(0, []) == [f"sleep (pid {process.pid}, 54321)"]
            assert StrayWatch(lambda: set(all_pids())).strays(0, []) == []
            assert StrayWatch(others).strays(0, ["54321"]) == []
        finally:
            process.kill()


@needs_root
def test_a_known_stray_calls_for_no_new_search_until_it_has_gone():
    with ExitStack() as stack:
        outside = set()

        def stray():
            process = stack.enter_context(subprocess.Popen(["sleep", "600"], user=54321, cwd="/"))
            stack.callback(process.kill)
            outside.add(process.pid)
            return process, [f"sleep (pid {process.pid}, 54321)"]

        watch = StrayWatch(lambda: set(all_pids()) - outside)
        first, first_named = stray()
        assert watch.strays(600, []) == first_named
        second, second_named = stray()
        assert watch.strays(600, []) == first_named
        first.kill()
        first.wait()
        assert watch.strays(600, []) == second_named
        outside.remove(second.pid)
        assert watch.strays(600, []) == []


def test_a_process_is_stuck_once_it_has_stayed_in_the_kernel(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    # The parent of a vfork waits in state D until its child gets past the FIFO.
    opening = "[(os.POSIX_SPAWN_OPEN, 0, 'fifo', 0, 0)]"
    spawn = f"import os; input(); os.posix_spawn('/bin/true', ['true'], os.environ, file_actions={opening})"
    with subprocess.Popen([sys.executable, "-c", spawn], cwd=tmp_path, stdin=subprocess.PIPE) as process:
        try:
            watch = StuckWatch()

            def stuck(seconds):
                return [name for name in watch.stuck(seconds) if f"(pid {process.pid})" in name]

            wait_until(lambda: read_process(process.pid).state == "S")
            assert stuck(0) == []  # a sleeper now, which is passed over until it has run
            os.write(process.stdin.fileno(), b"\n")
            (named,) = wait_until(lambda: stuck(0.2))
            assert str(process.pid) in named and read_process(process.pid).state == "D"
            assert stuck(600) == []
        finally:
            (tmp_path / "fifo").write_text("")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "config/playbooks").glob("*.toml")), ids=lambda path: path.name
)
def test_sample_playbooks_load(path):
    assert load(path).healing.steps
