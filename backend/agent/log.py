"""The agent's log: its standard error, which the launcher points at a file."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

LOG_LIMIT = 1 << 20


def log(message: str) -> None:
    """Never raises: a full disk must not stop the agent."""
    line = f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {message.rstrip()[-8000:]}\n"
    with suppress(OSError):
        _trim()
        os.write(2, line.encode(errors="backslashreplace"))


def log_exception(context: str) -> None:
    import traceback  # large, and rarely needed

    log(f"{context}: {traceback.format_exc()}")


def describe_exception() -> str:
    error = sys.exc_info()[1]
    return f"{type(error).__name__}: {error}"


def _trim() -> None:
    """Keeps the newer half, in place, because helper processes share the descriptor."""
    size = os.fstat(2).st_size
    if size > LOG_LIMIT:
        recent = os.pread(2, LOG_LIMIT // 2, size - LOG_LIMIT // 2)
        os.ftruncate(2, 0)
        os.write(2, recent.partition(b"\n")[2])
