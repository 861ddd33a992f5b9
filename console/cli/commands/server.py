"""Starting, stopping and saving the server."""

import time
from contextlib import suppress
from pathlib import Path

from backend.api.client import Client
from backend.api.server import ShowStatus, Status, WatchSummary
from backend.config.choices import Choices
from backend.config.home import Home
from backend.config.load import find, load
from backend.model.errors import CorralError, UsageError
from backend.model.units import count_of, format_duration
from console.cli.asking import call
from console.cli.command import JSON, Argument, Options, command, flag
from console.cli.lifecycle import start_server, status_of, stop_everything, stop_server
from console.cli.machine import show_json
from console.cli.terminal import complain, note, progress, say, show_fields
from console.cli.values import SCHEDULERS, count, one_of
lazy from backend.server import daemon
lazy from backend.store import backup as backups
lazy from backend.store.embedded import stop_abandoned

MAX_LOCAL_NODES = 256

_CLUSTER = (
    Argument("--local-nodes", metavar="N", read=count, help="N nodes on this machine, local1 to localN"),
    Argument("--attach", metavar="slurm|oar", read=one_of(SCHEDULERS), help="attach to this scheduler"),
)


def _typed_choices(options: Options) -> Choices:
    if options.local_nodes and options.attach:
        raise UsageError("--local-nodes and --attach exclude each other: a scheduler brings its own nodes")
    if (options.local_nodes or 0) > MAX_LOCAL_NODES:
        raise UsageError(f"--local-nodes: at most {MAX_LOCAL_NODES} nodes run on one machine")
    return Choices(local_nodes=options.local_nodes, attach=options.attach)


def _nodes_of(status: Status) -> str:
    return f"{status.nodes_connected:,} of {count_of(status.nodes, 'node')} connected"


@command(*_CLUSTER, JSON, examples=("corral up", "corral up --local-nodes 4", "corral up --attach slurm"))
def up(options: Options) -> None:
    """Start the server in the background, and return when it is ready.

    With no nodes configured, this machine is the one node `local`.
    The options are remembered: a later plain `corral up` starts the same cluster.
    """
    home, typed = Home.own(), _typed_choices(options)
    config = find(home, options.config)
    if status := status_of(home):
        other_file = options.config and status.config != str(config)
        other_nodes = typed.local_nodes not in (None, Choices.recall(home).local_nodes)
        if other_file or other_nodes or typed.attach not in (None, status.kind):
            raise CorralError("the server is running with other options; run `corral down` first")
        state = "already running"
    else:
        with progress("starting the server"):
            status = start_server(home, config, typed)
        state = "up"
    if options.json:
        show_json(status)
    else:
        attached = "" if status.kind == "native" else f"attached to {status.kind}, "
        say(f"corral is {state} (pid {status.server_pid}): {attached}{_nodes_of(status)}")
    with Client(home) as client:
        if banner := next(client.stream(WatchSummary())).banner:
            complain(f"{banner}\n`corral doctor` says more.")
    if status.nodes_connected < status.nodes:
        note("`corral doctor` says why a node is not connected.")


@command(
    flag("--all", help="also kill corral's own jobs, stop the agents and remove their cgroups"),
    examples=("corral down", "corral down --all"),
)
def down(options: Options) -> None:
    """Stop the server. Jobs go on, and stored data stays.

    With --all, the exit status is 1 if an agent could not be stopped.
    """
    home = Home.find()
    ours = home.path == Home.own().path and home.logs.exists()
    lines = []
    try:
        with progress("stopping the server") as shown:

            def tell(line: str) -> None:
                shown.text = line
                lines.append(line)

            if options.all and ours:
                stop_everything(home, find(home, options.config), tell)
                stopped = True
            elif not (stopped := stop_server(home, options.all, tell)) and ours:
                stop_abandoned(home)
    finally:
        for line in lines if options.all else ():
            say(line)
    say("corral is down" if stopped else "corral is not running")


@command(*_CLUSTER, examples=("corral serve", "corral serve --config /etc/corral/corral.toml"))
def serve(options: Options) -> None:
    """Run the server in the foreground. SIGHUP reloads the configuration; SIGTERM stops it."""
    home = Home.own()
    config, choices = find(home, options.config), _typed_choices(options).or_recalled(home)
    load(config, choices)
    with suppress(KeyboardInterrupt):
        daemon.serve(home, lambda: load(config or find(home), choices), config)


@command(JSON, examples=("corral status", "corral status --json | jq .server_pid"))
def status(options: Options) -> None:
    """Show the server's state. The exit status is 1 if it is not running."""
    server = call(ShowStatus())
    if options.json:
        return show_json(server)
    show_fields(
        [
            (
                "Server",
                f"up for {format_duration(round(time.time() - server.started))}, pid {server.server_pid}",
            ),
            ("Version", server.version),
            ("Cluster", f"{server.kind}, {_nodes_of(server)}"),
            ("Jobs", f"{server.jobs:,} unfinished"),
            ("Database", server.database),
            ("Home", server.home),
            ("Configuration", server.config or "none; the defaults hold"),
        ]
    )


@command(
    Argument("file", metavar="FILE", type=Path, help="where to save it"),
    examples=("corral backup corral.dump",),
)
def backup(options: Options) -> None:
    """Save the database to a file. The server may be running."""
    home = Home.own()
    with progress("saving the database"):
        result = backups.backup(load(find(home, options.config), Choices.recall(home)), home, options.file)
    say(result)


@command(
    Argument("file", metavar="FILE", type=Path, help="a file made by `corral backup`"),
    examples=("corral down && corral restore corral.dump && corral up",),
)
def restore(options: Options) -> None:
    """Replace the database with a backup. The server must be stopped."""
    home = Home.own()
    with progress("restoring the database"):
        result = backups.restore(load(find(home, options.config), Choices.recall(home)), home, options.file)
    say(result)
