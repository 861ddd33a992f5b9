"""What is sampled and how long it is kept."""

import re
from typing import Literal

from backend.config.values import Duration, Section, Size

DEFAULT_MAX_SIZE = 20 << 30
_SMALLEST_MAX_SIZE = 1 << 20


class History(Section, frozen=True, kw_only=True):
    full_resolution: Duration = Duration(24 * 3600)  # how long each second's CPU and memory are kept
    per_minute: Duration = Duration(30 * 24 * 3600)  # how long each minute's means and maxima are kept
    # Past this, the oldest samples go early. By default 20G, or a fifth of the embedded database's disk.
    max_size: Size | None = None

    def __post_init__(self) -> None:
        if self.max_size is not None and self.max_size < _SMALLEST_MAX_SIZE:
            raise ValueError("max_size must be at least 1M")
        if self.full_resolution > self.per_minute:
            raise ValueError("full_resolution must not be longer than per_minute")

    def seconds_kept_from(self, now: float) -> int:
        """The first minute whose seconds have not expired."""
        return int(now - self.full_resolution) // 60 * 60


class Sensor(Section, frozen=True, kw_only=True):
    """A program on each node that speaks oarmonitor's line protocol. It runs as the agent's user."""

    name: str  # starts the names of its metrics
    command: str  # given to the shell, with the job's id and cgroup as arguments
    per: Literal["job", "node"] = "job"  # one runs for each job on a node, or one for the node
    interval: Duration = Duration(10)
    timeout: Duration = Duration(10)  # for one answer

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,31}", self.name) or self.name == "net":
            raise ValueError('name must be a letter and up to 31 letters, digits, "_" or "-", and not "net"')
        if not self.command.strip():
            raise ValueError("command is empty")
        if self.interval < 1:
            raise ValueError("interval must be at least 1s")


class Prometheus(Section, frozen=True, kw_only=True):
    listen: str | None = None  # HOST:PORT on which to serve /metrics, without authentication

    def __post_init__(self) -> None:
        self.address()

    def address(self) -> tuple[str, int] | None:
        if self.listen is None:
            return None
        host, _, port = self.listen.strip().rpartition(":")
        if not host or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            raise ValueError('listen must be HOST:PORT, such as "127.0.0.1:9464"')
        return host.strip("[]"), int(port)
