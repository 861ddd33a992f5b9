"""Starting the server in the background, and stopping it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from backend.agent.procfs import is_running
from backend.api.client import Client
from backend.api.server import AGENTS_LEFT, ShowStatus, Shutdown, Status
from backend.api.wire import ServerAway
from backend.config.choices import NO_CHOICES, Choices
from backend.config.home import Home
from backend.config.load import load
from backend.model.errors import CorralError

START_SECONDS = 600  # a database's recovery or migration may be slow
STOP_SECONDS = 120
POLL_SECONDS = 0.02


def status_of(home: Home) -> Status | None:
    try:
        with Client(home) as client:
            return client.call(ShowStatus())
    except ServerAway:
        return None


def start_server(home: Home, config: Path | None, typed: Choices = NO_CHOICES) -> Status:
    """Returns once the server is ready. Where nothing was `typed`, the last start's choices hold."""
    choices = typed.or_recalled(home)
    load(config, choices)  # a wrong file must leave no trace
    home.create()
    home.logs.mkdir(mode=0o700, exist_ok=True)
    complaints = home.logs / "stderr.log"
    with complaints.open("ab") as stderr:
        earlier = stderr.tell()
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "console.cli", "serve", *typed.as_options()],
            env=_environment(home, config),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=stderr,
            stderr=stderr,
            start_new_session=True,
        )
    deadline = time.monotonic() + START_SECONDS
    while not (status := status_of(home)):
        if server.poll() is not None:
            raise CorralError(_why_it_ended(complaints, earlier, server.returncode))
        if time.monotonic() > deadline:
            raise CorralError(f"the server (pid {server.pid}) is still starting; see its log in {home.logs}")
        time.sleep(POLL_SECONDS)
    if status.server_pid == server.pid and status.nodes:  # a scheduler that never answered is not kept
        replace(choices, config=str(config) if config else None).remember(home)
    return status


def _environment(home: Home, config: Path | None) -> dict[str, str]:
    # A server that systemd did not start itself must not report to it, or log to its journal.
    dropped = ("CORRAL_CONFIG", "NOTIFY_SOCKET", "JOURNAL_STREAM", "INVOCATION_ID")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    return environment | {"CORRAL_HOME": str(home.path)} | ({"CORRAL_CONFIG": str(config)} if config else {})


def _why_it_ended(complaints: Path, offset: int, status: int) -> str:
    with complaints.open(errors="replace") as file:
        file.seek(offset)
        text = file.read().strip()
    _, found, cause = f"\n{text}".rpartition("\ncorral: ")
    if found:
        return cause
    last_line = text.rpartition("\n")[2] or f"exit status {status}"
    return f"the server did not start: {last_line}\nSee the logs in {complaints.parent}."


def stop_server(home: Home, everything: bool, tell: Callable[[str], None]) -> bool:
    """Returns once its process is gone; False if it was not running. Agents that are left are an error."""
    if not (status := status_of(home)):
        return False
    left = None
    with suppress(ServerAway), Client(home) as client:
        for line in client.stream(Shutdown(all=everything)):
            if line.startswith(AGENTS_LEFT):
                left = line
            else:
                tell(line)
    deadline = time.monotonic() + STOP_SECONDS
    while is_running(status.server_pid):
        if time.monotonic() > deadline:
            raise CorralError(f"the server (pid {status.server_pid}) has not stopped; see {home.logs}")
        time.sleep(POLL_SECONDS)
    if left:
        raise CorralError(f"{left}\nThe server is down; run `corral down --all` again once they answer.")
    return True


def stop_everything(home: Home, config: Path | None, tell: Callable[[str], None]) -> None:
    """Only a server knows the nodes and their jobs, so a stopped one is started for this."""
    if not status_of(home):
        start_server(home, config)
    stop_server(home, True, tell)
