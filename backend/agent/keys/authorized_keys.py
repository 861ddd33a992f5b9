"""Adds or removes a job's line in a user's authorized_keys. A program of its own, run as that user.

The file is only ever appended to, or overwritten where corral's own lines are. So no crash, and no edit by
anybody else at the same time, can cost another line; and its owner, mode, links and labels stay as they are.
A removed line becomes a comment, which is cut off at the file's end and reused elsewhere.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

VACANT = b"# unused by corral"
MAX_SIZE = 16 << 20


def tag(cluster: str, job: str, node: str) -> str:
    """A line's comment. In a shared home, `node` is whichever added it first."""
    return f"corral-job:{cluster}:{job}:{node}"


def add(path: str, line: bytes, is_stale: Callable[[bytes], bool]) -> None:
    """Does nothing if the key is there, as it is for all nodes but one in a shared home."""
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path), 0o700)
    with _locked(path, os.O_CREAT) as fd:
        _vacate(fd, is_stale)
        lines = _lines(fd)
        if any(_key_of(line) in text for _, text in lines):
            return
        for offset, text in lines:
            if _is_vacant(text) and len(text) > len(line):
                padded = line.ljust(len(text) - 1)
                os.pwrite(fd, padded[1:], offset + 1)
                os.fsync(fd)  # a comment until it is whole
                os.pwrite(fd, padded[:1], offset)
                return
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        addition = (b"\n" if lines and not lines[-1][1].endswith(b"\n") else b"") + line + b"\n"
        if (written := os.write(fd, addition)) < len(addition):
            os.ftruncate(fd, os.lseek(fd, 0, os.SEEK_CUR) - written)
            raise OSError(0, "No space left")


def remove(path: str, is_stale: Callable[[bytes], bool]) -> None:
    with suppress(FileNotFoundError), _locked(path, 0) as fd:
        _vacate(fd, is_stale)
        lines = _lines(fd)
        if lines and _is_vacant(lines[-1][1]) and _have_it_alone(fd):
            size = max((offset + len(text) for offset, text in _lines(fd) if not _is_vacant(text)), default=0)
            os.ftruncate(fd, size)
            nobody_waits = fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_WRLCK
            if not size and nobody_waits and not os.path.islink(path):
                os.unlink(path)


def stale_test(cluster: str, node: str, live: list[str], key: str | None) -> Callable[[bytes], bool]:
    """Picks the line with that key, and those that this node added for jobs that it no longer has."""

    def is_stale(text: bytes) -> bool:
        comment = text.rstrip().rpartition(b" ")[2].decode(errors="replace")
        job = [*comment.split(":"), "", ""][2]
        if not (text.startswith(b"restrict,") and comment.startswith(tag(cluster, job, ""))):
            return False
        return (comment == tag(cluster, job, node) and job not in live) or (
            key is not None and key.encode() in text
        )

    return is_stale


def _key_of(line: bytes) -> bytes:
    return line.split()[-2]


def _is_vacant(text: bytes) -> bool:
    return text.endswith(b"\n") and text.rstrip() == VACANT


def _lines(fd: int) -> list[tuple[int, bytes]]:
    found, offset = [], 0
    for text in os.pread(fd, MAX_SIZE, 0).splitlines(keepends=True):
        found.append((offset, text))
        offset += len(text)
    return found


def _vacate(fd: int, is_stale: Callable[[bytes], bool]) -> None:
    for offset, text in _lines(fd):
        if is_stale(text):
            os.pwrite(fd, b"#", offset)  # first, so that the key never stands without its restrictions
            os.pwrite(fd, VACANT.ljust(len(text.rstrip(b"\r\n"))), offset)


def _have_it_alone(fd: int) -> bool:
    """A lease is given only if nobody else has the file open, and holds off whoever opens it next."""
    for _ in range(3):
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return True
        time.sleep(0.002)
    return False


@contextmanager
def _locked(path: str, flags: int) -> Iterator[int]:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_NOCTTY | flags, 0o600)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode) or os.fstat(fd).st_size > MAX_SIZE:
                raise OSError(0, "Not an ordinary file")
            fcntl.lockf(fd, fcntl.LOCK_EX)
            if os.fstat(fd).st_nlink:  # else it was removed or replaced during the wait
                yield fd
                return
        finally:
            os.close(fd)


def main() -> None:
    edit = json.load(sys.stdin)
    if os.geteuid() != edit["uid"]:
        os.setgroups(edit["groups"])
        os.setgid(edit["gid"])
        os.setuid(edit["uid"])
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # somebody is waiting for the lease
    is_stale = stale_test(edit["cluster"], edit["node"], edit["live"], edit["remove"])
    try:
        if edit["add"]:
            add(edit["path"], edit["add"].encode(), is_stale)
        else:
            remove(edit["path"], is_stale)
    except OSError as error:
        sys.exit(f"{edit['path']}: {error.strerror}")


if __name__ == "__main__":
    main()
