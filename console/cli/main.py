"""The entry point: finds the command, runs it, and turns what goes wrong into a line and an exit status."""

import atexit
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
    status: int | None = None

    @atexit.register  # first, so that it runs after every other
    def skip_freeing_objects() -> None:
        if status is not None:
            os._exit(status)

    gc.disable()  # importing makes many objects and no garbage
    _import_msgspec()
    status = run_command(sys.argv[1:])
    return status


def run_command(words: list[str]) -> int:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        try:
            return _run(words)
        finally:
            sys.stdout.flush()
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
    command, name, rest = choose(words)
    options = command.parse(name, rest)
    gc.freeze()
    gc.enable()
    return command.run(options) or 0


def _import_msgspec() -> None:
    """Without its schema generator and the optional backport of `typing`: a fifth of a command's time."""
    if "typing_extensions" in sys.modules:
        return
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    try:
        __import__("msgspec.json")
    finally:
        del sys.modules["typing_extensions"]
        sys.set_lazy_imports(mode)


def _discard_output() -> None:
    """Python flushes once more at exit, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
