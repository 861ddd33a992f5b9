"""Writing for people: colour where it is wanted, and never a control code from someone's text."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TextIO
lazy from threading import Event, Thread

from backend.model.text import printable

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"

# The colour of a state or a result, wherever it is shown.
_COLOURS = {
    **dict.fromkeys(("Running", "Alive", "ok", "healed", "started"), GREEN),
    **dict.fromkeys(("Suspended", "Resuming", "Hold", "Suspected", "warning", "stopped"), YELLOW),
    **dict.fromkeys(("Error", "Dead", "Absent", "failed"), RED),
    **dict.fromkeys(("Launching", "Finishing"), CYAN),
    "Terminated": DIM,
}


def colour_of(state: str) -> str | None:
    return YELLOW if state.startswith("Alive, drained") else _COLOURS.get(state.split(" ")[0].rstrip(","))


def is_rich(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str | None) -> str:
    if colour and is_rich(sys.stdout) and not os.environ.get("NO_COLOR"):
        return f"\x1b[{colour}m{text}\x1b[0m"
    return text


def columns() -> int | None:
    """None in a pipe, where nothing is cut."""
    return (os.get_terminal_size().columns or None) if sys.stdout.isatty() else None


def say(text: str, colour: str | None = None) -> None:
    print(paint(printable(text), colour), flush=True)


def note(text: str) -> None:
    """Beside the result: goes to stderr."""
    clear_line = "\r\x1b[K" if is_rich(sys.stderr) else ""
    print(clear_line + "\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    note(f"corral: {text}")


def show_fields(fields: Iterable[tuple[str, str | None]]) -> None:
    """Labels and values in two columns. Those with no value are left out."""
    shown = [(label, value) for label, value in fields if value]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        colour = colour_of(value) if label == "State" else None
        print(paint(label.ljust(width), BOLD), paint(printable(value), colour), sep="  ")


class Progress:
    def __init__(self, text: str) -> None:
        self.text = text


@contextmanager
def progress(text: str) -> Iterator[Progress]:
    """On a terminal, shows what takes long and for how long. Print results after the block."""
    shown = Progress(text)
    if not is_rich(sys.stderr):
        yield shown
        return
    finished, started = Event(), monotonic()

    def spin() -> None:
        if finished.wait(0.4):
            return
        while not finished.is_set():
            elapsed = monotonic() - started
            line = "|/-\\"[int(elapsed * 8) % 4] + f" {printable(shown.text)} ({elapsed:.0f}s)"
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r{line[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
            finished.wait(0.125)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    spinner = Thread(target=spin, daemon=True)
    spinner.start()
    try:
        yield shown
    finally:
        finished.set()
        spinner.join()
