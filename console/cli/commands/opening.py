"""Opening the console: here, on a head node, or on the demonstration cluster."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from backend import __version__
from backend.api.wire import ServerAway, connect
from backend.config.home import Home
from backend.model.errors import UsageError
from console.cli.command import Argument, Options, command, flag
from console.cli.terminal import progress
lazy from backend.config.load import find
lazy from console import app
lazy from console.cli.lifecycle import start_server
lazy from console.demo.cluster import GREETING, demo_cluster


def _need_a_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("the console needs a terminal; in a script, use the commands in `corral --help`")


@command(
    flag("--read-only", help="offer no action that changes anything"),
    Argument("--host", metavar="HEAD", help="show the cluster of this head node, reached with ssh"),
    Argument("-V", "--version", action="version", version=f"corral {__version__}"),
)
def open_console(options: Options) -> int:
    """Open the console. With no configuration and no server, start the embedded default first."""
    _need_a_terminal()
    home = Home.find()
    greeting = None if options.host else _ensure_server(home, options.config)
    return app.run(home, read_only=options.read_only, host=options.host, greeting=greeting)


def _ensure_server(home: Home, named_config: str | None) -> str | None:
    try:
        connect(home).close()
        return None
    except ServerAway:
        if home.path != Home.own().path or find(home, named_config):
            raise
    with progress("starting the server"):
        start_server(home, None)
    return "Started a server on this machine. It goes on after you quit; `corral down` stops it."


@command(examples=("corral demo",))
def demo(options: Options) -> int:
    """Open the console on a throwaway cluster of four local nodes, with real sample jobs.

    One node fails a check, and healing repairs it. Quitting leaves nothing behind.
    """
    _need_a_terminal()
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with demo_cluster() as home:
        return app.run(home, greeting=GREETING)


@command()
def relay(options: Options) -> None:
    """Join stdin and stdout to the server's socket. `corral --host` runs this on the head node."""
    server = connect(Home.find())

    def send() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with suppress(ConnectionResetError):
        while data := server.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
