"""Commands and views of a real server with 100,000 finished jobs and events stored, then with a million."""

import statistics
import time
from contextlib import closing
from pathlib import Path

import psycopg

from backend.api.jobs import ListJobs, WatchJobs
from backend.api.server import WatchSummary
from tests.bench.figures import Figure
from tests.support.corral import Corral
from tests.support.postgres import empty_database

SIZES = (100_000, 1_000_000)
RARE = 5000  # the user, name and node of this job are no other's

_FILL = """
WITH made AS (
    SELECT key, key::text AS id, 1.7e9 + key AS submitted, (key %% 9 = 0)::int AS exit_status,
           CASE key WHEN %(rare)s THEN 'needle' ELSE 'train' || key %% 5000 END AS name,
           CASE key WHEN %(rare)s THEN 'rare' ELSE 'user' || key %% 200 END AS user_name,
           CASE key WHEN %(rare)s THEN 'spare' ELSE 'n' || key %% 1000 END AS node
    FROM generate_series(%(first)s::bigint, %(last)s) key),
events AS (
    INSERT INTO events
    SELECT 1000 + key, to_timestamp(submitted + 600), 'JOB_ENDED', id, key, ARRAY[node], 'corral', 'it ended'
    FROM made),
cluster AS (UPDATE cluster SET last_job = %(last)s)
INSERT INTO jobs
    (key, id, name, user_name, uid, queue, state, nodes, submitted, started, ended, exit_status, record)
SELECT key, id, name, user_name, 2000, 'default', 'Terminated', ARRAY[node], to_timestamp(submitted),
       to_timestamp(submitted + 1), to_timestamp(submitted + 600), exit_status,
       jsonb_build_object(
           'key', key, 'id', id, 'name', name, 'user', user_name, 'uid', 2000, 'queue', 'default',
           'state', 'Terminated', 'reason', 'it exited', 'submitted', submitted, 'started', submitted + 1,
           'ended', submitted + 600, 'exit_status', exit_status, 'command', 'python train.py',
           'shares', jsonb_build_array(jsonb_build_object('node', node, 'cpus', '[0, 1]'::jsonb)),
           'usage', '{"cpu_user": 900.5, "cpu_system": 3.5, "mem_peak": 2000000000}'::jsonb)
FROM made
"""
COMMANDS = [
    "status",
    "jobs",
    f"job {RARE}",
    "jobs --all user:rare",
    "jobs --all name:needle",
    "jobs --all node:spare",
    "jobs --all needle",
    "nodes",
    "queue list",
    "events",
    f"events --job {RARE}",
    "run --hold -- true",
]


def fill(dsn, first, last):
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(_FILL, {"first": first, "last": last, "rare": RARE})
        conn.execute("VACUUM ANALYZE jobs, events")


def milliseconds(work, runs=3):
    times = []
    for run in range(runs):
        start = time.perf_counter()
        work(run)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def first_item(corral, request, wanted=lambda item: True):
    with corral.client() as client, closing(client.stream(request)) as items:
        return next(filter(wanted, items))


def timings(corral):
    times = {"`corral up`": milliseconds(lambda _: corral.up(), runs=1)}
    for command in COMMANDS:
        times[f"`corral {command}`"] = milliseconds(lambda _, words=command: corral.cli(*words.split()))
    for name, text in {"every user": "", "one user": "user:user7", "failures": "exit>0"}.items():
        # Each run has a filter of its own, or it would find the last one's window.
        times[f"Window of finished jobs, {name}"] = milliseconds(
            lambda run, text=text: first_item(
                corral, WatchJobs(filter=f"finished {text} -id:{run}"), lambda window: window.rows
            )
        )
    times["Summary"] = milliseconds(lambda _: first_item(corral, WatchSummary()))
    with corral.client() as client:
        start = time.perf_counter()
        listed = sum(map(len, client.stream(ListJobs(filter="finished"))))
        times["Every finished job, per 1,000"] = 1e6 * (time.perf_counter() - start) / listed
    return times


def peak_mebibytes(corral):
    status = Path(f"/proc/{corral.json('status')['server_pid']}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure():
    found = []
    with empty_database() as dsn, Corral(f'[database]\ndsn = "{dsn}"\n') as corral:
        corral.up()
        first = 1
        for size in SIZES:
            corral.down()
            fill(dsn, first, first + size - 1 - (SIZES[0] if found else 0))
            found.append((timings(corral), peak_mebibytes(corral)))
            first = int(corral.run("--hold", "--", "true")) + 1
    (small, small_memory), (large, large_memory) = found
    measures = [(name, "ms", large[name], small[name]) for name in large]
    # Ten times the data may cost ten times as much, and no more.
    return [
        Figure(f"{name}, a million stored", unit, value, "100,000 stored:", before, times_better=0.1)
        for name, unit, value, before in [
            *measures,
            ("Server's peak memory", "MiB", large_memory, small_memory),
        ]
    ]
