"""The installed command in a real terminal, on real sshd nodes and PostgreSQL."""

import os
import re
import shlex
import shutil
import signal
import termios
from pathlib import Path

import pytest

from backend.agent.procfs import is_running
from tests.support.corral import THIS_CHECKOUT, Corral
from tests.support.sshd import SshNodes, needs_sshd
from tests.support.terminal import Terminal, needs_tmux
from tests.support.users import ANA
from tests.support.waiting import wait_until

pytestmark = needs_tmux


def console_of(corral, *options, **variables):
    environment = {"CORRAL_HOME": corral.home.path, "XDG_CONFIG_HOME": corral.work, **variables}
    return Terminal([*corral.program, *options], (120, 36), environment, corral.work)


class Confined:
    """A job's process, as the kernel's own files show it."""

    def __init__(self, node, pid):
        self.pid = pid
        self.unified = "freezer" not in node.cgroups
        self.freezer, self.memory = (self._job_cgroup(node, name) for name in ("freezer", "memory"))

    def _job_cgroup(self, node, controller):
        """The cgroup that holds the process, and those above it within the node's own."""
        root = node.cgroups["" if self.unified else controller]
        (leaf,) = (
            path.parent for path in root.rglob("cgroup.procs") if str(self.pid) in path.read_text().split()
        )
        return [leaf, *(path for path in leaf.parents if root in path.parents)]

    def frozen(self):
        if self.unified:
            return "frozen 1" in (self.freezer[0] / "cgroup.events").read_text()
        return (self.freezer[0] / "freezer.state").read_text() == "FROZEN\n"

    def memory_limits(self):
        files = (path / ("memory.max" if self.unified else "memory.limit_in_bytes") for path in self.memory)
        return [file.read_text().strip() for file in files if file.exists()]


@needs_sshd
def test_a_job_is_confined_frozen_thawed_and_removed_by_keys():
    with SshNodes(2) as nodes, Corral(nodes.config()) as corral:
        corral.up()
        for node in nodes:
            corral.wait_for_node(node.name, "Alive")
        if any(node["containment"] == "processes" for node in corral.json("nodes")):
            pytest.skip("needs cgroups that the nodes may use")
        with console_of(corral) as terminal:
            terminal.wait_for("No jobs.")
            terminal.type("Rexec sleep 7001\tspread\t1\t64M\t\t2\r")
            terminal.wait_for(re.compile(r"spread.*● Running +n\[1-2\]"))
            (job,) = (row["id"] for row in corral.json("jobs"))
            terminal.type("Xexec sleep 7001\t\tn2\r")
            pids = {node: wait_until(lambda node=node: sleeper(node)) for node in nodes}
            confined = [Confined(node, pid) for node, pid in pids.items()]
            for process in confined:
                assert len(os.sched_getaffinity(process.pid)) == 1
                assert str(64 << 20) in process.memory_limits()
                assert not process.frozen()

            terminal.press("s")
            terminal.wait_for(re.compile("spread.*‖ Suspended"))
            assert all(process.frozen() for process in confined)

            terminal.press("r")
            terminal.wait_for(re.compile("spread.*● Running"))
            assert not any(process.frozen() for process in confined)

            terminal.press("x")
            terminal.wait_for(f"Kill job {job}?")
            terminal.press("y")
            terminal.wait_for("No jobs.")
            for process in confined:
                assert not Path(f"/proc/{process.pid}").exists()
                assert not process.freezer[0].exists() and not process.memory[0].exists()

            terminal.press("q")
            assert terminal.wait_for_exit() == 0
        corral.down()
        corral.up()
        stored = [event["type"] for event in corral.events("--job", job)]
        assert {"HOLD_RUNNING_JOB", "RESUME_JOB", "FRAG_JOB_REQUEST"} <= set(stored)


def sleeper(node):
    return next(
        (pid for pid in node.pids("sleep 7001") if Path(f"/proc/{pid}/comm").read_text() == "sleep\n"), None
    )


