"""What sampling costs on a node, beside slurmstepd and OAR's sensor, and what a sample costs on disk.

Everything runs through the same minute, so the agent's once-a-minute work is counted.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from backend.agent import odd_processes, procfs
from backend.agent.samples import encode_block
from backend.api.history import ListSamples
from backend.config import schema
from backend.config.health import Health
from backend.config.history import History
from backend.config.home import Home
from backend.store import history_partitions as partitions
from backend.store.database import Database
from backend.store.history import Batch, HistoryStore
from backend.store.migrate import migrate
from tests.bench.figures import Figure
from tests.support.corral import Corral
from tests.support.postgres import empty_database
from tests.support.schedulers import SlurmLab
from tests.support.waiting import wait_until

SECONDS = 60
OAR_SENSOR = "/usr/share/oar/oar-server/oarmonitor_sensor.pl"
MANY_JOBS = 64
WORKLOADS = (
    "import time\nwhile True: sum(range(100_000)); time.sleep(0.01)",
    "import time, random\nwhile True: sum(range(random.randrange(9**7))); time.sleep(random.random() * 2)",
    "import time, random\n"
    "while True: data = b'x' * random.randrange(1 << 27); time.sleep(random.random() * 3)",
    "import time\nkept = []\nwhile True: kept.append(b'x' * 300_000); time.sleep(0.1)",
    "import os\nwhile True: os.system('tar c /usr/include /usr/share/perl | gzip -1 >/dev/null; sleep 3')",
    "import glob, itertools, time\n"
    "for name in itertools.cycle(glob.glob(glob.__file__[:-7] + '*.py')):\n"
    "    compile(open(name, 'rb').read(), name, 'exec'); time.sleep(0.05)",
    "import sqlite3, time\ndb = sqlite3.connect(''); db.execute('create table t(a primary key)')\n"
    "while True: db.executemany('insert into t values(randomblob(64))', [()] * 500); "
    "db.commit(); time.sleep(0.1)",
    "import time\ntime.sleep(600)",
)


def sleepers(count):
    return f"for i in $(seq {count - 1}); do sleep 600 & done; wait"


def cpu_seconds(pid):
    """To the nanosecond, with threads that have exited: the process's CPU-time clock."""
    return time.clock_gettime((~pid << 3) | 2)


def proportional_mib(pid):
    return procfs.number_after(procfs.read_file(f"/proc/{pid}/smaps_rollup"), b"\nPss:") / 1024


def measure():
    with ExitStack() as stack:
        corral = stack.enter_context(Corral(f"[cluster]\njobs_per_cpu = {MANY_JOBS}\n")).up(
            "--local-nodes", 4
        )
        slurm = stack.enter_context(SlurmLab("JobAcctGatherFrequency=task=1"))
        slurm_job = slurm.submit(sleepers(1000))
        varied = [corral.run("--on", "local4", "--", sys.executable, "-c", code) for code in WORKLOADS]
        large, small = (
            corral.start("--on", node, "--", "sh", "-c", sleepers(count))
            for node, count in (("local1", 1000), ("local2", 100))
        )
        restless = ("perl", "-e", "select(undef, undef, undef, 0.5) while 1")
        many = [corral.run("--on", "local3", "--", *restless) for _ in range(MANY_JOBS)]
        corral.wait(many[-1], "Running")
        wait_until(lambda: len(corral.json("ps", large)) == 1000)
        slurm.wait_for_state(slurm_job, "RUNNING")
        stepd = wait_until(lambda: _slurmstepd(slurm), every=0.5)
        sensor = _oar_sensor(stack, [process["pid"] for process in corral.json("ps", small)])
        agents = corral.json("status")["agent_pids"]
        watched = {**agents, "slurm": stepd, "oar": sensor.pid}

        stuck = odd_processes.StuckWatch()
        stuck.stuck(0)

        before, began = {name: cpu_seconds(pid) for name, pid in watched.items()}, time.monotonic()
        for second in range(1, SECONDS + 1):
            _ask(sensor)
            time.sleep(max(0, began + second - time.monotonic()))
        tick = {name: 1000 * (cpu_seconds(pid) - before[name]) / SECONDS for name, pid in watched.items()}
        # What the checks do once in five minutes did not fall in this one, so its share is added.
        began = time.process_time()
        stuck.stuck(0)
        odd_processes.StrayWatch(set).strays(0, [])
        seldom = 1000 * (time.process_time() - began) / Health().stuck_after
        tick.update({node: tick[node] + seldom for node in agents})

        agent, slurm_mib = proportional_mib(agents["local3"]), procfs.read_process(stepd).rss / 2**20
        helpers = sum(map(proportional_mib, _helpers(corral, agents["local3"], many)))
        with corral.client() as client:
            traces = [[s for page in client.stream(ListSamples(id=id)) for s in page][-60:] for id in varied]
    per_tick = "Agent's CPU per tick, one job of"
    return [
        Figure(f"{per_tick} 1,000 processes", "ms", tick["local1"], "slurmstepd", tick["slurm"], 40),
        Figure(f"{per_tick} 100 processes", "ms", tick["local2"], "OAR's sensor", tick["oar"], 4),
        Figure("Agent's CPU with 64 jobs", "% of a core", tick["local3"] / 10, at_most=0.3),
        Figure("Agent's memory with 64 jobs (PSS)", "MiB", agent, at_most=16),
        Figure(
            "Further memory a job (PSS)", "MiB", helpers / MANY_JOBS, "slurmstepd's RSS", slurm_mib, at_most=1
        ),
        Figure("Disk per full-resolution value", "bytes", asyncio.run(_bytes_a_value(traces)), at_most=1),
    ]


