"""Runs the workload for long, and watches the server's and an agent's memory and descriptors."""

import os
import time
from pathlib import Path

from backend.agent.bootstrap import resident_pid
from backend.api.server import ShowStatus
from backend.store.ledger import RECENT_JOBS
from tests.faults.checks import conclude
from tests.faults.faults import stall_console
from tests.faults.ground import proving_ground
from tests.faults.workload import Workload


def _footprint(pid):
    """MiB and descriptors."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / (1 << 20), len(os.listdir(f"/proc/{pid}/fd"))


def soak(seed, seconds):
    """The server's cache of finished jobs is filled beforehand. The last quarter is held to the second."""
    with proving_ground() as ground:
        (lock,) = ground.nodes["n2"].path("/run/corral-agent").glob("*/agent.lock")
        pids = {"server": ground.site.one(ShowStatus()).server_pid, "agent": resident_pid(str(lock.parent))}
        readings = {name: [] for name in pids}
        workload = Workload(ground, seed)
        workload.run_brief_jobs(RECENT_JOBS)
        with workload.running():
            for _ in range(40):
                with stall_console(ground, None):
                    time.sleep(seconds / 40)
                for name, pid in pids.items():
                    readings[name].append(_footprint(pid))
        grown = []
        for name, series in readings.items():
            for index, (unit, slack) in enumerate((("MiB", 4), ("descriptors", 30))):
                quarters = [sorted(r[index] for r in series[n : n + 10])[5] for n in range(0, 40, 10)]
                print(f"{name} {unit}, median of each quarter: {', '.join(f'{q:.1f}' for q in quarters)}")
                grown += [f"{name} {unit}"] * (quarters[3] > quarters[1] + slack)
        conclude(ground, workload)
        assert not grown, grown
