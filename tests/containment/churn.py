"""Starts and kills jobs in random order, some frozen and some in a fork storm."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from backend.agent import procfs
from tests.containment.node import FORK_STORM, MIB, STRANGER

COMMANDS = [
    ["sleep", "600"],
    ["true"],
    "touch $TMPDIR/file; (setsid sleep 600 &); trap '' TERM; sleep 600",
    "while :; do (true &); sleep 0.01; done",
]


def churn(node, count, seed, users=(STRANGER, STRANGER + 1, 0), **spec):
    """`spec` gives a function of the job's number for each further field of its `prepare`."""
    chance = random.Random(seed)
    node.configure(max_processes=16)
    storms = [] if node.driver == "processes" else [FORK_STORM]  # which nothing would cap
    uids = users if os.geteuid() == 0 else [os.geteuid()]
    mark = f"CHURN={node.agent.cluster}"

    def begin(job, command, frozen):
        job.prepare().start(command, environment=[mark])
        if frozen:
            job.call("freeze")
        return job

    def finish(begun):
        job = begun.result()
        assert job.end("killed")["failures"] == []
        job.forget()

    with ThreadPoolExecutor(4) as pool:
        live, ending = [], []
        for number in range(count):
            cpus = sorted(chance.sample(node.cpus, chance.randint(1, len(node.cpus))))
            further = {name: value(number) for name, value in spec.items()}
            job = node.job(
                cpus=cpus, uid=chance.choice(uids), mem=chance.choice([None, 256 * MIB]), **further
            )
            live.append(pool.submit(begin, job, chance.choice(COMMANDS + storms), chance.random() < 0.4))
            while len(live) > chance.randint(0, 24) or (live and number == count - 1):
                ending.append(pool.submit(finish, live.pop(chance.randrange(len(live)))))
        for ended in ending:
            ended.result()
    node.jobs.clear()
    environments = {pid: procfs.read_file(f"/proc/{pid}/environ") or b"" for pid in procfs.all_pids()}
    assert [pid for pid, environment in environments.items() if mark.encode() in environment] == []
