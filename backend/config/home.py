"""The folder that holds one server's socket, logs, database and configuration."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
lazy from pathlib import Path

SITE_HOME = "/var/lib/corral"
SOCKET = "corral.sock"
CONFIG_FILE = "corral.toml"


def _inside(name: str) -> cached_property[Path]:
    return cached_property(lambda home: home.path / name)


class Home:
    """Finding it and reaching its socket need no `Path`, whose import is a tenth of a command's time."""

    socket = _inside(SOCKET)
    lock = _inside("server.lock")
    config_file = _inside(CONFIG_FILE)
    logs = _inside("logs")
    database = _inside("database")
    known_hosts = _inside("known_hosts")
    agents = _inside("agents")

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = os.path.expanduser(path)
        self._folder = folder if os.path.isabs(folder) else os.path.join(os.getcwd(), folder)

    @cached_property
    def path(self) -> Path:
        return Path(self._folder)

    @classmethod
    def own(cls) -> Home:
        """Where this user's own server lives."""
        if chosen := os.environ.get("CORRAL_HOME"):
            return cls(chosen)
        if os.geteuid() == 0:
            return cls(SITE_HOME)
        return cls(os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "corral"))

    @classmethod
    def find(cls) -> Home:
        """The home to talk to: the site's, for a user who runs no server of their own."""
        own = cls.own()
        in_use = any(os.path.exists(f"{own._folder}/{name}") for name in (SOCKET, CONFIG_FILE))
        if os.environ.get("CORRAL_HOME") or in_use:
            return own
        return cls(SITE_HOME) if os.path.exists(SITE_HOME) else own

    def create(self) -> None:
        """Others must pass through a new home to reach the socket; what is inside guards itself."""
        if not self.path.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o755)

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the socket, whose real path may be over the kernel's 107 bytes."""
        folder = os.open(self._folder, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{SOCKET}"
        finally:
            os.close(folder)
