"""Acting on nodes and queues through the scheduler, and making sure that it happened."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from backend.api.nodes import NodeAction
from backend.api.request import Outcome
from backend.clusters.attached.node_mirror import NodeMirror
from backend.clusters.attached.poller import Poller
from backend.clusters.attached.scheduler import HEALTH_DRAIN, NodeReport, Scheduler
from backend.clusters.targets import listed_jobs
from backend.model.callers import SYSTEM
from backend.model.errors import CorralError
from backend.model.nodes import GIVEN_UP, Drain, NodeState, Source
from backend.model.text import printable
from backend.model.units import format_cpu_list
from backend.store.change import Change
from backend.store.ledger import Ledger

log = logging.getLogger(__name__)

PATIENCE = 30.0
_MAX_REASON = 200


def _reached(report: NodeReport, action: NodeAction) -> bool:
    if action.verb == "drain":
        return report.drained and report.reason in (None, action.reason)
    if action.verb == "undrain":
        return not (report.drained or report.partly_drained)
    out = {cpu: state for state, cpus in report.cpus_out for cpu in cpus}
    if action.cpus:
        return all(out.get(cpu, report.state) is action.state for cpu in action.cpus)
    return report.state is action.state and not out


def _mark_of(node: str) -> str:
    return f"health-drain:{node}"


class NodeActions:
    def __init__(self, ledger: Ledger, scheduler: Scheduler, mirror: NodeMirror, poller: Poller) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._mirror = mirror
        self._poller = poller
        self._busy: set[str] = set()  # with a drain for health

    async def act(self, actor: str, names: list[str], action: NodeAction) -> list[Outcome]:
        """An admin's action, which makes any drain there the admin's."""
        self._scheduler.check_node_action(action)
        await self._poller.read_nodes()
        refused = {name: outcome for name in names if (outcome := self._objection(name, action))}
        names = [name for name in names if name not in refused]
        await self._ledger.commit(lambda change: self._take_over(change, actor, names, action))
        return [*refused.values(), *await self._carry_out(actor, names, action)]

    def _objection(self, name: str, action: NodeAction) -> Outcome | None:
        if name not in self._mirror.reports:
            return Outcome(name, False, f"{self._scheduler.name} no longer has this node")
        victims = [
            job.id
            for job in self._ledger.jobs_on(name)
            for share in job.shares
            if share.node == name and not (action.cpus and set(action.cpus).isdisjoint(share.cpus))
        ]
        if action.state in GIVEN_UP and victims and not action.force:
            message = (
                f"{action.state} would kill {listed_jobs(victims)}; add --kill-jobs, or drain it instead"
            )
            return Outcome(name, False, message, needs_force=True)
        return None

    def _take_over(self, change: Change, actor: str, names: list[str], action: NodeAction) -> None:
        for name in names:
            node = change.node(name)
            if action.verb != "state" and change.marked(_mark_of(name)):
                change.mark(_mark_of(name), None)
            if node and node.drain and action.verb == "drain" and self._mirror.reports[name].reason is None:
                drain = Drain(reason=_reason(action, actor), actor=actor, since=node.drain.since)
                change.put_node(node, drain=drain)
                change.event("NODE_DRAINED", f"drained: {drain.reason}", nodes=[name], actor=actor)
            if action.state is NodeState.ALIVE and not action.cpus:
                lifted = [change.lift_verdict(name, source) for source in (Source.EVENT, Source.CHECKER)]
                if any(lifted):
                    change.event("NODE_STATE_CHANGED", "Alive", nodes=[name], actor=actor)

    async def _carry_out(self, actor: str, names: list[str], action: NodeAction) -> list[Outcome]:
        action = replace(action, reason=_reason(action, actor))
        before = {name: self._mirror.reports[name] for name in names}

        def reached(name: str) -> bool:
            return name in self._mirror.reports and _reached(self._mirror.reports[name], action)

        todo = [name for name in names if not reached(name)]
        complaints: dict[str, str] = {}
        self._mirror.requests |= dict.fromkeys(todo, (actor, action.reason))
        try:
            if todo:
                complaints = await self._scheduler.command_nodes([before[name] for name in todo], action)
                await self._await(lambda: all(reached(name) or name in complaints for name in todo))
        finally:
            for name in todo:
                self._mirror.requests.pop(name, None)
        return [self._outcome(before[name], action, reached(name), complaints.get(name)) for name in names]

    def _outcome(self, before: NodeReport, action: NodeAction, ok: bool, complaint: str | None) -> Outcome:
        name, scheduler = before.name, self._scheduler.name
        after = self._mirror.reports.get(name, before)
        if not ok:
            stays = f"{scheduler} took the request, but the node is still {after.word}"
            return Outcome(name, False, f"{scheduler} refused: {complaint}" if complaint else stays)
        if action.verb != "state":
            return Outcome(name, True, f"{action.verb}ed")
        part = f" on CPUs {format_cpu_list(action.cpus)}" if action.cpus else ""
        undrained = f"; {scheduler} lifted its drain too" if before.drained and not after.drained else ""
        return Outcome(name, True, f"is {action.state}{part}{undrained}")

    async def _await(self, done: Callable[[], bool]) -> None:
        deadline, pause = time.monotonic() + PATIENCE, 0.1
        while True:
            await self._poller.read_nodes()
            if done() or time.monotonic() > deadline:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2.0)

    async def set_queue(self, actor: str, name: str, started: bool) -> Outcome:
        word = "started" if started else "stopped"

        def reached() -> bool:
            queue = self._ledger.queue(name)
            return queue is not None and queue.started is started

        if complaint := await self._scheduler.command_queue(name, started):
            return Outcome(name, False, f"{self._scheduler.name} refused: {complaint}")
        asked = f"asked {self._scheduler.name} to {'start' if started else 'stop'} queue {name}"
        await self._ledger.commit(lambda change: change.event("QUEUE_REQUEST", asked, actor=actor))
        await self._await(reached)
        failed = f"{self._scheduler.name} took the request, but it has not {word}"
        return Outcome(name, reached(), word if reached() else failed)

    # Health. Nothing is written unless the node's state has just been read.

    async def drain_for_health(self, name: str, reason: str) -> None:
        def wanted() -> bool:
            report = self._mirror.reports.get(name)
            if report is None or report.drained or report.partly_drained or report.booting:
                return False
            return report.state is NodeState.ALIVE or not report.reason  # or its reason would be lost

        async def drain() -> None:
            action = NodeAction(verb="drain", reason=HEALTH_DRAIN + reason)
            mark = {"reason": _reason(action, SYSTEM)}
            await self._ledger.commit(lambda change: change.mark(_mark_of(name), mark))
            await self._must(name, action)
            since = self._mirror.reports[name].drained_since
            await self._ledger.commit(lambda change: change.mark(_mark_of(name), {**mark, "since": since}))

        await self._if_still(name, wanted, drain)

    async def lift_health_drain(self, name: str) -> None:
        async def lift() -> None:
            report, mark = self._mirror.reports[name], self._ledger.marked(_mark_of(name))
            if report.reason is None:
                ours = "since" in mark and mark["since"] == report.drained_since
            else:
                ours = report.reason == mark["reason"]
            if report.drained and ours:
                await self._must(name, NodeAction(verb="undrain"))
            await self._ledger.commit(lambda change: change.mark(_mark_of(name), None))

        await self._if_still(
            name, lambda: name in self._mirror.reports and bool(self._ledger.marked(_mark_of(name))), lift
        )

    async def _if_still(
        self, name: str, wanted: Callable[[], bool], work: Callable[[], Awaitable[None]]
    ) -> None:
        if name in self._busy or not wanted():
            return
        self._busy.add(name)
        try:
            await self._poller.read_nodes()
            if wanted():
                await work()
        except CorralError as error:
            log.warning("%s: its drain stays as it is: %s", name, error)
        finally:
            self._busy.discard(name)

    async def revive(self, name: str) -> None:
        await self._poller.read_nodes()
        report = self._mirror.reports.get(name)
        if report and report.own_doing and report.state is not NodeState.ALIVE:
            await self._must(name, NodeAction(verb="state", state=NodeState.ALIVE, cpus=report.cpus_in_state))

    async def _must(self, name: str, action: NodeAction) -> None:
        (outcome,) = await self._carry_out(SYSTEM, [name], action)
        if not outcome.ok:
            raise CorralError(outcome.message)


def _reason(action: NodeAction, actor: str) -> str:
    """One line, without the quotes that scontrol would strip."""
    text = " ".join(printable(action.reason).replace('"', "'").split())
    return text[:_MAX_REASON].strip() or f"{'drained' if action.verb == 'drain' else 'set'} by {actor}"
