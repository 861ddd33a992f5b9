"""A real server, agents and jobs."""

import csv
import os
import signal
import sys
import time

import pytest

from backend.api.history import ListSamples, ShowGraphs
from tests.support.corral import Corral
from tests.support.waiting import wait_until

MIB = 1 << 20
HOLDER = (sys.executable, "-S", "-c", "import time; data = b'x' * (200 << 20); time.sleep(600)")
SENSORS = """
[[sensors]]
name = "gpu"
command = 'while read tick; do echo "card temp=71"; echo END; done; :'
interval = "1s"

[[sensors]]
name = "broken"
command = "echo no such device; :"
per = "node"
"""


@pytest.fixture(scope="module", params=["auto", "processes"])
def site(request):
    with Corral(f'[cluster]\njobs_per_cpu = 8\ncontainment = "{request.param}"\n{SENSORS}') as corral:
        yield corral.up()


def seconds_of(corral, id):
    with corral.client() as client:
        return {sample.time for page in client.stream(ListSamples(id=id)) for sample in page}


def test_a_job_shorter_than_a_tick_gets_its_cpu_time_and_peak(site):
    code = (
        "import os, time; data = b'x' * (200 << 20); del data\n"
        "while time.process_time() < 0.5: pass\n"
        "print(time.process_time(), flush=True); os._exit(0)"
    )
    id = site.run("--", sys.executable, "-S", "-c", code)
    job = site.wait(id)
    assert job["cpu_seconds"] == pytest.approx(float((site.work / f"corral-{id}.out").read_text()), rel=0.02)
    assert job["mem_peak"] == pytest.approx(202 * MIB, rel=0.05)


def test_a_running_job_in_rows_graphs_processes_monitor_and_history(site):
    id = site.start("--mem", "215M", "--", *HOLDER)
    job = wait_until(lambda: "near-limit" in (job := site.job(id))["flags"] and job, every=0.2)
    assert job["mem"] == pytest.approx(202 * MIB, rel=0.05)
    wait_until(lambda: site.job(id)["cpu"] == 0, every=0.2)
    [process] = site.json("ps", id)
    assert process["node"] == "local" and process["rss"] > 200 * MIB
    with site.client() as client:
        for graphs in client.stream(
            ShowGraphs(job=id, metrics=("mem", "gpu.card.temp"), span=60, follow=True)
        ):
            if all(any(line.values) for line in graphs.lines):
                break
        assert max(filter(None, graphs.lines[1].values)) == 71
        assert any(client.call(ShowGraphs(node="local", metrics=("mem",))).lines[0].values)
    with site.popen("monitor", "-j", id, "-f", "1") as monitor:
        assert any("local" in line for line in monitor.stdout)
        site.cli("kill", id)
        assert monitor.wait(45) == 0
    site.wait(id)
    site.cli("monitor", "-j", id, status=4)
    rows = list(csv.DictReader(site.cli("history", id, "--csv").stdout.splitlines()))
    assert max(int(row["mem"]) for row in rows) == pytest.approx(202 * MIB, rel=0.05)
    [event] = [event for event in site.events() if event["type"] == "SENSOR_FAILED"]
    assert event["message"].startswith("sensor broken on local printed 'no such device'")


def test_no_sample_is_lost_while_the_server_is_away_and_the_agent_is_killed(corral):
    id = corral.up().start("--", *HOLDER)
    before = wait_until(lambda: seconds_of(corral, id), every=0.2)
    status = corral.json("status")
    os.kill(status["server_pid"], signal.SIGKILL)
    away = time.time()

    def journal_written_after(moment):
        files = corral.home.agents.glob("*/samples/*")
        return any(file.stat().st_mtime > moment for file in files)

    wait_until(lambda: journal_written_after(away + 2.5), every=0.2)
    os.kill(status["agent_pids"]["local"], signal.SIGKILL)
    corral.up()
    wait_until(
        lambda: (after := seconds_of(corral, id)) >= before and any(away < at < away + 3 for at in after)
    )
    corral.cli("kill", id)
    corral.wait(id)
    corral.down()
    assert seconds_of(corral.up(), id) > before


@pytest.mark.lab
def test_an_agent_whose_clock_is_hours_off_is_put_right(corral):
    id = corral.up().start("--", "sleep", "600")
    [clock] = corral.home.agents.glob("*/clock")
    clock.write_text(str(float(clock.read_text()) + 5 * 3600))
    os.kill(corral.json("status")["agent_pids"]["local"], signal.SIGKILL)
    killed = time.time()
    wait_until(lambda: any(at > killed + 1 for at in seconds_of(corral, id)), every=0.2)
    assert float(clock.read_text()) == pytest.approx(time.time() - time.monotonic(), abs=5)
    assert max(seconds_of(corral, id)) <= time.time()
