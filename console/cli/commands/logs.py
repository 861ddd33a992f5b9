"""A job's output."""

import sys
from codecs import iterdecode

from backend.api.jobs import ReadOutput
from console.cli.asking import stream
from console.cli.command import FOLLOW, JOB, Argument, Options, command, flag
from console.cli.relaying import Sink
from console.cli.values import count
lazy from console.cli.machine import show_json_line

TAIL_BLOCK = 1 << 18


def _start_of_tail(id: str, lines: int) -> int:
    """The offset of the last `lines` lines, found by reading backwards."""
    request, wanted = ReadOutput(id=id, offset=-TAIL_BLOCK), lines
    while chunks := list(stream(request)):
        start, data = chunks[0].offset, b"".join(chunk.data for chunk in chunks)
        if request.length is None:
            data = data.removesuffix(b"\n")
        if data.count(b"\n") >= wanted:
            return start + len(data.rsplit(b"\n", wanted)[0]) + 1
        if start == 0:
            break
        wanted -= data.count(b"\n")
        request = ReadOutput(id=id, offset=max(0, start - TAIL_BLOCK), length=min(start, TAIL_BLOCK))
    return 0


@command(
    JOB,
    FOLLOW,
    Argument("-n", "--lines", metavar="N", read=count, help="only the last N lines"),
    flag("--json", help="print a JSON object with the text; with -f, one a line"),
    examples=("corral logs 41", "corral logs 41 -f -n 20"),
)
def logs(options: Options) -> None:
    """Print a job's output; with -f, until the job has ended.

    A pipe gets the exact bytes. A terminal never gets control codes.
    """
    offset = _start_of_tail(options.id, options.lines) if options.lines else 0
    chunks = (chunk.data for chunk in stream(ReadOutput(id=options.id, offset=offset, follow=options.follow)))
    if options.json:
        texts = iterdecode(chunks, "utf-8", "replace")
        for text in texts if options.follow else ["".join(texts)]:
            show_json_line({"id": options.id, "text": text})
        return
    sink = Sink(sys.stdout)
    for data in chunks:
        sink.write(data)
    sink.write(b"", last=True)
