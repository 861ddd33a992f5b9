"""Compares what each agent holds with the record, whenever it connects; and notes when it is lost."""

from typing import Any

from msgspec import Struct, ValidationError, convert

from backend.agent.protocol import DeviceSettings, JobSettings
from backend.clusters.native.clocks import Clocks
from backend.clusters.native.consequences import begin_ending
from backend.clusters.native.context import Context
from backend.clusters.native.finish import Finisher, Tally, raise_failures, read_tally
from backend.clusters.native.suspension import Suspension
from backend.clusters.targets import job_if_known
from backend.model.errors import CorralError
from backend.model.jobs import ENDED, FROZEN, ON_NODES, QUEUED, STARTED, Job, JobState
from backend.model.nodes import Hardware, NodeState, Source
from backend.model.nodesets import members
from backend.store.change import Change

MAX_ID_JUMP = 10**9  # so that one node's nonsense cannot use up the job ids


class Held(Struct):
    frozen: bool = False
    paused: bool = False
    overdue: bool = False


class Inventory(Struct):
    hardware: Hardware
    jobs: dict[str, Held]


class Reconciler:
    def __init__(self, context: Context, suspension: Suspension, finisher: Finisher, clocks: Clocks) -> None:
        self._clocks = clocks
        self._context = context
        self._suspension = suspension
        self._finisher = finisher
        self._expected: dict[str, list[Job]] = {}
        fleet = context.links.fleet
        fleet.provide("jobs", self._greeting)
        fleet.on_connect(self._connected)
        fleet.on_disconnect(self._lost)

    def _greeting(self, node: str) -> JobSettings:
        context, config = self._context, self._context.config
        context.links.greeting(node)
        # Noted now: a job that is launched while the answer travels is not missing from it.
        self._expected[node] = [
            job
            for job in context.ledger.jobs_on(node)
            if job.control.start_sent and job.state is not JobState.FINISHING
        ]
        return JobSettings(
            containment=config.cluster.containment,
            cgroup=config.cluster.cgroup,
            devices=[
                DeviceSettings(name=device.name, kind=device.kind, paths=list(device.paths))
                for device in config.devices
                if device.nodes is None or node in members(device.nodes)
            ],
            prologue=config.hooks.node_prologue,
            epilogue=config.hooks.node_epilogue,
            hook_timeout=float(config.hooks.timeout),
            kill_grace=float(config.jobs.kill_grace),
            freeze_timeout=float(config.jobs.freeze_timeout),
            cleanup_timeout=float(config.jobs.cleanup_timeout),
            max_processes=config.jobs.max_processes,
            tmp_root=config.jobs.tmp_root,
        )

    async def _connected(self, node: str, answer: dict[str, Any]) -> None:
        context = self._context
        try:
            inventory = convert(answer.get("jobs"), Inventory, strict=False)
        except ValidationError as error:
            self._lost(node, f"its agent cannot run jobs: {error}")
            raise CorralError(f"{node} cannot run jobs: {error}") from None
        context.ledger.must_be_writable()
        over, unknown = await self._sort_strangers(node, inventory)
        tallies = [(job, await self._remove(node, job)) for job in over]

        def decide(change: Change) -> None:
            self._end_missing(change, node, inventory)
            for job, tally in tallies:
                raise_failures(change, job, {node: tally})
            self._report_unknown(change, node, unknown)
            if record := change.node(node):
                change.put_node(record, hardware=inventory.hardware)
            if change.lift_verdict(node, Source.HEARTBEAT):
                change.event("NODE_RETURNED", "answers again", nodes=[node])
                change.notify("Nodes are back", "they answer again", nodes=[node])

        await context.ledger.commit(decide)
        if not context.links.fleet.connected(node):
            self._lost(node, context.links.fleet.error(node) or "the connection closed")
            return
        context.links.found(node)
        for job in context.ledger.jobs_on(node):
            held = inventory.jobs.get(job.id)
            if held and held.overdue:
                self._clocks.overdue(job, node)
            elif held and job.state in STARTED and not held.paused and held.frozen != (job.state in FROZEN):
                context.background.spawn(self._suspension.align(job, [node]))

    async def _sort_strangers(self, node: str, inventory: Inventory) -> tuple[list[Job], list[str]]:
        """Of the jobs that should not be there: those known to be over, and the ids of the rest."""
        ledger, over, unknown = self._context.ledger, [], []
        for id in inventory.jobs:
            job = await job_if_known(ledger, id)
            if job is None or job.state in QUEUED:
                unknown.append(id)
            elif job.state in ENDED or not ledger.is_on(job.key, node):
                # A reservation drops the nodes that fail its launch.
                if job.ask.at or node in job.nodes:
                    over.append(job)
                else:
                    unknown.append(id)
        return over, unknown

    async def _remove(self, node: str, job: Job) -> Tally:
        fleet, timeout = self._context.links.fleet, 2 * self._finisher.timeout
        answer = await fleet.call(node, "end", {"job": job.id, "note": job.reason}, timeout=timeout)
        await fleet.call(node, "forget", {"job": job.id})
        # A failure that was raised when the job ended is not raised again.
        return read_tally(node, answer) if node in job.control.unclean or node not in job.nodes else Tally()

    def _end_missing(self, change: Change, node: str, inventory: Inventory) -> None:
        before = record.hardware if (record := change.node(node)) else None
        rebooted = before is not None and before.boot_id != inventory.hardware.boot_id
        if rebooted:
            change.event("NODE_REBOOTED", "has rebooted", nodes=[node])
        reason = f"{node} rebooted" if rebooted else f"{node} no longer has it"
        for expected in self._expected.get(node, ()):
            job = change.job(expected.key)
            if job and job.id not in inventory.jobs and job.state in ON_NODES - {JobState.FINISHING}:
                change.event("JOB_LOST", reason, job=job, nodes=[node])
                begin_ending(change, job, JobState.ERROR, reason)

    def _report_unknown(self, change: Change, node: str, ids: list[str]) -> None:
        """Such as jobs that started after the backup which was restored. They are left running."""
        mark = f"unknown-jobs/{node}"
        told = change.marked(mark) or []
        for id in ids:
            if id in told:
                continue
            message = f"holds a job {id[:40]} that the record does not place there; it is left alone"
            change.event("UNKNOWN_JOB", message, nodes=[node])
            change.notify("Unknown jobs", message, nodes=[node])
            key = int(id) if id.isascii() and id.isdigit() and len(id) < 18 else 0
            if key < change.last_job + MAX_ID_JUMP:
                change.last_job = max(change.last_job, key)
            if (job := change.job(key)) and job.state in QUEUED:
                reason = f"held, because {node} already has a job {id}: it could run twice"
                change.move_job(job.with_control(held_by_admin=True), JobState.HOLD, reason)
        if told != ids:
            change.mark(mark, ids or None)

    def _lost(self, node: str, reason: str) -> None:
        context = self._context
        context.links.lost(node)

        def decide(change: Change) -> None:
            if not context.links.ready(node) and change.give_verdict(
                node, Source.HEARTBEAT, NodeState.SUSPECTED, reason
            ):
                change.event("NODE_UNREACHABLE", reason, nodes=[node])
                change.notify("Suspected nodes", f"NODE_UNREACHABLE: {reason}", nodes=[node])

        context.background.spawn(context.ledger.insist(decide))
