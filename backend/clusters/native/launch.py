"""Takes a Launching job to Running. After a crash it starts over; the agents do nothing twice."""

import asyncio

from backend.agent import node_runs
from backend.agent.protocol import Prepare
from backend.clusters.native.consequences import mark_running, raise_event
from backend.clusters.native.context import Context, limits_of, places_of
from backend.clusters.native.hooks import run_hook
from backend.clusters.native.job_keys import SECRET_MARK, key_of
from backend.clusters.native.links import Failures, describe, on_each
from backend.clusters.native.terminals import Terminals
from backend.fleet.errors import AgentRefusal, AgentTimeout, Unreachable
from backend.model.errors import CorralError
from backend.model.jobs import Job, JobState, Launch
from backend.model.rules import RULES, Blame
from backend.store.change import Change

LAUNCHING = JobState.LAUNCHING


def _event_of(error: CorralError, on_first_node: bool) -> str:
    if isinstance(error, AgentTimeout):
        event = "SSH_TRANSFER_TIMEOUT"
    elif isinstance(error, Unreachable):
        event = "PING_CHECKER_NODE_SUSPECTED"
    else:
        event = (isinstance(error, AgentRefusal) and error.event) or "CPUSET_ERROR"
    # Some rules blame the first node whichever failed; name the right one instead.
    misdirected = event not in RULES or (RULES[event].blames is Blame.FIRST and not on_first_node)
    return "CPUSET_ERROR" if misdirected else event


class Launcher:
    def __init__(self, context: Context, terminals: Terminals) -> None:
        self._context = context
        self._terminals = terminals

    async def launch(self, job: Job) -> None:
        context = self._context
        if not job.control.start_sent and not await self._server_prologue(job):
            return
        if not places_of(job):
            return await context.record(job, LAUNCHING, mark_running)
        reading = context.background.spawn(context.ledger.launch_of(job))
        # Once the command may be running, every node has been prepared, and asking again could only fail it.
        while not job.control.start_sent and (failures := await self._prepare(job)):
            await context.record(job, LAUNCHING, lambda change, job: self._failed(change, job, failures))
            if (job := context.latest(job)).state is not LAUNCHING:
                return
        if (launch := await reading) is None:
            return await self._fail(job, "USER_ERROR", "its command is no longer stored")
        if job.ask.interactive and not job.control.start_sent:
            try:
                async with asyncio.timeout(context.config.jobs.launch_timeout):
                    await self._terminals.opened(job)
            except TimeoutError:
                return await self._fail(job, "USER_ERROR", "no terminal attached to this interactive job")
        await self._start(job, launch)

    async def _fail(self, job: Job, event: str, message: str) -> None:
        await self._context.record(
            job, LAUNCHING, lambda change, job: raise_event(change, event, message, job=job)
        )

    async def _server_prologue(self, job: Job) -> bool:
        hooks = self._context.config.hooks
        failure = await run_hook("server prologue", hooks.server_prologue, hooks.timeout, job)
        if failure is None:
            return True

        def decide(change: Change, job: Job) -> None:
            if failure.could_not_run:
                raise_event(change, "SERVER_PROLOGUE_ERROR", failure.message, job=job)
            event = "SERVER_PROLOGUE_TIMEOUT" if failure.timed_out else "SERVER_PROLOGUE_EXIT_CODE_ERROR"
            raise_event(change, event, failure.message, job=job)

        await self._context.record(job, LAUNCHING, decide)
        return False

    async def _prepare(self, job: Job) -> Failures:
        context, shares = self._context, {share.node: share for share in job.shares}
        hooks = context.config.hooks
        timeout = context.config.jobs.launch_timeout + (hooks.timeout if hooks.node_prologue else 0)
        nodes = node_runs.pack((share.node, len(share.cpus)) for share in job.shares)
        names = job.nodes
        key = key_of(job, context.ledger.marks[SECRET_MARK]) if len(names) > 1 else None

        async def prepare(node: str) -> None:
            share = shares[node]
            request = Prepare(
                job=job.id,
                uid=job.uid,
                gid=job.control.gid,
                user=job.user,
                cpus=list(share.cpus),
                mems=list(share.mems),
                devices=list(share.devices),
                limits=limits_of(job.ask),
                on_limit=job.ask.on_limit,
                nodes=nodes,
                key=key and {**key, "hosts": context.links.fleet.job_hosts(names, node)},
                temp_uid=job.control.temp_uid,
            )
            await context.links.ask(node, "prepare", request, timeout)

        return (await on_each(shares, prepare))[1]

    def _failed(self, change: Change, job: Job, failures: Failures) -> None:
        by_event: dict[str, Failures] = {}
        for node, error in failures.items():
            by_event.setdefault(_event_of(error, node == job.shares[0].node), {})[node] = error
        for event, failed in by_event.items():
            raise_event(change, event, f"could not be launched: {describe(failed)}", job=job, nodes=failed)
        job = change.job(job.key) or job
        if job.state is LAUNCHING:  # a reservation goes on with the nodes that are left
            if left := tuple(share for share in job.shares if share.node not in failures):
                change.put_job(job, shares=left)
            else:
                raise_event(
                    change, "RESERVATION_NO_NODE", "none of its reserved nodes could launch it", job=job
                )

    async def _start(self, job: Job, launch: Launch) -> None:
        context, first = self._context, job.shares[0].node
        await context.record(
            job, LAUNCHING, lambda change, job: change.put_job(job.with_control(start_sent=True))
        )
        if context.latest(job).state is not LAUNCHING:
            return
        request = {"job": job.id, "launch": launch, "output": job.output}
        try:
            await context.links.ask(first, "start", request, context.config.jobs.launch_timeout, grace=None)
        except CorralError as error:
            never_ran = isinstance(error, AgentRefusal) and error.event
            event = never_ran or (
                "LAUNCHING_OAREXEC_TIMEOUT" if isinstance(error, AgentTimeout) else "EXIT_VALUE_OAREXEC"
            )
            message = f"could not be started: {describe({first: error})}"

            def decide(change: Change, job: Job) -> None:
                job = change.put_job(job.with_control(start_sent=not never_ran))
                raise_event(change, event, message, job=job, nodes=[first])
                if (change.job(job.key) or job).state is LAUNCHING:  # a reservation that the rule spared
                    raise_event(change, "RESERVATION_NO_NODE", message, job=job)

            await context.record(job, LAUNCHING, decide)
        else:
            await context.record(job, LAUNCHING, mark_running)
