"""Tries `corral demo` in a real terminal."""

import os
import tempfile
from pathlib import Path

from backend.agent.procfs import is_running
from backend.api.client import Client
from backend.api.health import HealNodes
from backend.api.jobs import ListJobs, ListProcesses
from backend.api.nodes import ListNodes
from backend.api.server import ShowStatus
from backend.config.home import Home
from tests.support.leftovers import cgroups_of, processes_of
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


def try_the_demo(program, leave, environment=None):
    """Checks what the demonstration promises, and that nothing is left after `leave(terminal)`."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        scratch.chmod(0o1777)
        variables = {"TMPDIR": scratch, "HOME": scratch} | (environment or {})
        with Terminal([*program, "demo"], size=(160, 45), env=variables, cwd="/") as terminal:
            terminal.wait_for("training", timeout=120)
            (home,) = scratch.glob("corral-demo-*")
            with Client(Home(home)) as client:
                pids = _check_cluster(client)
            cgroups = {folder for pid in pids for folder in cgroups_of(pid)} - cgroups_of(os.getpid())
            leave(terminal)
            terminal.wait_for_exit()
            assert "Traceback" not in terminal.screen()
        wait_until(lambda: not home.exists() and not processes_of(scratch))
        assert list(scratch.iterdir()) == []
        assert not any(map(is_running, pids))
        assert not any(folder.exists() for folder in cgroups)


def _check_cluster(client):
    def jobs():
        return {job.name: job for page in client.stream(ListJobs()) for job in page}

    def states():
        return [node.state for node in client.call(ListNodes())]

    assert states() == ["Alive", "Alive", "Alive", "Suspected"]
    assert jobs()["assembly"].state == "Waiting"
    assert client.call(HealNodes(nodes="n4")).kind == "healed"
    assert states() == ["Alive"] * 4
    wait_until(lambda: [job.state for job in jobs().values()] == ["Running"] * 6)
    wait_until(lambda: all((job.mem or 0) > 5 << 20 for job in jobs().values()), every=0.2)

    def processes(job):
        return client.call(ListProcesses(id=job.id)).processes

    wait_until(lambda: {process.node for process in processes(jobs()["climate"])} == {"n2", "n3"})
    status = client.call(ShowStatus())
    pids = [process.pid for job in jobs().values() for process in processes(job)]
    return [status.server_pid, *status.agent_pids.values(), *pids]


def quit_with_q(terminal):
    terminal.press("q")
