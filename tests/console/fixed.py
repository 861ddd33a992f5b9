"""A stand-in for the server whose data never changes, so that pictures of the screens can be compared."""

import asyncio
import math

from backend.api import health, history, jobs, nodes, server
from backend.api.request import Outcome
from backend.model.events import Event
from backend.model.jobs import ENDED, Ask, JobState, Share, Task, Usage
from backend.model.nodes import Cpu, Hardware, NodeState, Source, Verdict

NOW = 1_700_000_000
GIB = 1 << 30
SCRATCH = "check scratch failed: /scratch is not writable"


def wave(count, top, period):
    return [round(top * (0.55 + 0.4 * math.sin(index / period)), 2) for index in range(count)]


def job(key, name, user, state=JobState.RUNNING, reason="", on=(), cpus=8, mem=None, **more):
    if on and state not in ENDED:
        busy = 0 if "idle" in more.get("flags", ()) or state is JobState.SUSPENDED else cpus
        trend = wave(20, busy, 1 + key % 4)
        more |= {"cpu": trend[-1], "cpu_recent": trend, "mem": mem, "mem_recent": [mem] * 20, "mem_peak": mem}
        more |= {"mem_fraction": mem / len(on) / (32 * GIB), "time_left": 14400 - 90 * key}
    if on:
        more |= {
            "started": NOW - 90 * key,
            "run_seconds": 90 * key,
            "mem_limit": 32 * GIB,
            "time_limit": 14400,
        }
    return jobs.JobRow(
        key=key,
        id=str(key),
        name=name,
        user=user,
        queue="batch",
        state=state,
        reason=reason,
        submitted=NOW - 100 * key,
        nodes=list(on),
        cpus=cpus,
        **more,
    )


JOBS = [
    job(11, "climate", "ana", on=["n0001", "n0002"], cpus=16, mem=20 * GIB),
    job(
        12, "training", "ben", on=["n0001"], mem=30 * GIB, flags=("near-limit",), forecast="limit in about 4m"
    ),
    job(13, "notebook", "ana", on=["n0001"], cpus=4, mem=GIB, flags=("idle", "underused")),
    job(14, "render", "cho", JobState.SUSPENDED, "suspended by root", ["n0004"], mem=6 * GIB),
    job(15, "run[/ x[b 模拟", "ben", JobState.WAITING, "waits for 64 CPUs", cpus=64),
    job(
        16,
        "align",
        "cho",
        JobState.ERROR,
        "killed at its memory limit of 32 GiB",
        ["n0002"],
        exit_status=137,
        ended=NOW - 30,
        mem_peak=32 * GIB,
    ),
]


def node(number):
    out = {"state": NodeState.SUSPECTED, "reason": SCRATCH} if number in (3, 517, 518) else {}
    fields = {"state": NodeState.ALIVE, "reason": "swap fan" * (number == 40), "drained": number == 40} | out
    return nodes.NodeRow(
        name=f"n{number:04}",
        containment="cgroup2",
        jobs=number % 4,
        cpus=32,
        cpus_taken=20,
        cpu=number * 7 % 32,
        mem=(number * 61 % 64) * GIB,
        mem_total=64 * GIB,
        **fields,
    )


NODES = [node(number) for number in range(1, 1001)]
EVENTS = [
    Event(id=number, time=NOW - age, type=kind, job=job_id, job_key=None, nodes=on, actor=actor, message=text)
    for number, (age, kind, job_id, on, actor, text) in enumerate(
        [
            (300, "NODE_SUSPECTED", None, ("n0003",), "corral", SCRATCH),
            (80, "HOLD_RUNNING_JOB", "14", ("n0004",), "root", "suspended by root"),
            (30, "MEMORY_LIMIT", "16", ("n0002",), "corral", "killed at its memory limit of 32 GiB"),
        ]
    )
]
OUTPUT = b"".join(b"epoch %d: loss %.3f\n" % (epoch, 1 / epoch) for epoch in range(1, 60))


def window(kind, rows, request, identity):
    rows = sorted(rows, key=lambda row: getattr(row, request.sort) or 0, reverse=request.descending)
    at = next((at for at, row in enumerate(rows) if identity(row) == request.anchor), None)
    offset = request.offset if at is None else max(0, at - request.anchor_row)
    return kind(total=len(rows), offset=offset, rows=rows[offset : offset + request.limit], anchor_at=at)


def graphs(request):
    tops = {"cpu": ("cores", 8), "mem": ("bytes", 30 * GIB)}
    lines = [
        history.Line(metric=history.Metric(name, unit), node=None, values=wave(int(request.span), top, 9))
        for name, (unit, top) in tops.items()
    ]
    return history.Graphs(start=(request.end or NOW) - request.span, step=1, lines=lines, available=[])


def job_detail(row):
    return jobs.JobDetail(
        row=row,
        ask=Ask(cpus=row.cpus),
        shares=tuple(Share(name, tuple(range(8))) for name in row.nodes),
        pauses=((NOW - 90, NOW - 50),),
        usage=None,
        efficiency=jobs.Efficiency(cpu=0.62, mem=0.94, time=0.1),
        tasks=(Task(step=0, task=0, node="n0001", name="python", usage=Usage(cpu_user=3600, mem_peak=GIB)),),
        mine=True,
        command="python train.py --epochs 90",
        directory="/home/ben",
        output="/home/ben/train.out",
    )


