"""Slurm's commands."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import product

from backend.api.jobs import JobAction
from backend.api.nodes import NodeAction
from backend.clusters.attached import ids
from backend.clusters.attached.commands import Commands, chunks
from backend.clusters.attached.scheduler import NodeReport, Rights, Scheduler, Sighting, Sightings
from backend.clusters.slurm.jobs import JobReader, by_label, job_table
from backend.clusters.slurm.nodes import node_table, read_nodes
from backend.clusters.slurm.table import Table
from backend.model.errors import CorralError
from backend.model.jobs import QUEUED, Job, JobState
from backend.model.nodes import NodeState, Queue
from backend.model.nodesets import names_in
from backend.model.units import parse_cpu_list
from backend.tasks import in_own_thread

_PROGRAMS = ("squeue", "sinfo", "scontrol", "scancel")
_FIRST_WITH_SLUID = (26, 5)
_AT_ONCE = 200  # jobs or nodes in one command
_NODE_STATES = {NodeState.ALIVE: "resume", NodeState.SUSPECTED: "fail", NodeState.DEAD: "down"}
_FIXED = "Slurm cannot change a running job's {}: requeue it, then use `scontrol update`"


class Slurm(Scheduler):
    kind = "slurm"
    name = "Slurm"
    cgroup_advice = "slurm.conf needs ProctrackType=proctrack/cgroup"
    private: Collection[str] = ("jobs", "nodes", "partitions")  # until Slurm has said otherwise

    def __init__(self) -> None:
        self._commands = Commands(
            ("SLURM_CONF", "SLURM_CONF_SERVER", "LD_LIBRARY_PATH"),
            SLURM_TIME_FORMAT="%s",
            SLURM_BITSTR_LEN="0",  # or long task lists are cut
            TZ="UTC0",  # spares a look at /etc/localtime for each time printed
        )
        self._reader = JobReader()

    def check(self) -> None:
        if missing := [program for program in _PROGRAMS if not self._commands.has(program)]:
            raise CorralError(f"cannot attach to Slurm: {missing[0]} is not on PATH; run corral where it is")

    async def read_settings(self) -> None:
        text = (await self._commands.output("scontrol", "show", "config")).decode(errors="replace")
        settings = dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))
        if not {"PrivateData", "SLURM_VERSION"} <= settings.keys():
            raise CorralError("cannot read the output of `scontrol show config`")
        self.private = frozenset(settings["PrivateData"].lower().split(","))
        self.version = settings["SLURM_VERSION"]

    async def _job_table(self) -> Table:
        if not self.version:
            await self.read_settings()
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return job_table(with_sluid=release >= _FIRST_WITH_SLUID)

    def _squeue(self, table: Table) -> list[str]:
        return ["squeue", "--noheader", "--all", "--local", "--states=all", "--noconvert", table.option]

    async def read_jobs(self, unfinished: Collection[str]) -> Sightings:
        table = await self._job_table()
        output = await self._commands.output(*self._squeue(table))
        return await in_own_thread(lambda: by_label(self._reader.read(table, output)))

    async def read_job(self, number: str) -> Sightings:
        return by_label(await self._read_some(number))

    async def read_tasks(self, number: str) -> list[Job]:
        return [each.job for each in await self._read_some(number, "--array") if each.job.state in QUEUED]

    async def _read_some(self, number: str, *options: str) -> list[Sighting]:
        table = await self._job_table()
        finished = await self._commands.run(*self._squeue(table), *options, f"--jobs={number}")
        if finished.status and "Invalid job id" not in finished.errors:
            raise CorralError(f"squeue failed: {finished.complaint}")
        return await in_own_thread(lambda: JobReader().read(table, finished.output))

    async def read_nodes(self) -> tuple[list[NodeReport], list[Queue]]:
        table = node_table()
        options = ("--noheader", "--all", "--local", "--exact", "--noconvert", table.option)
        output = await self._commands.output("sinfo", *options)
        return await in_own_thread(lambda: read_nodes(table, output))

    def refusals(self) -> dict[str, str]:
        return {
            "run": "corral is attached to Slurm: submit with sbatch",
            "exec": "corral is attached to Slurm: start a step with `srun --jobid ID --overlap`",
            "set-mem": _FIXED.format("memory"),
            "set-cpus": _FIXED.format("CPUs"),
        }

    def granted_time(self, seconds: float) -> float:
        return 60.0 * math.ceil(seconds / 60)

    async def command_jobs(self, rights: Rights, jobs: list[Job], action: JobAction) -> dict[str, str]:
        held = [job for job in jobs if job.state is JobState.HOLD and action.verb == "resume"]
        others = [job for job in jobs if job.state is not JobState.HOLD or action.verb != "resume"]
        complaints: dict[str, str] = {}
        for verb, group in (("release", held), (action.verb, others)):
            # Waiting jobs go first, or they would start in the place of those just killed.
            in_order = sorted(group, key=lambda job: job.state not in QUEUED)
            for some in chunks([(job, id) for job in in_order for id in ids.plain(job.id)], _AT_ONCE):
                finished = await self._commands.run(*self._job_command(verb, some, action), rights=rights)
                names = {job.id: (job.id, job.labels[0]) for job, _ in some}
                complaints |= finished.complaints(names)
        return complaints

    def _job_command(self, verb: str, jobs: Sequence[tuple[Job, str]], action: JobAction) -> list[str]:
        targets = [target for _, target in jobs]
        if verb == "kill":
            # The parts of a waiting heterogeneous job come here together, and Slurm takes only their number.
            whole = {job.id: ids.family(job.id) for job, _ in jobs if "+" in job.id and job.state in QUEUED}
            return ["scancel", *dict.fromkeys(whole.get(target, target) for target in targets)]
        if verb == "signal":
            return ["scancel", "--full", f"--signal={action.signal}", *targets]
        if verb == "set":
            minutes = int(self.granted_time(action.time or 0) / 60)
            return ["scontrol", "update", f"JobId={','.join(targets)}", f"TimeLimit={minutes}"]
        return ["scontrol", verb, ",".join(targets)]

    async def clashes(self, resuming: list[Job], neighbours: Mapping[str, list[Job]]) -> dict[str, list[str]]:
        """Slurm gives a suspended job's cores away, and resumes it on them all the same."""
        cores: dict[str, set[tuple[str, int]]] = {}

        async def cores_of(job: Job) -> set[tuple[str, int]]:
            if job.id not in cores:
                cores[job.id] = await self._read_cores(job)
            return cores[job.id]

        clashes = {}
        running = {node: list(jobs) for node, jobs in neighbours.items()}
        for job in resuming:
            others = {other.id: other for node in job.nodes for other in running[node]}
            if found := [id for id, other in others.items() if await cores_of(job) & await cores_of(other)]:
                clashes[job.id] = found
            else:
                for node in job.nodes:
                    running[node].append(job)
        return clashes

    async def _read_cores(self, job: Job) -> set[tuple[str, int]]:
        """A job's name can add to this answer, which only makes corral ask before it resumes."""
        target = job.id if "_" in job.id or "+" in job.id else job.labels[0]
        text = (await self._commands.output("scontrol", "--details", "show", "job", target)).decode(
            errors="replace"
        )
        cores = set()
        for nodes, cpus in re.findall(r"^ +Nodes=(\S+) CPU_IDs=([\d,-]+)", text, re.MULTILINE):
            with suppress(CorralError):
                cores |= set(product(names_in(nodes) & set(job.nodes), parse_cpu_list(cpus)))
        return cores

    def check_node_action(self, action: NodeAction) -> None:
        if action.cpus:
            raise CorralError("Slurm has no state for single CPUs: drain the node instead")
        if action.verb == "state" and action.state not in _NODE_STATES:
            raise CorralError(f"Slurm has no {action.state} state: use Dead (its DOWN), or drain the node")

    async def command_nodes(self, nodes: list[NodeReport], action: NodeAction) -> dict[str, str]:
        state = _NODE_STATES[action.state] if action.state else action.verb
        reason = [] if state in ("resume", "undrain") else [f"Reason={action.reason}"]
        complaints: dict[str, str] = {}
        for names in chunks([node.name for node in nodes], _AT_ONCE):
            update = ("scontrol", "update", f"NodeName={','.join(names)}", f"State={state}", *reason)
            complaints |= (await self._commands.run(*update)).complaints(dict.fromkeys(names, ()))
        return complaints

    async def command_queue(self, name: str, started: bool) -> str | None:
        state = "UP" if started else "DOWN"
        finished = await self._commands.run("scontrol", "update", f"PartitionName={name}", f"State={state}")
        return finished.complaint if finished.status else None
