"""The entry point: finds the command, runs it, and turns what goes wrong into a line and an exit status."""

import gc
import io
import os
import sys

from backend.model.errors import CorralError, UsageError
lazy from console.cli.catalogue import choose
lazy from console.cli.terminal import complain

INTERRUPTED = 130
PIPE_CLOSED = 141


def main() -> int:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        try:
            return _run(sys.argv[1:])
        finally:
            sys.stdout.flush()
            gc.freeze()  # spares a collection at exit
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except CorralError as error:
        complain(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        _discard_output()
        complain(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        return 1


def _run(words: list[str]) -> int:
    gc.disable()  # importing makes many objects and no garbage
    command, name, rest = choose(words)
    options = command.parse(name, rest)
    gc.freeze()
    gc.enable()
    return command.run(options) or 0


def _discard_output() -> None:
    """Python flushes once more at exit, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