def node_detail(name):
    row = next(row for row in NODES if row.name == name)
    cpus = tuple(Cpu(cpu, cpu % 16, cpu % 16 // 8, cpu % 16 // 8, (0,)) for cpu in range(32))
    verdict = Verdict(
        source=Source.CHECKER, state=row.state, reason=row.reason, actor="corral", since=NOW - 300
    )
    here = [job for job in JOBS if name in job.nodes and job.state not in ENDED]
    holders = {cpu: [job.id] for at, job in enumerate(here) for cpu in range(32) if cpu % 16 // 4 == at}
    return nodes.NodeDetail(
        row=row,
        hardware=Hardware(cpus=cpus, memory=64 * GIB, numa_memory={0: 32 * GIB, 1: 32 * GIB}),
        verdicts=(verdict,) * (row.state is not NodeState.ALIVE),
        drain=None,
        jobs=here,
        holders=holders,
        loads={cpu: (cpu * 37 % 100) / 100 * (cpu in holders) for cpu in range(32)},
    )


def node_health(name):
    broken = name == "n0003"
    results = [
        health.CheckResult(name="mounts", status="ok", message="4 mounts answer"),
        health.CheckResult(
            name="scratch", status="failed" if broken else "ok", message="not writable" * broken
        ),
    ]
    told = [("step", "remount"), ("output", "mount: no route to host"), ("failed", "no step mended it")]
    lines = [health.HealLine(node=name, time=NOW, kind=kind, text=text) for kind, text in told]
    run = health.HealRun(
        id=1, node=name, actor="root", started=NOW - 99, ended=NOW - 90, healed=False, lines=lines
    )
    checks = health.NodeChecks(node=name, time=NOW - 5, passed=not broken, results=results)
    return health.NodeHealth(checks=checks, runs=[run] * broken)


class FixedServer:
    """Also its own client. `actions` has what the console asked to be done."""

    def __init__(self, refusals=None):
        self.jobs = list(JOBS)
        self.actions = []
        self.session = server.Session(
            version="1", user="root", admin=True, kind="native", refusals=refusals or {}, retention=86400 * 30
        )
        self._changed = asyncio.Event()

    async def connect(self):
        return self

    def close(self):
        pass

    def set_jobs(self, rows):
        self.jobs = rows
        self._changed.set()
        self._changed = asyncio.Event()

    async def call(self, request):
        return self.answer(request)

    async def stream(self, request):
        await asyncio.sleep(0)
        yield self.answer(request)
        while isinstance(request, jobs.WatchJobs):
            await self._changed.wait()
            yield self.answer(request)

    def answer(self, request):
        match request:
            case server.Hello():
                return self.session
            case server.WatchSummary():
                alerts = [
                    server.Alert(level="critical", text="3 nodes suspected", view="nodes"),
                    server.Alert(level="warning", text="1 job near its limit", view="jobs"),
                ]
                return server.Summary(
                    jobs={"Running": 3, "Suspended": 1, "Waiting": 1},
                    nodes={"Alive": 997, "Suspected": 3},
                    drained=1,
                    cpus=32000,
                    cpus_taken=20000,
                    cpu=15500,
                    mem=31500 * GIB,
                    mem_total=64000 * GIB,
                    alerts=alerts,
                    banner=None,
                )
            case jobs.WatchJobs():
                on = request.node or request.filter.strip().removeprefix("node:")
                rows = [
                    j
                    for j in self.jobs
                    if (request.finished or j.state not in ENDED) and on in ["", *j.nodes]
                ]
                return window(jobs.JobWindow, rows, request, lambda row: row.key)
            case jobs.WatchGroups():
                sums = {"jobs": 2, "running": 2, "waiting": 0, "cpus": 20, "cpu": 14.5, "mem": 21 * GIB}
                return [jobs.GroupRow(name=name, **sums) for name in ("ana", "ben")]
            case nodes.WatchNodes():
                return window(nodes.NodeWindow, NODES, request, lambda row: row.name)
            case nodes.WatchNodeMap():
                cells = [
                    nodes.NodeCell(
                        row.name, row.state, row.drained, row.cpu * 100 // 32, row.mem * 100 // row.mem_total
                    )
                    for row in NODES
                ]
                troubles = [
                    nodes.Trouble("n[0003,0517-0518]", 3, "Suspected", SCRATCH),
                    nodes.Trouble("n0040", 1, "Drained", "swap fan"),
                ]
                return nodes.NodeMap(cells=cells, troubles=troubles)
            case nodes.ListQueues():
                usual = {"priority": 0, "scheduler_state": None, "waiting": 1, "running": 3}
                return [
                    nodes.QueueRow(name="batch", started=True, reason="", **usual),
                    nodes.QueueRow(name="long", started=False, reason="stopped by root", **usual),
                ]
            case server.ListEvents():
                return [
                    e for e in EVENTS if request.job in (None, e.job) and request.node in (None, *e.nodes)
                ]
            case history.ShowGraphs():
                return graphs(request)
            case jobs.ShowJob():
                return job_detail(next(row for row in self.jobs + JOBS if row.id == request.id))
            case nodes.ShowNode():
                return node_detail(request.name)
            case health.ShowHealth():
                return node_health(request.node)
            case jobs.ListProcesses():
                tree = [(70, 1, "sh"), (71, 70, "python"), (72, 71, "a) R 7 (b"), (73, 71, "loader")]
                found = [
                    jobs.Process(node="n0001", pid=pid, ppid=ppid, name=name, state="R", cpu=1.5, rss=GIB)
                    for pid, ppid, name in tree
                ]
                return jobs.Processes(processes=found)
            case jobs.ReadOutput():
                return jobs.Output(offset=0, data=OUTPUT, size=len(OUTPUT))
        self.actions.append(request)
        return Outcome("12", True, "done")
