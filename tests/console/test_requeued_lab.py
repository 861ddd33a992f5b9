"""The console on a real Slurm, which gives one id to each run of a requeued job."""

import re

import pytest

from tests.support.attached import attached
from tests.support.schedulers import SlurmLab
from tests.support.terminal import needs_tmux

pytestmark = [pytest.mark.lab, pytest.mark.skipif(bool(SlurmLab.missing()), reason=str(SlurmLab.missing()))]


@needs_tmux
def test_an_earlier_run_keeps_its_screen_and_is_opened_from_its_row_and_its_events():
    with attached(SlurmLab("SchedulerParameters=batch_sched_delay=0,sched_interval=1")) as corral:
        id = corral.lab.submit("sleep 600", "-J", "solver")
        corral.await_job(id, lambda job: job["mem"] and job["run_seconds"] > 3)
        its_graphs = re.compile(rf"Job {id}~1 .*Graphs  job {id}~1 .*Memory  peak \d", re.DOTALL)
        with corral.console() as console:
            console.wait_for(f"Graphs  job {id} solver")
            console.press("Enter")
            console.wait_for(f"Job {id}  solver")
            corral.lab.run("scontrol", "requeue", id)
            console.wait_for(its_graphs)
            assert {event["job"] for event in corral.events("--job", f"{id}~1")} == {f"{id}~1"}

            console.press("2", "a", "/", "~", "Enter")
            console.wait_for(re.compile(rf"Jobs  1  /~.*{id}~1 ", re.DOTALL))
            console.press("g", "Enter")
            console.wait_for(its_graphs)

            console.press("6", "/")
            console.type(f"job {id}")
            console.press("Enter")
            console.wait_for(f"Events  /job {id}")
            console.press("G", "Enter")
            console.wait_for(its_graphs)
            console.wait_for("event at")
