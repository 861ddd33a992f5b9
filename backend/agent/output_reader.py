"""Reads jobs' output with one user's rights, in a process of its own that a stuck mount may keep.

Run as a script with a uid and a gid (empty for the account's own). It takes one request a line, as JSON, and
answers each with one line. Every answer takes bounded time and memory, whatever the size of the file.
"""

from __future__ import annotations

import binascii
import json
import os
import pwd
import re
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

BLOCK = 1 << 20
LONGEST_LINE = 1 << 16  # the start or end of a longer one is not looked for
SEARCH_SECONDS = 0.1
NO_GROUP = 65534


def become(uid: int, gid: int | None) -> None:
    if uid == os.geteuid():
        return
    try:
        account = pwd.getpwuid(uid)
        gid = account.pw_gid if gid is None else gid
        groups = os.getgrouplist(account.pw_name, gid)
    except KeyError:
        gid, groups = NO_GROUP if gid is None else gid, []
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def open_regular(path: str) -> int:
    """Looks before it opens: opening a FIFO blocks, and opening a device can set it going."""
    found = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise OSError(0, "it is not a regular file")
        return os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(found)


def read(file: int, size: int, offset: int, length: int) -> dict[str, Any]:
    offset = max(0, size + offset) if offset < 0 else min(offset, size)
    length = min(length, BLOCK, size - offset)
    data = os.pread(file, length, offset) if length > 0 else b""
    return {"offset": offset, "data": binascii.b2a_base64(data, newline=False).decode()}


def finder(text: str, backwards: bool) -> Callable[[bytes], int]:
    if text.isascii():
        needle = text.lower().encode()
        return lambda data: data.lower().rfind(needle) if backwards else data.lower().find(needle)
    cases = ({form.encode().lower() for form in (c, c.lower(), c.upper())} for c in text)
    body = b"".join(b"(?:%s)" % b"|".join(map(re.escape, forms)) for forms in cases)
    pattern = re.compile(b"(?s:.*)(%s)" % body if backwards else b"(%s)" % body)
    look = pattern.match if backwards else pattern.search
    return lambda data: found.start(1) if (found := look(data.lower())) else -1


def search(file: int, size: int, text: str, offset: int, backwards: bool, resumed: bool) -> dict[str, Any]:
    """Gives the `line` that matches, or where to `resume`, or neither at the end of the file."""
    offset = max(0, min(offset, size))
    if offset and not resumed:
        offset = next_line(file, offset)  # the line that it falls within starts before it
    find, overlap = finder(text, backwards), 4 * len(text)
    deadline = time.monotonic() + SEARCH_SECONDS
    while True:
        start = max(0, offset - BLOCK) if backwards else offset
        end = offset if backwards else min(size, offset + BLOCK)
        at = find(os.pread(file, max(0, end - start), start))
        if at >= 0:
            return {"line": line_start(file, start + at)}
        if start == 0 if backwards else end == size:
            return {}
        offset = start + overlap if backwards else end - overlap
        if time.monotonic() > deadline:
            return {"resume": offset}


def next_line(file: int, at: int) -> int:
    ahead = os.pread(file, LONGEST_LINE, at - 1)
    if b"\n" in ahead:
        return at + ahead.index(b"\n")
    return at if len(ahead) == LONGEST_LINE else at + len(ahead) - 1


def line_start(file: int, at: int) -> int:
    start = max(0, at - LONGEST_LINE)
    newline = os.pread(file, at - start, start).rfind(b"\n")
    return start + newline + 1 if newline >= 0 or start == 0 else at


def answer(action: str, path: str, **args: Any) -> dict[str, Any]:
    try:
        file = open_regular(path)
        try:
            status = os.fstat(file)
            found = (read if action == "read" else search)(file, status.st_size, **args)
            return {"size": status.st_size, "inode": status.st_ino, **found}
        finally:
            os.close(file)
    except FileNotFoundError:
        return {"missing": True}
    except (OSError, ValueError) as error:
        return {"error": getattr(error, "strerror", None) or str(error)}


def main() -> None:
    become(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2] else None)
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(json.dumps(answer(**json.loads(line))).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