@needs_sshd
def test_an_unknown_host_key_is_trusted_from_the_console():
    with (
        SshNodes(1, trusted=False) as nodes,
        Corral(nodes.config()) as corral,
        console_of(corral.up()) as terminal,
    ):
        terminal.press("3")
        terminal.wait_for(re.compile("n1.*Suspected"))
        terminal.press("t", "y")
        terminal.wait_for("SHA256:")
        terminal.wait_for(re.compile("n1.*● Alive"))


@needs_sshd
def test_host_lets_ssh_prompt_first_and_reconnects_without_a_prompt(corral):
    corral.up()
    corral.run("--name", "faraway", "--hold", "--", "true")
    with SshNodes(1, trusted=False) as nodes, Corral() as laptop:
        there = f'CORRAL_HOME={corral.home.path} exec {shlex.join(THIS_CHECKOUT)} "$@"'
        write_script(nodes.folder / "corral", there)
        (nodes.home("root") / ".bashrc").write_text(f"PATH={nodes.folder}:$PATH\nprintf '{{welcome'\n")
        write_script(laptop.work / "ssh", f'exec {shutil.which("ssh")} -F {nodes.ssh_config} "$@"')
        nodes.ssh_config.write_text(nodes.ssh_config.read_text().replace("BatchMode yes", ""))
        with console_of(laptop, "--host", "n1", PATH=f"{laptop.work}:{os.environ['PATH']}") as terminal:
            terminal.wait_for("Are you sure you want to continue connecting")
            terminal.type("yes\r")
            terminal.wait_for(re.compile("root@n1.*faraway", re.DOTALL))
            corral.down()
            terminal.wait_for("Server away")
            corral.up()
            terminal.wait_until_gone("Server away")
            terminal.press("x", "y")
            terminal.wait_for("No jobs.")
            terminal.press("q")
            assert terminal.wait_for_exit() == 0
        wait_until(lambda: not nodes["n1"].pids("sshd: root"), "the ssh connection to close")


def write_script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def test_an_ordinary_user_sees_the_cluster_but_not_an_admins_keys_or_anothers_output(cluster, installed):
    cluster.start("--name", "private", "--", "sh", "-c", "echo classified; sleep 600")
    cluster.run("--name", "own", "--hold", "--", "true", user=ANA, program=[installed])
    command = ["setpriv", "--reuid", ANA, "--regid", ANA, "--clear-groups", installed]
    with Terminal(command, (120, 36), {"CORRAL_HOME": cluster.home.path}, cluster.work) as terminal:
        terminal.wait_for(re.compile("private.*own.*enter open", re.DOTALL))
        assert "x kill" not in terminal.screen()
        terminal.press("j")
        terminal.wait_for("x kill")
        assert "s suspend" not in terminal.screen()
        terminal.press("k", "Enter")
        terminal.wait_for(re.compile(r"Job \d+  private.* sleep ", re.DOTALL))
        terminal.wait_until_gone("Loading…")
        assert "classified" not in terminal.screen()
        terminal.press("3")
        terminal.wait_for("NODE↑")
        assert "heal" not in terminal.screen()


def test_a_bad_key_file_is_one_plain_error(cluster):
    (cluster.work / "corral").mkdir()
    (cluster.work / "corral/console.toml").write_text('[keys]\njob-kil = "x"\n')
    with console_of(cluster) as terminal:
        terminal.wait_for("keys.job-kil is no action")
        assert terminal.wait_for_exit() == 2
        assert "Traceback" not in terminal.screen()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_a_console_whose_terminal_takes_no_output(corral, number):
    with console_of(corral.up()) as console:
        console.wait_for("local")
        pid = console.pid
        device = os.open(f"/proc/{pid}/fd/1", os.O_WRONLY | os.O_NOCTTY)
        termios.tcflow(device, termios.TCOOFF)
        os.close(device)
        os.kill(pid, number)
        wait_until(lambda: not is_running(pid))
