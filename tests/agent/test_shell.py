"""The resident agent: how it starts, is replaced and stops, and how it treats requests and reports."""

import base64
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

from backend.agent.bootstrap import agent_name
from backend.agent.log import LOG_LIMIT
from backend.agent.procfs import is_running
from tests.fleet.parts import PUPPET, other_version
from tests.support.agent import LocalAgent, Refused
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return other_version(tmp_path_factory.mktemp("puppet"))


@pytest.fixture
def agent(tmp_path, puppet):
    with LocalAgent(tmp_path, {"puppet": "first"}, package=puppet) as agent:
        yield agent


def run(agent, command, **args):
    request = agent.request("run", command=command, **args)
    return request.result(), b"".join(map(base64.b64decode, request.chunks)).decode()


def test_it_keeps_nothing_of_whoever_started_it(tmp_path, puppet):
    with (
        open(tmp_path / "held", "w") as held,
        LocalAgent(
            tmp_path,
            package=puppet,
            prefix=["sh", "-c", 'trap "" HUP; exec "$@"', "sh"],
            env={"PGPASSWORD": "secret"},
            cwd=tmp_path,
            pass_fds=[held.fileno()],
        ) as agent,
    ):
        process = Path(f"/proc/{agent.pid}")
        assert b"secret" not in (process / "environ").read_bytes()
        assert os.readlink(process / "cwd") == "/"
        assert os.getsid(agent.pid) == agent.pid
        assert held.name not in [os.readlink(fd) for fd in (process / "fd").iterdir()]
        ignored = int(run(agent, "grep SigIgn /proc/self/status")[1].split()[1], 16)
        # The C library keeps a few signals to itself, and `make` leaves one of them ignored.
        assert [number for number in signal.valid_signals() if ignored >> (number - 1) & 1] == []
        assert run(agent, "nice")[1].strip() == "0"


def test_its_socket_is_private_even_under_a_long_path(tmp_path, puppet):
    with LocalAgent(tmp_path / ("long" * 50), package=puppet) as agent:
        assert stat.S_IMODE(os.stat(agent.folder).st_mode) == 0o700
        pid = agent.pid
        assert agent.connect()["agent"]["pid"] == pid
    assert not os.path.exists(agent.folder) and not is_running(pid)


def test_a_folder_that_somebody_else_put_there_is_refused(tmp_path, puppet):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / agent_name("c", "n1")).symlink_to("elsewhere")
    with pytest.raises(AssertionError, match="is not a folder of uid"):
        LocalAgent(tmp_path, cluster="c", package=puppet).connect()
    assert not list((tmp_path / "elsewhere").iterdir())


def test_names_are_safe_and_distinct():
    nodes = ["a/b", "a:2fb", "a b", "../x", "é", "a@1"]
    names = {agent_name("c", node) for node in nodes}
    assert len(names) == len(nodes) and not set("/ @é") & set("".join(names))


def test_another_version_replaces_it_and_gets_its_reports(agent, tmp_path):
    agent.acknowledging = False
    agent.call("report", bodies=[{"n": 1}])
    agent.next_report("note")
    old = agent.pid
    agent.package = other_version(tmp_path / "new", PUPPET + "# newer\n")
    assert agent.connect()["agent"]["pid"] != old and not is_running(old)
    assert agent.next_report("note")["n"] == 1


def test_one_that_hangs_is_replaced(tmp_path, puppet):
    with LocalAgent(tmp_path, package=puppet, patience=0.3) as agent:
        old = agent.pid
        os.kill(old, signal.SIGSTOP)
        assert agent.connect()["agent"]["pid"] != old


def test_one_that_cannot_start_says_why(tmp_path):
    broken = other_version(tmp_path / "code", "\nraise RuntimeError('out of luck')\n")
    with pytest.raises(AssertionError, match="did not start: RuntimeError: out of luck"):
        LocalAgent(tmp_path, package=broken).connect()


