"""Runs in the VM lab, whose PID 1 is a real systemd: `python -m tests.fleet.under_systemd root|user`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from backend.agent.procfs import is_running
from tests.containment.node import MIB, UNTIL_RELEASED, Node, allowed_cpus
from tests.fleet.parts import other_version
from tests.support.waiting import wait_until

USER = 4242
LOGIND = "[Login]\nKillUserProcesses=yes\nUserStopDelaySec=0\n"


def sh(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def as_root():
    """The agent is started from a unit, as a server's local agent is; the unit is then stopped."""
    stay = 'sleep 600 <&- >&- & exec "$@"'

    def end_origin():
        sh("systemctl stop server.scope && systemctl daemon-reload && systemctl daemon-reexec")

    return 0, ["systemd-run", "--quiet", "--scope", "--unit=server", "sh", "-c", stay, "sh"], end_origin


def as_user():
    """The agent is started from a login, whose processes logind kills at logout."""
    Path("/etc/systemd/logind.conf").write_text(LOGIND)
    sh(f"useradd -m -u {USER} alice && systemctl restart systemd-logind")

    def end_origin():
        wait_until(lambda: not sh("loginctl list-sessions --no-legend"), "the logout")
        sh("systemctl daemon-reload")
        sh(f"setpriv --reuid {USER} env XDG_RUNTIME_DIR=/run/user/{USER} systemctl --user daemon-reload")

    return USER, ["runuser", "-l", "alice", "-c", 'exec "$0" "$@"', "--"], end_origin


def main(who):
    assert os.path.exists("/run/systemd/system/vm-lab.service"), "this adds a user and reloads systemd"
    uid, prefix, end_origin = {"root": as_root, "user": as_user}[who]()
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    (folder / "agents" / "state").mkdir(parents=True)
    os.chown(folder / "agents" / "state", uid, -1)
    options = {"systemd": True, "prefix": prefix, "python": os.path.realpath(sys.executable)}
    with Node(folder, popen={**options, "package": other_version(folder / "old", "")}) as node:
        facts = node.agent.answer["agent"]
        unit = facts["delegated"]
        assert node.driver == "cgroup2" and not facts["warnings"], (node.hardware, facts)
        assert unit.endswith(f"corral-agent-{node.agent.cluster}-n1.scope") and ("/user@" in unit) == bool(
            uid
        )
        job = node.run(f"echo $$; {UNTIL_RELEASED}; exit 7", uid=uid, cpus=[1], mem=64 * MIB)
        idle = node.job(uid=uid).prepare()
        (pid,) = job.printed_pids(1)
        placed = Path(f"/proc/{pid}/cgroup").read_text()
        assert placed.startswith(f"0::{unit}/")
        job.call("freeze")

        def assert_undisturbed(by):
            assert is_running(pid) and job.frozen_in_kernel([pid]) and allowed_cpus(pid) == [1], by
            assert Path(f"/proc/{pid}/cgroup").read_text() == placed and idle.cgroup("").is_dir(), by
            assert int((job.cgroup("") / "memory.max").read_text()) < 128 * MIB, by
            print("undisturbed by", by, flush=True)

        end_origin()
        assert node.agent.pid == facts["pid"]
        assert_undisturbed("the end of what started the agent, and reloads")
        node.agent.kill()
        assert_undisturbed("the agent's death")
        for version in (node.agent.package, other_version(folder / "new", "# newer\n")):
            node.agent.package, old = version, node.agent.pid
            assert node.agent.connect()["agent"]["delegated"] == unit and node.agent.pid != old
            assert Path(f"/proc/{node.agent.pid}/cgroup").read_text() == f"0::{unit}/agent\n"
            end_origin()
            assert_undisturbed("a new agent")
        job.call("thaw")
        job.release()
        assert job.report()["exit_status"] == 7
        node.tidy()
    wait_until(lambda: not os.path.exists(f"/sys/fs/cgroup{unit}"), "the unit to go")
    wait_until(lambda: not os.path.exists("/var/lib/systemd/linger/alice"), "lingering to end")
    print("nothing is left")


if __name__ == "__main__":
    main(sys.argv[1])