def _slurmstepd(lab):
    """The parent of the batch script, once that has started its thousand."""
    table = procfs.read_processes()
    for pid, process in table.items():
        ours = process.name == "slurmstepd" and lab.folder.name in Path(f"/proc/{pid}/cgroup").read_text()
        if ours and len(procfs.descendants([pid], table)) >= 1000:
            return pid
    return None


def _oar_sensor(stack, pids):
    """OAR's own script, reading a list of corral's job's processes in place of a cpuset's."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    (folder / "tasks").write_text("".join(f"{pid}\n" for pid in pids))
    (folder / "cpus").write_text("0\n")
    (folder / "sensor.pl").write_text(Path(OAR_SENSOR).read_text().replace("/dev/cpuset/", f"{folder}/"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    sensor = stack.enter_context(subprocess.Popen(["perl", folder / "sensor.pl", "1"], text=True, **pipes))
    _ask(sensor)
    return sensor


def _ask(sensor):
    print("window_start=0 window_stop=1", file=sensor.stdin, flush=True)
    assert "END\n" in iter(sensor.stdout.readline, "")


def _helpers(corral, agent, jobs):
    """Every process that the agent has started, but for the jobs' own."""
    own = {process["pid"] for id in jobs for process in corral.json("ps", id)}
    table = procfs.read_processes()
    return (
        {*procfs.descendants([agent], table), *(table[pid].ppid for pid in own)} - own - {agent, os.getpid()}
    )


async def _bytes_a_value(traces, series=200):
    """Rows and indexes of a day in which each of many jobs repeats a recorded minute.

    Minutes are encoded apart, so repeating one saves nothing. A day is 23 packed hours and the newest one.
    """
    hour = int(time.time()) // 3600 * 3600 - 2 * 3600
    assert all(len(trace) == 60 for trace in traces)
    with empty_database() as dsn, tempfile.TemporaryDirectory() as folder:
        database = await Database.open(schema.Database(dsn=dsn), Home(Path(folder)))
        try:
            async with database.connection() as conn:
                await migrate(conn)
                store = HistoryStore(database)
                for minute in range(hour, hour + 3600, 60):
                    batch = Batch()
                    for key in range(series):
                        trace = traces[key % len(traces)]
                        block = encode_block(minute, [s.cpu for s in trace], [s.mem for s in trace])
                        batch.add_block(key + 1, f"node{key:03}", minute, 60, block)
                    await store.write(batch)
                [fresh] = await partitions.listed(conn)
                await store.tidy(History(), 1 << 40, time.time())
                [packed] = await partitions.listed(conn)
        finally:
            await database.close()
    return (23 * packed.size + fresh.size) / (24 * series * 3600 * 2)
