"""The sampler on a real event loop. Its clock is moved, in place of waiting for minutes."""

import base64
import queue
import threading
import time
from contextlib import ExitStack

import pytest

from backend.agent import procfs
from backend.agent.counters.processes import ProcessCounters
from backend.agent.runtime import Agent
from backend.agent.sampler import Sampler
from backend.agent.samples import METRICS, NODE, block_span
from backend.agent.sensors import SensorFault, parse_line
from tests.sampling.workloads import MIB, Workload
from tests.support.agent import LocalAgent
from tests.support.waiting import PATIENCE, wait_until


class Listened(Agent):
    """What it would send goes to queues."""

    def __init__(self, folder):
        self.handlers, self.greeters, self.writes = {}, {}, []
        self.sent = {kind: queue.Queue() for kind in ("tick", "samples", "sensor")}
        super().__init__("test", "n1", str(folder), str(folder))
        self.sampler = Sampler(self)
        self._thread = threading.Thread(target=self.loop.run, daemon=True)
        self._thread.start()

    def handle(self, op, handler, inline=False):
        self.handlers[op] = handler

    def on_hello(self, part, greeter):
        self.greeters[part] = greeter

    def push(self, kind, *bodies):
        self.writes.append(len(bodies))
        for body in bodies:
            self.sent[kind].put(body)

    report = push

    def call(self, op, **args):
        return self.handlers[op](None, **args)

    def next(self, kind, where=lambda body: True):
        return wait_until(
            lambda: where(body := self.sent[kind].get(timeout=PATIENCE)) and body, kind, every=0
        )

    def use_sensors(self, *sensors, timeout=PATIENCE):
        base = {"per": "job", "interval": 0.05, "timeout": timeout}
        self.greeters["sampling"]({"sensors": [{**base, **sensor} for sensor in sensors]})

    def stop(self):
        self.use_sensors()
        self.loop.stop()
        self._thread.join()


@pytest.fixture
def agents(tmp_path):
    with ExitStack() as stack:

        def start():
            agent = Listened(tmp_path)
            stack.callback(agent.stop)
            return agent

        yield start


def maximum(minute, metric):
    return minute["metrics"][2 * METRICS.index(metric) + 1]


def test_a_job_is_pushed_reported_and_inherited_by_the_next_agent(agents):
    with Workload("processes", "data = b'x' * (50 * MIB); ready(); del data; ready()") as workload:
        workload.proceed()
        first = agents()
        first.sampler.track("7", workload.counters)
        [(label, _, mem, _, peak)] = first.next("tick", lambda tick: tick[5])[5]
        assert label == "7" and 50 * MIB < mem <= peak < 60 * MIB
        wait_until(lambda: "vmem" in first.call("latest", label="7"))
        [(pid, _, _, state, cpu, rss)] = first.call("processes", label="7")
        assert (pid, state, cpu) == (workload.process.pid, "S", 0) and rss > 50 * MIB
        first.stop()

        workload.proceed()
        second = agents()
        second.sampler.track("7", workload.make_counters())
        assert second.sampler.untrack("7")["mem_peak"] == peak
    sent = [report for agent in (first, second) for report in agent.sent["samples"].queue]
    minutes = [minute for report in sent for minute in report["minutes"] if minute["label"] == "7"]
    assert max(maximum(minute, "mem") for minute in minutes) == pytest.approx(mem, rel=1e-3)
    assert max(maximum(minute, "processes") or 0 for minute in minutes) == 1
    assert second.call("recent", label="7") == []
    second.stop()
    assert agents().call("recent", label="7") == []


def test_a_job_whose_files_hang_delays_neither_the_heartbeat_nor_other_jobs(agents):
    hang, released = threading.Event(), threading.Event()

    def pids():
        if hang.is_set():
            released.wait()
        return []

    stuck = ProcessCounters(pids)
    agent = agents()
    with Workload("processes", "") as workload:
        agent.sampler.track("stuck", stuck)
        hang.set()
        agent.sampler.track("fine", workload.counters)
        try:
            agent.next("tick", lambda tick: [job[0] for job in tick[5]] == ["fine"])
        finally:
            released.set()


