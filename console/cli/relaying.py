"""Passing on a program's output: byte for byte to a pipe, and without control codes to a terminal."""

import codecs
import re
import sys
from typing import TextIO

from backend.api.jobs import TaskOutput
from backend.model.text import printable

LONGEST_LINE = 1 << 16

_STYLE = re.compile(r"\x1b\[[0-9;]*[mK]")  # colours, and the erasing that progress bars do
_UNFINISHED_STYLE = re.compile(r"\x1b(\[[0-9;]{0,32})?\Z")


def readable(text: str) -> str:
    """Keeps lines and tabs, leaves colours out, and spells out other control codes."""
    pieces = re.split(r"([\n\t\r]+)", _STYLE.sub("", text))
    return "".join(piece if place % 2 else printable(piece) for place, piece in enumerate(pieces))


class Sink:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if stream.isatty() else None
        self._held = ""  # a code that the next chunk completes
        self._returned = False

    def write(self, data: bytes, last: bool = False) -> None:
        if self._decoder is None:
            self._stream.buffer.write(data)
        else:
            text = self._held + self._decoder.decode(data, last)
            unfinished = None if last else _UNFINISHED_STYLE.search(text)
            self._held = unfinished[0] if unfinished else ""
            self._stream.write(self._redrawn(readable(text.removesuffix(self._held))))
        self._stream.flush()

    def _redrawn(self, text: str) -> str:
        """Text after a carriage return replaces its line, as a progress bar means it to."""
        text = "\r" * self._returned + text
        self._returned = text.endswith("\r")
        lines = (line.rstrip("\r").rpartition("\r") for line in text.split("\n"))
        return "\n".join(("\r\x1b[K" if returned else "") + kept for _, returned, kept in lines)


class TaskPrinter:
    """With `whole_lines`, the tasks of a step never write into each other's lines."""

    def __init__(self, whole_lines: bool, label: bool) -> None:
        self._sinks = (Sink(sys.stdout), Sink(sys.stderr))
        self._whole_lines = whole_lines or label
        self._label = label
        self._unfinished: dict[tuple[str, int, Sink], bytes] = {}

    def write(self, output: TaskOutput) -> None:
        last = output.exit_status is not None
        for sink, data in zip(self._sinks, (output.stdout, output.stderr), strict=True):
            if self._whole_lines:
                source = (output.node, output.task, sink)
                data = self._unfinished.pop(source, b"") + data
                lines, newline, rest = data.rpartition(b"\n")
                if not last and len(rest) < LONGEST_LINE:
                    data, self._unfinished[source] = lines + newline, rest
            if self._label and data:
                prefix = f"{output.node}.{output.task}: ".encode()
                data = b"".join(prefix + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
            sink.write(data, last)
