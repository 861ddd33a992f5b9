"""Each fault is a context manager of the proving ground and a node: broken inside, mended after."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from backend.agent.package import Package
from backend.agent.procfs import is_running
from backend.api.jobs import WatchJobs
from backend.api.request import Outcome
from backend.api.server import ListEvents, ShowStatus, WatchSummary
from backend.api.wire import connect, request_frame
from backend.model.errors import CorralError
from tests.faults.checks import wait_for_live_graph
from tests.faults.ground import SETTLE_SECONDS
from tests.support.corral import ROOT
from tests.support.waiting import wait_until


def _kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@contextmanager
def kill_server(ground, node):
    _kill(ground.site.one(ShowStatus()).server_pid)
    yield
    ground.site.corral.up()


@contextmanager
def kill_agent(ground, node):
    node.kill_agent()
    yield


def _data_folder(site):
    (lock,) = site.corral.home.database.rglob("postmaster.pid")
    return lock.parent


def _kill_postgresql(data):
    postmaster = int((data / "postmaster.pid").read_text().split()[0])
    backends = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
    for pid in (postmaster, *map(int, backends)):
        _kill(pid)


@contextmanager
def kill_postgresql(ground, node):
    _kill_postgresql(_data_folder(ground.site))
    yield


@contextmanager
def keep_postgresql_down(ground, node):
    """Live graphs go on, and actions are refused clearly. Unless kept from it, the server restarts it."""
    site = ground.site
    data = _data_folder(site)
    hidden = (data / "pg_notify").rename(data / "hidden")
    try:
        _kill_postgresql(data)
        wait_until(lambda: site.one(ShowStatus()).database != "up")
        for action in (site.submit, lambda: site.attempt("suspend", ground.witness)):
            assert "the database is away" in (answer := _refusal(action)), answer
        wait_for_live_graph(ground, next(other for other in ground.nodes if other is not node), 2)
        assert site.one(ShowStatus()).database != "up"
        yield
    finally:
        hidden.rename(data / "pg_notify")


def _refusal(action):
    try:
        outcome = action()
    except CorralError as error:
        return str(error)
    assert isinstance(outcome, Outcome) and not outcome.ok, f"not refused: {outcome}"
    return outcome.message


@contextmanager
def upgrade(ground, node):
    """The server comes back from a copy of the code with another agent, which replaces every node's."""
    corral = ground.site.corral
    old = ground.site.one(ShowStatus()).agent_pids
    release = Path(tempfile.mkdtemp(dir=corral.folder))
    for package in ("backend", "console"):
        shutil.copytree(ROOT / package, release / package)
    with open(release / "backend/agent/main.py", "a") as main:
        main.write(f"# {release.name}\n")
    corral.down()
    corral.environment["PYTHONPATH"] = str(release)
    corral.up()

    def are_all_replaced():
        new = ground.site.one(ShowStatus()).agent_pids
        return all(new.get(name, pid) != pid for name, pid in old.items())

    wait_until(are_all_replaced, timeout=SETTLE_SECONDS, every=0.2)
    assert all(each.pids(Package(release / "backend/agent").digest) for each in ground.nodes)
    yield


@contextmanager
def kill_sshd(ground, node):
    node.kill_sshd()
    yield
    node.start_sshd()


@contextmanager
def cut_link(ground, node):
    node.cut()
    yield
    node.restore()


@contextmanager
def cut_link_until_suspected(ground, node):
    with cut_link(ground, node):
        wait_until(lambda: (row := ground.site.node(node.name)).state == "Suspected" and row.link_error)
        yield


@contextmanager
def stall_link(ground, node):
    node.stall()
    yield
    node.restore()


@contextmanager
def fill_database_disk(ground, node):
    """The home is a size-capped tmpfs."""
    assert os.path.ismount(ground.site.corral.home.path)
    ballast = ground.site.corral.home.path / "ballast"
    subprocess.run(["dd", "if=/dev/zero", f"of={ballast}", "bs=1M"], capture_output=True)
    yield
    ballast.unlink()


@contextmanager
def fill_node_disk(ground, node):
    """A node's /run is a size-capped tmpfs, and holds both the agent's and the jobs' folders."""
    node.run("dd if=/dev/zero of=/run/ballast bs=1M", check=False)
    yield
    node.run("rm /run/ballast")


@contextmanager
def stall_console(ground, node):
    requests = [WatchJobs(finished=True, limit=500), WatchSummary(), ListEvents(limit=None, follow=True)] * 5
    with connect(ground.site.corral.home) as link:
        link.sendall(b"".join(request_frame(number, request) for number, request in enumerate(requests, 1)))
        yield


# In the order in which two are dealt together: those that check something first need the server whole.
ALL = (
    upgrade,
    cut_link_until_suspected,
    keep_postgresql_down,
    kill_server,
    kill_postgresql,
    fill_database_disk,
    stall_console,
    kill_agent,
    kill_sshd,
    cut_link,
    stall_link,
    fill_node_disk,
)
OF_A_NODE = (cut_link_until_suspected, kill_agent, kill_sshd, cut_link, stall_link, fill_node_disk)