def test_samples_survive_a_killed_agent_a_torn_journal_and_an_absent_server(tmp_path):
    with LocalAgent(tmp_path, {"sampling": {"sensors": []}}) as agent:
        seconds = {int(agent.next_push("tick")[0]) for _ in range(2)}
        wait_until(
            lambda: any(
                block_span(base64.b64decode(m["block"]))[1] > max(seconds)
                for m in agent.call("recent", label=NODE)
            )
        )
        agent.kill()
        for journal in tmp_path.glob("*/samples/*"):
            journal.write_bytes(journal.read_bytes() + b"(\x02\x00\x00\x00(\x04")
        agent.connect()
        agent.next_push("tick")
        agent.call("sample_clock", offset=agent.call("sample_clock")["offset"] + 3600)
        agent.disconnect()
        wait_until(lambda: len(list(tmp_path.glob("*/samples/*"))) > 1 or list(tmp_path.glob("*/spool/*")))
        agent.connect()
        clock = agent.call("sample_clock")
        agent.call("sample_clock", offset=clock["offset"] + 60 + (45 - clock["time"]) % 60)
        while seconds:
            for minute in agent.next_report("samples")["minutes"]:
                assert minute["label"] == NODE and maximum(minute, "mem") > 0
                seconds -= set(range(*block_span(base64.b64decode(minute["block"]))))
        assert agent.restart()["sampling"]["time"] > time.time() + 3600


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("gpu window_stop=9 temp=71 model=x1 power=1e2 bad=nan", {"gpu.temp": 71, "gpu.power": 100}),
        ("generic network_address=10 type=watts value=-3.5", {"watts": -3.5}),
        ("generic type=cpu value=3 subtype=cpu_percent subvalue=98", {"cpu.3.cpu_percent": 98}),
        ("generic type=job_id value=7 subtype=cpuset_vsize subvalue=4096", {"cpuset_vsize": 4096}),
        (
            "generic type=global_cpu_percent value=50 subtype=nb_forks subvalue=2",
            {"global_cpu_percent": 50, "nb_forks": 2},
        ),
    ],
)
def test_sensor_lines(line, values):
    assert parse_line(line) == values


@pytest.mark.parametrize("line", ["hello world", "\x1b[2J a=1", "t \x1b=1", "t " + "n" * 99 + "=1", "=1"])
def test_sensor_rubbish(line):
    with pytest.raises(SensorFault):
        parse_line(line)


def test_faulty_sensors_are_reported_once_ended_and_harm_no_other(agents, tmp_path):
    pids = tmp_path / "pids"
    faults = {
        "hangs": (f"sleep 600 & echo $! >> {pids}; wait; :", "did not print END within 1 s"),
        "rubbish": ("echo so sorry; :", "printed 'so sorry'"),
        "floods": ("cat /dev/zero; :", "KiB without END"),
        "names": ("seq -f 't n%g=1' 999; :", "different names"),
        "missing": ("/no/such/sensor", "exited without"),
        "errs": ("echo ERROR; :", "printed 'ERROR'"),
    }
    good = 'while read tic; do echo "generic $tic type=job value=$1"; echo END; done; :'
    agent = agents()
    agent.use_sensors(
        {"name": "good", "command": good},
        *({"name": name, "command": command} for name, (command, _) in faults.items() if name != "hangs"),
        {"name": "hangs", "command": faults["hangs"][0], "timeout": 1},
    )
    with Workload("processes", "") as workload:
        agent.sampler.track("42", workload.counters)
        said = {report["sensor"]: report["message"] for report in (agent.next("sensor") for _ in faults)}
        for name, (_, complaint) in faults.items():
            assert complaint in said[name]
        wait_until(lambda: agent.call("latest", label="42").get("good.job") == 42)
        agent.sampler.untrack("42")
    wait_until(
        lambda: all(
            process.dead for process in procfs.read_processes(map(int, pids.read_text().split())).values()
        )
    )
    assert agent.sent["sensor"].empty()


def test_paired_ticks_come_two_to_a_write_and_none_is_left_out(agents):
    agent = agents()
    agent.greeters["sampling"]({"sensors": [], "paired": True})
    wait_until(lambda: agent.writes.count(2) == 2)
    ticks = list(agent.sent["tick"].queue)
    assert agent.writes[agent.writes.index(2) - 1] == 0 and len(ticks) >= 4
    assert [tick[0] for tick in ticks] == sorted({tick[0] for tick in ticks})
