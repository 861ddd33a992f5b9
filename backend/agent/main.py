"""The resident process: puts the parts together, and takes connections from launchers."""

from __future__ import annotations

import fcntl
import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from .bootstrap import ACCEPTED, LOCK, Failure, own_folder
from .checks import Checks
from .commands import serve_commands
from .foreign import Foreign
from .jobs.service import Jobs
from .log import log
from .output import Outputs
from .runtime import Agent
from .sampler import Sampler
from .systemd import Unit

LOST_CHECK_SECONDS = 20


def add_parts(agent: Agent) -> None:
    serve_commands(agent)
    Outputs(agent)
    sampler = Sampler(agent)
    foreign = Foreign(agent, sampler)
    jobs = Jobs(agent, sampler)
    Checks(agent, [jobs.pids, foreign.pids], jobs.leftovers)


def main() -> None:
    setup = json.load(sys.stdin)
    _settle_in()
    folder_fd = os.open(setup["folder"], os.O_RDONLY)
    fcntl.flock(folder_fd, fcntl.LOCK_SH)  # tells systemd-tmpfiles to leave the folder alone
    lock = os.open(LOCK, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=folder_fd)
    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by what the agent forks

    agent = Agent(setup["cluster"], setup["node"], setup["folder"], setup["state"], setup["local"])
    try:
        own_folder(agent.state, 0o700)
    except (Failure, OSError) as error:
        agent.warnings.append(f"the agent has no folder that outlives a reboot: {error}")
    unit = Unit(agent)
    if setup["systemd"]:
        unit.enter()
    add_parts(agent)
    listener = socket.socket(fileno=setup["listener"])
    listener.set_inheritable(False)
    agent.loop.watch(listener.fileno(), lambda: _admit(agent, listener, setup["digest"]))
    _retire_once_lost(agent, lock)
    _get_ahead_of_jobs()
    log(f"started as pid {os.getpid()}, version {setup['digest']}")
    agent.run()
    if agent.stopped_for_good:
        _remove_folders(agent)
        unit.leave()
    os._exit(0)  # workers may be stuck


def _settle_in() -> None:
    """Sheds what it inherited from whoever started it, so that jobs do not inherit that in turn."""
    os.environ.pop("MALLOC_ARENA_MAX", None)
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) not in (signal.SIG_DFL, None):
            signal.signal(number, signal.SIG_DFL)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    sys.setswitchinterval(0.001)


def _get_ahead_of_jobs() -> None:
    """Keeps heartbeats on time on a loaded node. Threads and children start at the usual priority."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
        os.setpriority(os.PRIO_PROCESS, 0, -10)


def _retire_once_lost(agent: Agent, lock: int) -> None:
    """Once its folder has been removed, no launcher can find it, and the next one starts another."""
    if os.fstat(lock).st_nlink:
        agent.loop.call_later(LOST_CHECK_SECONDS, _retire_once_lost, agent, lock)
    else:
        agent.retire()


def _admit(agent: Agent, listener: socket.socket, digest: str) -> None:
    """Only the agent's own user can reach the socket: its folder is private."""
    launcher, _ = listener.accept()
    with launcher:
        launcher.settimeout(1)
        wanted, fds, _, _ = socket.recv_fds(launcher, 256, 2)
        try:
            if len(fds) == 2 and wanted.decode() == digest:
                launcher.send(ACCEPTED)  # fails if the launcher has given up meanwhile
                agent.attach((fds.pop(0), fds.pop(), launcher.detach()))
            elif len(fds) == 2:
                log(f"making way for version {wanted.decode()}")
                agent.loop.unwatch(listener.fileno())
                agent.retire()
        finally:
            for fd in fds:
                os.close(fd)


def _remove_folders(agent: Agent) -> None:
    import shutil

    for folder in (agent.state, agent.folder):
        shutil.rmtree(folder, ignore_errors=True)
        if not agent.local:
            with suppress(OSError):  # other agents may share it
                os.rmdir(os.path.dirname(folder))
