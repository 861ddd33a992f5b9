"""Each fault is a context manager: broken inside, mended after."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from backend.agent.procfs import is_running
from backend.api.jobs import WatchJobs
from backend.api.server import ListEvents, ShowStatus, WatchSummary
from backend.api.wire import connect, request_frame
from tests.support.waiting import wait_until


def _kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@contextmanager
def kill_server(site, node):
    _kill(site.one(ShowStatus()).server_pid)
    yield
    site.corral.up()


@contextmanager
def kill_agent(site, node):
    node.kill_agent()
    yield


@contextmanager
def kill_postgresql(site, node):
    (lock,) = site.corral.home.database.rglob("postmaster.pid")
    postmaster = int(lock.read_text().split()[0])
    backends = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
    for pid in (postmaster, *map(int, backends)):
        _kill(pid)
    yield


@contextmanager
def kill_sshd(site, node):
    node.kill_sshd()
    yield
    node.start_sshd()


@contextmanager
def cut_link(site, node):
    node.cut()
    yield
    node.restore()


@contextmanager
def stall_link(site, node):
    node.stall()
    yield
    node.restore()


@contextmanager
def fill_database_disk(site, node):
    """The home is a size-capped tmpfs."""
    assert os.path.ismount(site.corral.home.path)
    ballast = site.corral.home.path / "ballast"
    subprocess.run(["dd", "if=/dev/zero", f"of={ballast}", "bs=1M"], capture_output=True)
    yield
    ballast.unlink()


@contextmanager
def fill_node_disk(site, node):
    """A node's /run is a size-capped tmpfs, and holds both the agent's and the jobs' folders."""
    node.run("dd if=/dev/zero of=/run/ballast bs=1M", check=False)
    yield
    node.run("rm /run/ballast")


@contextmanager
def stall_console(site, node):
    requests = [WatchJobs(finished=True, limit=500), WatchSummary(), ListEvents(limit=None, follow=True)] * 5
    with connect(site.corral.home) as link:
        link.sendall(b"".join(request_frame(number, request) for number, request in enumerate(requests, 1)))
        yield


OF_THE_SERVER = (kill_server, kill_postgresql, fill_database_disk, stall_console)
OF_A_NODE = (kill_agent, kill_sshd, cut_link, stall_link, fill_node_disk)
