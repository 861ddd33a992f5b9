"""Runs the demonstration's server for as long as its stdin is open, then removes every trace.

It is a process of its own, so that this happens however the console ends, even by SIGKILL.
It prints one JSON line: the home, or why there is none.
"""

import json
import shlex
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from backend.config.home import Home
from backend.model.errors import CorralError
from console.cli.lifecycle import start_server, stop_everything
from console.cli.terminal import complain

NODES = ("n1", "n2", "n3", "n4")
BROKEN_NODE = "n4"

_CONFIG = """\
[cluster]
nodes = {nodes}
transport = "local"
jobs_per_cpu = 3

[[health.checks]]
name = "scratch"
command = {check}

[[healing.steps]]
name = "wait for the file server"
command = "echo 'asking the file server for scratch'; sleep 1; echo 'it answers, but nothing is mounted'"

[[healing.steps]]
name = "remount"
command = {remount}
"""


def _lay_out(home: Home) -> None:
    scratch = home.path / "scratch"
    for node in NODES:
        if node != BROKEN_NODE:
            (scratch / node).mkdir(parents=True)
    own = f'{shlex.quote(str(scratch))}/"$CORRAL_NODE"'
    home.config_file.write_text(
        _CONFIG.format(
            nodes=json.dumps(NODES),
            check=json.dumps(f"test -w {own} || {{ echo 'scratch is not mounted'; exit 1; }}"),
            remount=json.dumps(f"echo 'mounting scratch'; sleep 1; mkdir {own} && echo 'scratch is back'"),
        )
    )


def _tell(**answer: str) -> None:
    with suppress(BrokenPipeError), open(1, "w", closefd=False) as console:
        print(json.dumps(answer), file=console)


def keep() -> None:
    # Whoever ends the whole session ends the console too, and that closes stdin.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    home = Home(Path(tempfile.mkdtemp(prefix="corral-demo-")))
    try:
        _lay_out(home)
        start_server(home, home.config_file)
    except CorralError as error:
        _tell(error=str(error))
    else:
        _tell(home=str(home.path))
        sys.stdin.read()
        try:
            stop_everything(home, home.config_file, tell=lambda _: None)
        except CorralError as error:
            complain(str(error))
    finally:
        shutil.rmtree(home.path, ignore_errors=True)


if __name__ == "__main__":
    keep()
