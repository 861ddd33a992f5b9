"""Checks every node, and keeps the checker's verdict in step with the results."""

import asyncio
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Container
from contextlib import suppress
from functools import partial

from backend.api.health import CheckNodes, CheckResult, NodeChecks
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes
from backend.config.health import UNREACHABLE
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet, Unreachable
from backend.model.errors import CorralError
from backend.model.nodes import NodeState, Source
from backend.model.text import printable
from backend.server.findings import Examination, Seen
from backend.server.routes import Call, Routes
from backend.store.change import Change
from backend.store.ledger import Ledger
from backend.tasks import Background, as_finished

TICK_SECONDS = 1.0
_AGENT = "agent"  # stands for the checks when the agent is there but does not do them


def failing(checks: NodeChecks) -> list[str]:
    return [result.name for result in checks.results if result.status == "failed"]


def describe_failures(checks: NodeChecks) -> str:
    return "; ".join(f"{r.name}: {r.message}" for r in checks.results if r.status == "failed")


class Checker:
    def __init__(self, settings: Settings, ledger: Ledger, fleet: Fleet, cluster: Cluster) -> None:
        self.latest: dict[str, NodeChecks] = {}
        self.boot_ids: dict[str, str] = {}
        self.held: Container[str] = ()  # being healed: a pass does not return them to service
        self.on_result: Callable[[str], None] = lambda node: None
        self._settings = settings
        self._ledger = ledger
        self._fleet = fleet
        self._cluster = cluster
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._recorded: dict[str, list[str]] = {}  # the checks that each verdict names
        self._due: dict[str, float] = {}
        self._background = Background()
        fleet.on_connect(self._connected)

    def routes(self) -> Routes:
        return {CheckNodes: self._check_nodes}

    async def run(self) -> None:
        try:
            while True:
                interval = self._settings.config.health.interval
                await asyncio.sleep(min(TICK_SECONDS, interval))
                now = time.monotonic()
                for node, due in self._due.items():
                    # A reload may have shortened the interval.
                    if not now < due <= now + interval and not self._turns[node].locked():
                        self._schedule(node)
                        if self._fleet.connected(node):
                            self._background.spawn(self.check(node, routine=True))
        finally:
            await self._background.cancel()

    async def check(self, node: str, *, routine: bool = False) -> NodeChecks:
        """A round that begins after this call. A silent node fails, but only the heartbeat records that."""
        async with self._turns[node]:
            began = time.time()
            examination = Examination(self._settings.config.health, node)
            try:
                seen = await self._fleet.call(
                    node,
                    "check",
                    examination.request() | {"routine": routine},
                    timeout=examination.seconds,
                    type=Seen,
                )
                results = examination.judge(seen, self._fleet.clock_offset(node))
                self.boot_ids[node] = seen.boot_id
            except CorralError as error:
                name = UNREACHABLE if isinstance(error, Unreachable) else _AGENT
                results = [CheckResult(name=name, status="failed", message=printable(str(error)))]
            passed = all(result.status != "failed" for result in results)
            checks = self.latest[node] = NodeChecks(node=node, time=began, passed=passed, results=results)
            self.on_result(node)
            if results and results[0].name == UNREACHABLE:
                return checks
            with suppress(CorralError):  # the next round tries again
                await (self._record_pass(checks) if passed else self._record_failure(checks))
            return checks

    async def survey(self, since: float) -> None:
        """Checks the nodes that have not been checked since then."""
        old = [node for node, checks in self.latest.items() if checks.time < since]
        await asyncio.gather(*(self.check(node) for node in old if self._fleet.connected(node)))

    async def _connected(self, node: str, answer: object) -> None:
        self._schedule(node)
        self._background.spawn(self.check(node))

    def _schedule(self, node: str) -> None:
        # Each node has its own moment in the interval, so that they are never all checked at once.
        interval, now = self._settings.config.health.interval, time.monotonic()
        moment = zlib.crc32(node.encode()) / 2**32 * interval
        self._due[node] = now + interval - (now - moment) % interval

    async def _record_failure(self, checks: NodeChecks) -> None:
        node, names = checks.node, failing(checks)
        reason = f"failed check {describe_failures(checks)}"

        def decide(change: Change) -> None:
            fresh = change.give_verdict(node, Source.CHECKER, NodeState.SUSPECTED, reason)
            if fresh or self._recorded.get(node, names) != names:
                change.event("CHECK_FAILED", reason, nodes=[node])
                change.notify("Suspected nodes", reason, nodes=[node])

        if not self._has_verdict(node) or self._recorded.get(node) != names:
            await self._ledger.commit(decide)
            self._recorded[node] = names
        await self._cluster.drain_for_health(node, reason)

    async def _record_pass(self, checks: NodeChecks) -> None:
        node = checks.node
        self._recorded[node] = []
        if self._has_verdict(node) and node not in self.held:
            await self._ledger.commit(partial(self._lift, checks))
        if not self._has_verdict(node) and node not in self.held:
            await self._cluster.lift_health_drain(node)

    def _lift(self, checks: NodeChecks, change: Change) -> None:
        node = change.node(checks.node)
        verdict = node and node.verdict_of(Source.CHECKER)
        # A round says nothing of what went wrong after it began.
        if verdict and not checks.time < verdict.since <= change.now and checks.node not in self.held:
            change.lift_verdict(checks.node, Source.CHECKER)
            change.event("CHECKS_PASSED", "passes its checks again", nodes=[checks.node])
            change.notify("Nodes are back", "they pass their checks again", nodes=[checks.node])

    def _has_verdict(self, name: str) -> bool:
        node = self._ledger.node(name)
        return node is not None and node.verdict_of(Source.CHECKER) is not None

    async def _check_nodes(self, call: Call, request: CheckNodes) -> AsyncIterator[NodeChecks]:
        self._cluster.must_allow(call.caller, "check")
        async for checks in as_finished(map(self.check, known_nodes(self._ledger, request.nodes))):
            yield checks
