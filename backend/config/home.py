"""The folder that holds one server's socket, logs, database and configuration."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SITE_HOME = Path("/var/lib/corral")


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.socket = self.path / "corral.sock"
        self.lock = self.path / "server.lock"
        self.config_file = self.path / "corral.toml"
        self.logs = self.path / "logs"
        self.database = self.path / "database"
        self.known_hosts = self.path / "known_hosts"
        self.agents = self.path / "agents"

    @classmethod
    def own(cls) -> Home:
        """Where this user's own server lives."""
        if chosen := os.environ.get("CORRAL_HOME"):
            return cls(chosen)
        if os.geteuid() == 0:
            return cls(SITE_HOME)
        return cls(Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "corral")

    @classmethod
    def find(cls) -> Home:
        """The home to talk to: the site's, for a user who runs no server of their own."""
        own, site = cls.own(), cls(SITE_HOME)
        if os.environ.get("CORRAL_HOME") or os.path.exists(own.socket) or os.path.exists(own.config_file):
            return own
        return site if os.path.exists(site.path) else own

    def create(self) -> None:
        """Others must pass through a new home to reach the socket; what is inside guards itself."""
        if not self.path.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.chmod(0o755)

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the socket, whose real path may be over the kernel's 107 bytes."""
        folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)
