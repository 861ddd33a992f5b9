"""Runs the playbook on nodes, tells those who watch, and stores what happened."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from backend.api.health import HealLine, HealNodes, HealRun, LineKind, NodeHealth, ShowHealth
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.model.callers import SYSTEM
from backend.model.errors import CorralError
from backend.model.nodes import Source
from backend.server.health import Checker
from backend.server.playbook import Playbook, Workshop
from backend.server.routes import Call, Routes
from backend.store.change import Change
from backend.store.heal_runs import HealRuns
from backend.store.ledger import Ledger
from backend.tasks import Background

log = logging.getLogger(__name__)

SERVER_STEPS_AT_ONCE = 32
OUTPUT_LINES = 500  # kept of each step
SAVE_SECONDS = 2.0
FOLLOW_SECONDS = 0.1
INTERRUPTED = "interrupted, as the server stopped"


def attempts_mark(node: str) -> str:
    return f"healing-attempts:{node}"


class Healer:
    def __init__(
        self, settings: Settings, ledger: Ledger, fleet: Fleet, cluster: Cluster, checker: Checker
    ) -> None:
        self.active: dict[str, HealRun] = {}
        self._ledger = ledger
        self._cluster = cluster
        self._checker = checker
        self._workshop = Workshop(
            settings, ledger, fleet, cluster, checker, asyncio.Semaphore(SERVER_STEPS_AT_ONCE)
        )
        self._runs = HealRuns(ledger.database)
        self._background = Background()
        self._revisions: Counter[str] = Counter()
        self._output_lines: Counter[str] = Counter()
        self._unsaved: dict[int, HealRun] = {}
        self._born = time.time()
        checker.held = self.active
        checker.on_result = lambda node: self._revisions.update([node])

    def routes(self) -> Routes:
        return {HealNodes: self._heal_nodes, ShowHealth: self._show}

    def is_healing(self, node: str) -> bool:
        return node in self.active

    async def run(self) -> None:
        for run in await self._runs.unfinished():
            if run.started < self._born:
                self._end(run, False, INTERRUPTED)
                await self._save(run)
        try:
            while True:
                await asyncio.sleep(SAVE_SECONDS)
                for run in list(self._unsaved.values()):
                    await self._save(run)
        finally:
            await self._background.cancel()

    def start(
        self,
        node: str,
        actor: str,
        count: Callable[[Change], None],
        objection: Callable[[], str | None] = lambda: None,
    ) -> HealRun:
        """`count` is committed with the start, before any step."""
        run = HealRun(id=0, node=node, actor=actor, started=time.time(), ended=None, healed=None, lines=[])
        self.active[node] = run
        playbook = Playbook(self._workshop, node, partial(self._say, run), objection)
        self._background.spawn(self._heal(run, playbook, count))
        return run

    async def _heal(self, run: HealRun, playbook: Playbook, count: Callable[[Change], None]) -> None:
        node = run.node
        attempts = self._ledger.marked(attempts_mark(node))
        blamed = playbook.node.verdict_of(Source.EVENT) or playbook.node.verdict_of(Source.SCHEDULER)

        def begin(change: Change) -> None:
            count(change)
            change.event(
                "HEALING_STARTED", playbook.node.reason or "on request", nodes=[node], actor=run.actor
            )
            playbook.take_out(change)

        def succeed(change: Change) -> str:
            change.lift_verdict(node, Source.CHECKER)
            change.lift_verdict(node, Source.EVENT)
            steps = ", ".join(playbook.steps_run)
            text = f"healed by {steps}" if steps else "passes its checks; no step was run"
            if run.actor == SYSTEM and not steps and not blamed:
                change.mark(attempts_mark(node), attempts)  # it recovered by itself, which costs no attempt
            change.event("NODE_HEALED", text, nodes=[node], actor=run.actor)
            if steps or run.actor == SYSTEM:
                change.notify("Healed nodes", text, nodes=[node])
            return text

        def fail(change: Change) -> None:
            change.event("HEALING_FAILED", text, nodes=[node], actor=run.actor)
            change.notify("Healing failed", text, nodes=[node])

        try:
            await self._runs.add(run)
            await self._ledger.commit(begin)
            await playbook.run()
            await self._cluster.revive(node)
            healed, text = True, await self._ledger.insist(succeed)
            await self._cluster.lift_health_drain(node)
            text += self._what_remains(playbook)
        except Exception as error:
            if not isinstance(error, CorralError):
                log.exception("healing %s failed", node)
            healed, text = False, str(error)
            with suppress(CorralError):
                await self._ledger.commit(fail)
        ended = replace(run, lines=list(run.lines))
        self._end(ended, healed, text)
        await self._save(ended)  # before anyone hears of the end, so that they find it stored
        run.lines, run.ended, run.healed = ended.lines, ended.ended, ended.healed
        del self.active[node]
        self._revisions[node] += 1

    def _what_remains(self, playbook: Playbook) -> str:
        node = playbook.node
        if verdict := node.verdict_of(Source.ADMIN) or node.verdict_of(Source.SCHEDULER):
            undo = f"corral node state {node.name} Alive"
            return f"; it stays {verdict.state}, as {verdict.actor} set it: `{undo}`"
        if node.drain:
            return f"; it stays drained, as {node.drain.actor} set it: `corral node undrain {node.name}`"
        return ""

    def _say(self, run: HealRun, kind: LineKind, text: str) -> None:
        node = run.node
        said = self._output_lines[node] = self._output_lines[node] + 1 if kind == "output" else 0
        if said > OUTPUT_LINES + 1:
            return
        text = f"[output cut at {OUTPUT_LINES} lines]" if said > OUTPUT_LINES else text
        run.lines.append(HealLine(node=node, time=time.time(), kind=kind, text=text))
        self._unsaved[run.id] = run
        self._revisions[node] += 1

    def _end(self, run: HealRun, healed: bool, text: str) -> None:
        self._say(run, "healed" if healed else "failed", text)
        run.ended, run.healed = time.time(), healed

    async def _save(self, run: HealRun) -> None:
        self._unsaved.pop(run.id, None)
        try:
            await self._runs.save(run)
        except CorralError:
            self._unsaved.setdefault(run.id, run)

    async def _heal_nodes(self, call: Call, request: HealNodes) -> AsyncIterator[HealLine]:
        self._cluster.must_allow(call.caller, "heal")
        nodes = known_nodes(self._ledger, request.nodes)
        if request.dry_run:
            for node in nodes:
                for text in Playbook(self._workshop, node, lambda kind, text: None).plan():
                    yield HealLine(node=node, time=time.time(), kind="plan", text=text)
            return
        self._ledger.must_be_writable()
        # A person has now looked, so automatic healing may start afresh. A run under way is joined.
        runs = {
            node: self.active.get(node) or self.start(node, call.caller.name, partial(_forget_attempts, node))
            for node in nodes
        }
        told = dict.fromkeys(runs, 0)
        while runs:
            await asyncio.sleep(FOLLOW_SECONDS)
            for node, run in list(runs.items()):
                if run.ended is not None:
                    del runs[node]
                for line in run.lines[told[node] :]:
                    told[node] += 1
                    yield line

    async def _show(self, call: Call, request: ShowHealth) -> AsyncIterator[NodeHealth]:
        node, *others = known_nodes(self._ledger, request.node)
        if others:
            raise CorralError("name one node")
        stored: list[HealRun] = []
        read_for: object = ()
        while True:
            revision, active = self._revisions[node], self.active.get(node)
            if active is None or active is not read_for:
                with suppress(CorralError):
                    stored, read_for = await self._runs.of_node(node), active
            runs = [active, *(run for run in stored if run.started != active.started)] if active else stored
            if not call.caller.admin:
                runs = [replace(run, lines=[]) for run in runs]
            yield NodeHealth(checks=self._checker.latest.get(node), runs=runs)
            if not request.follow:
                return
            while self._revisions[node] == revision:
                await asyncio.sleep(2 * FOLLOW_SECONDS)


def _forget_attempts(node: str, change: Change) -> None:
    if change.marked(attempts_mark(node)):
        change.mark(attempts_mark(node), None)
