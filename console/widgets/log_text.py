"""A job's output as lines that are safe to show."""

import re
from bisect import bisect_right

LONGEST_LINE = 4096
_ERASE = re.compile(r"\x1b\[[02]?K")
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)|\x07")


def shown_text(raw: bytes) -> str:
    """Without escape codes, and with each carriage return writing over the line, as on a terminal."""
    line = ""
    for written in raw.decode(errors="replace").split("\r"):
        part = _ESCAPES.sub("", written)[:LONGEST_LINE].expandtabs()
        line = part if _ERASE.search(written) else part + line[len(part) :]
    return line


class Excerpt:
    """A stretch of the file. A line is known by the offset at which it starts."""

    def __init__(self, offset: int = 0, data: bytes = b"") -> None:
        self.offset, self.data = offset, data
        self.end = offset + len(data)
        self.starts = [offset, *(offset + found.end() for found in re.finditer(b"\n", data))]
        if self.starts[-1] == self.end:
            self.starts.pop()

    def index_of(self, offset: int) -> int:
        return max(0, bisect_right(self.starts, offset) - 1)

    def line(self, index: int) -> str:
        end = self.starts[index + 1] if index + 1 < len(self.starts) else self.end
        return shown_text(self.data[self.starts[index] - self.offset : end - self.offset].removesuffix(b"\n"))
