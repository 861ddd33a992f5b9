"""OAR's database and commands."""

import asyncio
import math
import signal
from collections.abc import Collection, Sequence
from typing import Any, LiteralString

import psycopg
from msgspec import DecodeError
from psycopg.abc import Buffer
from psycopg.adapt import Loader

from backend.api.jobs import JobAction
from backend.api.nodes import NodeAction
from backend.clusters.attached.commands import TIMEOUT, Commands, chunks
from backend.clusters.attached.scheduler import LogEntry, NodeReport, Rights, Scheduler, Sighting, Sightings
from backend.clusters.detect import oar_conf_path, read_oar_conf
from backend.clusters.oar import queries, rows
from backend.model.errors import CorralError
from backend.model.jobs import Job, JobState
from backend.model.nodes import NodeState, Queue
from backend.model.text import printable
from backend.model.units import format_cpu_list
from backend.tasks import in_own_thread

_AT_ONCE = 200
_LATE_COMMITS = 100  # a job may become visible after some with higher ids
_VERBS = {"suspend": ("oarhold", "-r"), "hold": ("oarhold",), "resume": ("oarresume",), "kill": ("oardel",)}
_SIGNALS = {number.value: number.name.removeprefix("SIG") for number in signal.Signals}


class _LenientText(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).decode(errors="replace")


