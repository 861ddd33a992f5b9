"""Starts the demonstration's cluster and its sample jobs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from backend.api.client import Client
from backend.api.health import CheckNodes
from backend.api.jobs import Submit, WaitForJob
from backend.config.home import Home
from backend.model.errors import CorralError
from backend.model.jobs import Ask, JobState, Launch
from console.cli.terminal import progress
from console.demo.keeper import BROKEN_NODE, NODES

GREETING = f"A throwaway cluster with real jobs. Suspend one, or heal {BROKEN_NODE}. Press ? for the keys."

MIB = 1 << 20
HOUR = 3600

_INTERPRETER = Path(sys.executable)  # its folder leads the jobs' PATH, so that their commands read well
_PYTHON = f"{_INTERPRETER.name} -ISu workloads.py"
_CORRAL = f"{_INTERPRETER.name} -m console.cli"

# name, shell command, what it asks for
_JOBS = (
    ("solver", f"exec {_PYTHON} steady", Ask(on="n1", mem=256 * MIB, time=8 * HOUR)),
    ("render", f"exec {_PYTHON} bursty", Ask(on="n1", mem=256 * MIB, time=4 * HOUR)),
    ("notebook", f"exec {_PYTHON} idle", Ask(on="n2", mem=128 * MIB, time=12 * HOUR)),
    (
        "climate",
        f'exec {_CORRAL} exec "$CORRAL_JOB_ID" --on n2,n3 -- {_PYTHON} rank',
        Ask(nodes=2, on="n[2-3]", mem=256 * MIB, time=24 * HOUR),
    ),
    ("training", f"exec {_PYTHON} leaky", Ask(on="n3", mem=256 * MIB, on_limit="suspend")),
)
# Shows a job that died, and one that starts once its node is healed.
_FAILING = ("align", f"exec {_PYTHON} failing", Ask(on="n1"))
_WAITING = ("assembly", f"exec {_PYTHON} steady", Ask(on=BROKEN_NODE, mem=256 * MIB, time=2 * HOUR))


@contextmanager
def demo_cluster() -> Iterator[Home]:
    """Four local nodes with running jobs. Nothing of it is left after the block."""
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", "console.demo.keeper"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert keeper.stdout
    try:
        with progress("starting a throwaway cluster") as shown:
            answer = json.loads(keeper.stdout.readline() or '{"error": "the demonstration could not start"}')
            if "error" in answer:
                raise CorralError(answer["error"])
            home = Home(answer["home"])
            shown.text = "starting the sample jobs"
            _start_jobs(home)
        yield home
    finally:
        with progress("removing the throwaway cluster"):
            keeper.communicate()


def _start_jobs(home: Home) -> None:
    folder = home.path / "work"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("workloads.py"), folder)
    variables = os.environ | {
        "CORRAL_HOME": str(home.path),
        "PATH": os.pathsep.join([str(_INTERPRETER.parent), *os.get_exec_path()]),
    }
    environment = [os.fsencode(f"{name}={value}") for name, value in variables.items()]

    with Client(home) as client:

        def submit(name: str, command: str, ask: Ask) -> str:
            launch = Launch(
                command=[b"/bin/sh", b"-c", os.fsencode(command)],
                directory=str(folder),
                environment=environment,
            )
            return client.call(Submit(launch=launch, ask=ask, name=name)).id

        client.call(CheckNodes(nodes=",".join(NODES)))
        ids = [submit(*job) for job in _JOBS]
        submit(*_FAILING)
        submit(*_WAITING)
        client.socket.settimeout(30)
        for id in ids:
            try:
                client.call(WaitForJob(id=id, state=JobState.RUNNING))
            except CorralError, TimeoutError:
                return  # the console says why, as it would for any job
