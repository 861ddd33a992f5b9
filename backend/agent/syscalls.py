"""System calls that a Python may not wrap: 3.9 lacks eventfd, and conda's builds lack the other two.

ctypes costs memory, so it is loaded only when it is needed.
"""

from __future__ import annotations

import os
import signal
from functools import cache
from typing import Any

_MFD_CLOEXEC = 1
_PIDFD_SEND_SIGNAL = 424  # on every architecture but Alpha and MIPS


def eventfd() -> int:
    flags = os.O_CLOEXEC | os.O_NONBLOCK
    return os.eventfd(0, flags) if hasattr(os, "eventfd") else libc("eventfd", 0, flags)


def memory_file(name: str) -> int:
    """The descriptor of a file that is on no disk."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def signal_handle(handle: int, number: int) -> None:
    """Signals the process whose folder in /proc is open as `handle`."""
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(handle, number)
    else:
        libc("syscall", _PIDFD_SEND_SIGNAL, handle, number, None, 0)


def libc(function: str, *arguments: object) -> int:
    import ctypes

    result: int = getattr(c_library(), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def c_library() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
