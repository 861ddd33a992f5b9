"""The server as a process: its lock, log, signals, and what it tells systemd."""

import asyncio
import fcntl
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from backend import __version__
from backend.config.home import Home
from backend.config.schema import Config
from backend.model.errors import CorralError
from backend.model.text import printable
from backend.server.assembly import Server
from backend.store.database import Database
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

LOG_BYTES = 10 << 20
OLD_LOGS = 5


def serve(home: Home, load_config: Callable[[], Config], config_path: Path | None) -> None:
    """Runs until it is told to stop. Jobs and agents go on without it."""
    config = load_config()
    home.create()
    with _only_server_of(home):
        _start_logging(home)
        try:
            asyncio.run(_serve(home, config, load_config, config_path))
        except CorralError as error:
            log.error("%s", error)
            raise
        log.info("stopped")


async def _serve(
    home: Home, config: Config, load_config: Callable[[], Config], config_path: Path | None
) -> None:
    loop, stopping, reloading = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, reloading.set)

    async def live() -> None:
        await server.start()
        gc.freeze()  # full collections would stall the loop for as long as the record is large
        gc.set_threshold(20_000, 20, 100)
        log.info("corral %s is ready (pid %d)", __version__, os.getpid())
        while True:
            _tell_systemd("READY=1")
            await reloading.wait()
            reloading.clear()
            _tell_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            await server.reload(load_config)

    async with AsyncExitStack() as stack:
        database = await Database.open(config.database, home)
        stack.push_async_callback(database.close)
        ledger = await Ledger.open(database)
        stack.push_async_callback(ledger.close)
        server = Server(config, config_path, home, ledger, stopping.set)
        stack.push_async_callback(server.close)
        server.keep_running(live())
        await stopping.wait()
        _tell_systemd("STOPPING=1")
        if server.failure:
            raise server.failure


@contextmanager
def _only_server_of(home: Home) -> Iterator[None]:
    with open(os.open(home.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CorralError(f"a server is already running in {home.path}: see `corral status`") from None
        yield


class _OneLine(logging.Formatter):
    """Nodes and jobs supply parts of messages, which must not forge lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _start_logging(home: Home) -> None:
    home.logs.mkdir(mode=0o700, exist_ok=True)
    handlers: list[logging.Handler] = [
        RotatingFileHandler(
            home.logs / "server.log", maxBytes=LOG_BYTES, backupCount=OLD_LOGS, encoding="utf-8"
        )
    ]
    if sys.stderr.isatty() or "JOURNAL_STREAM" in os.environ:
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("backend").setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full disk must not fill stderr as well


def _tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)