def test_the_last_settings_are_replayed_after_a_restart(agent):
    agent.settings = {}
    agent.restart()
    assert agent.call("seen")["settings"] == ["first"]


def test_reports_outlive_it_until_they_are_acknowledged(agent):
    agent.acknowledging = False
    agent.call("report", bodies=[{"n": n, "age": 100} for n in range(200)])
    for _ in range(64):
        agent.next_report("note")
    agent.kill()
    agent.acknowledging = True
    agent.connect()
    reports = [agent.next_report("note") for _ in range(200)]
    assert [report["n"] for report in reports] == list(range(200))
    assert all(report["age"] > 100 for report in reports)
    wait_until(lambda: not os.listdir(f"{agent.folder}/spool/note"))


def test_what_is_from_another_boot_is_forgotten(agent):
    agent.acknowledging = False
    agent.call("report", bodies=["old"])
    agent.kill()
    os.unlink(f"{agent.folder}/boot")
    os.symlink("another", f"{agent.folder}/boot")
    agent.connect()
    assert not os.path.exists(f"{agent.folder}/spool")


def test_failures_cost_only_their_request(agent):
    with pytest.raises(Refused, match="no room") as refusal:
        agent.call("refuse")
    assert refusal.value.event == "CPUSET_ERROR"
    with pytest.raises(Refused, match="ZeroDivisionError"):
        agent.call("crash")
    with pytest.raises(Refused, match="no operation"):
        agent.call("fly")
    assert agent.call("seen")


def test_stuck_requests_and_an_idle_reader_hold_up_nothing(agent):
    stuck = [agent.request("echo") for _ in range(40)]
    flood = agent.request("flood")
    wait_until(lambda: agent.call("seen")["sent"] > 25)
    assert agent.call("seen")["sent"] < 30
    for request in (flood, *stuck):
        request.cancel()
    assert [request.result() for request in stuck] == ["over"] * 40


def test_its_log_is_bounded(agent):
    agent.call("log", lines=1000)
    assert LOG_LIMIT // 4 < len(agent.log()) < LOG_LIMIT + 8192


def test_a_command_gets_its_input_and_gives_its_status(agent):
    stdin = base64.b64encode(b"in\n" * 100_000).decode()
    result, output = run(
        agent, "wc -l; echo $A $CORRAL_NODE >&2; exit 3", stdin=stdin, environment={"A": "a"}
    )
    assert (result, output) == ({"exit_status": 3, "timed_out": False}, "100000\na n1\n")
    assert run(agent, "kill -TERM $$")[0]["exit_status"] == 143
    assert run(agent, ["no-such-program"])[0]["exit_status"] == 127


def test_a_time_out_kills_the_whole_group(agent, tmp_path):
    result, _ = run(agent, f"sleep 600 & echo $! >{tmp_path}/pid; sleep 600", timeout=1)
    assert result == {"exit_status": None, "timed_out": True}
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_daemon_that_a_command_starts_is_left_running(agent):
    result, output = run(agent, "sleep 600 & echo $!", timeout=300)
    assert result["exit_status"] == 0 and is_running(int(output))
    os.kill(int(output), signal.SIGKILL)


def test_cancelling_kills_a_command_but_a_lost_link_does_not(agent, tmp_path):
    cancelled = agent.request("run", command="echo $$; sleep 600", timeout=600)
    next(cancelled)
    cancelled.cancel()
    assert cancelled.result()["exit_status"] == 137

    script = f"echo; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo; touch {tmp_path}/done"
    next(agent.request("run", command=script, timeout=60))
    agent.connect()
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists)


def test_it_exits_once_its_folder_has_been_removed(tmp_path):
    hasty = other_version(tmp_path / "code", PUPPET + "LOST_CHECK_SECONDS = 0.05\n")
    with LocalAgent(tmp_path, package=hasty) as agent:
        pid = agent.pid
        shutil.rmtree(agent.folder)
        wait_until(lambda: not is_running(pid))