class Oar(Scheduler):
    kind = "oar"
    name = "OAR"
    cgroup_advice = (
        "oar.conf needs JOB_RESOURCE_MANAGER_PROPERTY_DB_FIELD and a resource manager that uses cgroups"
    )
    keeps_log = True
    guards_holds = False

    def __init__(self) -> None:
        self._commands = Commands(())
        self._conf: dict[str, str] = {}
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._asking = asyncio.Lock()
        self._known: dict[str, Sighting] = {}
        self._newest: int | None = None
        self._resources: dict[str, list[rows.Resource]] = {}

    def check(self) -> None:
        path = oar_conf_path()
        try:
            self._conf = read_oar_conf(path)
        except OSError as error:
            fix = "run corral on OAR's server or frontend, as root or oar"
            raise CorralError(f"cannot attach to OAR: {path}: {error.strerror}; {fix}") from None
        if self._conf.get("DB_TYPE", "Pg") != "Pg":
            raise CorralError(f"cannot attach to OAR: its database is not PostgreSQL (DB_TYPE in {path})")
        if not self._conf.get("DB_BASE_LOGIN_RO"):
            raise CorralError(f"cannot attach to OAR: {path} names no read-only account (DB_BASE_LOGIN_RO)")

    async def read_settings(self) -> None:
        self.check()

    async def _ask(self, query: LiteralString, **values: object) -> list[Any]:
        async with self._asking:
            try:
                async with asyncio.timeout(TIMEOUT):
                    self._connection = self._connection or await self._connect()
                    return await (await self._connection.execute(query, values, prepare=False)).fetchall()
            except (psycopg.Error, TimeoutError) as error:
                await self.close()
                cause = printable(str(error).partition("\n")[0]) or "no answer"
                raise CorralError(f"cannot read OAR's database: {cause}") from None

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        conf = self._conf
        connection = await psycopg.AsyncConnection.connect(
            host=conf.get("DB_HOSTNAME"),
            port=conf.get("DB_PORT") or None,
            dbname=conf.get("DB_BASE_NAME", "oar"),
            user=conf["DB_BASE_LOGIN_RO"],
            password=conf.get("DB_BASE_PASSWD_RO"),
            application_name="corral",
            client_encoding="UTF8",
            connect_timeout=10,
            options="-c default_transaction_read_only=on -c jit=off",
            autocommit=True,
        )
        if connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            # Such a database stores any bytes, and fails a whole query that asks for them as UTF-8.
            await connection.execute("SET client_encoding = SQL_ASCII")
            for type in ("text", "varchar"):
                connection.adapters.register_loader(type, _LenientText)
        return connection

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def read_jobs(self, unfinished: Collection[str]) -> Sightings:
        numbers = f"{{{','.join(unfinished)}}}"
        found = await self._ask(
            queries.JOBS, unfinished=numbers, newest=self._newest, recent=queries.RECENT_JOBS
        )
        self._known = await in_own_thread(lambda: self._parse(found))
        sightings = {sighting.job.id: sighting for sighting in self._known.values()}
        if sightings:
            self._newest = max(self._newest or 0, max(map(int, sightings)) - _LATE_COMMITS)
        return sightings

    async def read_job(self, number: str) -> Sightings:
        found = await self._ask(queries.JOB, number=number) if number.isdigit() else []
        return {each.job.id: each for each in (await in_own_thread(lambda: self._parse(found))).values()}

    def _parse(self, found: list[tuple[str]]) -> dict[str, Sighting]:
        try:
            return {text: self._known.get(text) or rows.sighting(text) for (text,) in found}
        except DecodeError as error:
            raise CorralError(f"cannot read a job in OAR's database: {error}") from None

    async def read_nodes(self) -> tuple[list[NodeReport], list[Queue]]:
        found = await self._ask(queries.RESOURCES)
        queues = [
            Queue(name=name, priority=priority, started=state == "Active", scheduler_state=state)
            for name, priority, state in await self._ask(queries.QUEUES)
        ]

        def parse() -> list[NodeReport]:
            self._resources = rows.by_node(map(rows.Resource._make, found))
            try:
                return [rows.report(name, resources) for name, resources in self._resources.items()]
            except ValueError as error:
                raise CorralError(f"cannot read a resource in OAR's database: {error}") from None

        return await in_own_thread(parse), queues

    async def read_log(self, after: int | None) -> list[LogEntry]:
        found = await self._ask(queries.EVENTS, after=after, recent=queries.RECENT_EVENTS)
        return [
            LogEntry(id, time, type, job, tuple(nodes), text) for id, time, type, job, nodes, text in found
        ]

    def refusals(self) -> dict[str, str]:
        refusals = {
            "run": "corral is attached to OAR: submit with oarsub",
            "exec": "corral is attached to OAR: enter a job with `oarsub -C ID`",
            "requeue": "OAR cannot requeue a job: kill it, then have its owner run `oarsub --resubmit ID`",
            "set-mem": "OAR jobs have no memory limit to change",
            "set-cpus": "OAR cannot change a job's resources",
        }
        if self._conf.get("WALLTIME_CHANGE_ENABLED", "").upper() != "YES":
            why = 'this OAR changes no walltimes: oar.conf needs WALLTIME_CHANGE_ENABLED="YES"'
            refusals |= {"set": why, "set-time": why}
        return refusals

    def granted_time(self, seconds: float) -> float:
        return float(math.ceil(seconds))

    async def command_jobs(self, rights: Rights, jobs: list[Job], action: JobAction) -> dict[str, str]:
        complaints: dict[str, str] = {}
        if action.verb == "set":
            minutes, seconds = divmod(math.ceil(action.time or 0), 60)
            for job in jobs:
                finished = await self._commands.run(
                    "oarwalltime", job.id, f"{minutes // 60}:{minutes % 60}:{seconds}", rights=rights
                )
                complaints |= finished.complaints({job.id: ()})
            return complaints
        if action.verb == "signal":
            name = _SIGNALS.get(action.signal or 0, str(action.signal))
            return await self._run_on(rights, ("oardel", "-s", name), jobs)
        return await self._run_on(rights, _VERBS[action.verb], jobs)

    async def hasten_kill(self, rights: Rights, jobs: list[Job]) -> dict[str, str]:
        """A frozen job cannot act on OAR's signal, and OAR would wait five minutes for it."""
        frozen = [job for job in jobs if job.state is JobState.SUSPENDED]
        return {
            id: f"will be killed after OAR's grace time, or once an admin resumes it (oarresume: {complaint})"
            for id, complaint in (await self._run_on(rights, ("oarresume",), frozen)).items()
        }

    async def _run_on(self, rights: Rights, command: Sequence[str], jobs: list[Job]) -> dict[str, str]:
        complaints: dict[str, str] = {}
        for some in chunks([job.id for job in jobs], _AT_ONCE):
            finished = await self._commands.run(*command, *some, rights=rights)
            complaints |= finished.complaints({id: (id,) for id in some})
        return complaints

    def explain_delay(self, job: Job, action: JobAction) -> str | None:
        if action.verb == "set":
            return f"OAR grants time only when no other job needs it; see `oarwalltime {job.id}`"
        if job.state is JobState.RESUMING:
            return "OAR thaws it only once no other job is on its resources"
        return None

    def resource_ids(self, node: str) -> list[int]:
        return [resource.id for resource in self._resources.get(node, ())]

    async def hurry(self, rights: Rights) -> None:
        """OAR puts off a scheduling round that comes too soon, and then sleeps for ten seconds."""
        if rights is None and self._commands.has("oarnotify"):
            await self._commands.run("oarnotify")

    def check_node_action(self, action: NodeAction) -> None:
        if action.state is NodeState.SUSPECTED:
            raise CorralError("only OAR itself suspects a node: drain it, or make it Absent")

    async def command_nodes(self, nodes: list[NodeReport], action: NodeAction) -> dict[str, str]:
        change = (
            ["-n", "-s", action.state] if action.state else ["-d", "on" if action.verb == "drain" else "off"]
        )
        complaints: dict[str, str] = {}
        if not action.cpus:
            for names in chunks([node.name for node in nodes], _AT_ONCE):
                finished = await self._commands.run(
                    "oarnodesetting", *change, *(f"--hostname={n}" for n in names)
                )
                complaints |= finished.complaints({name: (name,) for name in names})
            return complaints
        for node in nodes:
            held = {each.id: set(rows.cpus_of(each.cpuset)) for each in self._resources.get(node.name, ())}
            if missing := set(action.cpus).difference(*held.values()):
                complaints[node.name] = f"it has no resource with CPU {format_cpu_list(missing)}"
                continue
            chosen = [f"--resource={id}" for id, cpus in held.items() if not cpus.isdisjoint(action.cpus)]
            complaints |= (await self._commands.run("oarnodesetting", *change, *chosen)).complaints(
                {node.name: ()}
            )
        return complaints

    async def command_queue(self, name: str, started: bool) -> str | None:
        program = "oarqueue" if self._commands.has("oarqueue") else "oarnotify"  # OAR 3, OAR 2
        finished = await self._commands.run(program, "-e" if started else "-d", name)
        return finished.complaint if finished.status else None
