"""Decides when a node is healed without being asked, and when that would do more harm than good."""

import asyncio
import time
from bisect import bisect_right
from contextlib import suppress
from functools import partial

import msgspec

from backend.clusters.attached.scheduler import HEALTH_DRAIN, itself
from backend.clusters.base import Cluster
from backend.config.health import Healing
from backend.config.schema import Settings
from backend.model.callers import SYSTEM
from backend.model.errors import CorralError
from backend.model.nodes import Node, Source, Verdict
from backend.model.nodesets import fold
from backend.model.units import count_of
from backend.server.healing import Healer, attempts_mark
from backend.server.health import Checker
from backend.store.change import Change
from backend.store.ledger import Ledger

TICK_SECONDS = 0.5
_HALTED = "healing-halted"


class Attempts(msgspec.Struct, frozen=True):
    count: int = 0
    last: float = 0
    given_up: bool = False

    def next_at(self, config: Healing) -> float:
        return self.last + config.backoff * (1 << min(self.count - 1, 20)) if self.count else 0


def faults_of(node: Node, cluster_kind: str) -> list[Verdict]:
    """The verdicts that healing may answer: none, once a person has taken the node in hand."""
    whole = [verdict for verdict in node.verdicts if not verdict.cpus]
    for verdict in whole:
        by_itself = verdict.actor == itself(cluster_kind)
        if verdict.source is Source.ADMIN or (verdict.source is Source.SCHEDULER and not by_itself):
            return []
    drain = node.drain  # its actor alone proves nothing: the server's account may be called corral
    return whole if not drain or (drain.actor == SYSTEM and drain.reason.startswith(HEALTH_DRAIN)) else []


def failing_together(since: dict[str, float], cluster_size: int, config: Healing) -> list[str]:
    """The largest group that failed within one window, if it is large enough to have a common cause."""
    nodes = sorted(since, key=since.__getitem__)
    times = [since[node] for node in nodes]
    spans = ((first, bisect_right(times, began + config.halt_window)) for first, began in enumerate(times))
    first, end = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
    many = min(config.halt_at, max(3, cluster_size // 2 + 1))
    return nodes[first:end] if end - first >= many else []


class AutoHealer:
    def __init__(
        self, settings: Settings, ledger: Ledger, cluster: Cluster, checker: Checker, healer: Healer
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._cluster = cluster
        self._checker = checker
        self._healer = healer
        self._born = time.time()
        self._survey: asyncio.Task[None] | None = None
        self._surveying_from = self._surveyed_from = 0.0

    @property
    def _config(self) -> Healing:
        return self._settings.config.healing

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS if self._config.auto else 4 * TICK_SECONDS)
                if self._config.auto:
                    with suppress(CorralError):  # the database is away, and nothing is healed unrecorded
                        await self._cycle()
        finally:
            if self._survey:
                self._survey.cancel()

    def _faults(self, name: str) -> list[Verdict]:
        node = self._ledger.node(name)
        return faults_of(node, self._cluster.kind) if node else []

    def _failed_since(self) -> dict[str, float]:
        by_hand = {node for node, run in self._healer.active.items() if run.actor != SYSTEM}
        troubled = (
            name for name, node in self._ledger.nodes.items() if node.verdicts and name not in by_hand
        )
        return {name: min(v.since for v in faults) for name in troubled if (faults := self._faults(name))}

    async def _cycle(self) -> None:
        self._ledger.must_be_writable()
        since = self._failed_since()
        crowd = failing_together(since, len(self._ledger.nodes), self._config)
        if bool(crowd) != bool(self._ledger.marked(_HALTED)):
            await self._ledger.commit(partial(_announce_halt, crowd))
            return
        if crowd or self._cluster.stale:
            return
        for node in sorted(since, key=since.__getitem__):
            if self._healer.is_healing(node):
                continue
            attempts = self._attempts(node, since[node])
            if attempts.count >= self._config.max_attempts:
                if not attempts.given_up:
                    await self._ledger.commit(partial(_give_up, node, attempts))
                    return
            elif (
                self._is_due(node, since[node], attempts) and self._has_room() and self._surveyed(since[node])
            ):
                counted = Attempts(attempts.count + 1, time.time())
                self._healer.start(
                    node, SYSTEM, partial(_store, node, counted), partial(self._objection, node)
                )

    def _attempts(self, node: str, since: float) -> Attempts:
        attempts = msgspec.convert(self._ledger.marked(attempts_mark(node)) or {}, Attempts)
        return Attempts() if since - attempts.last > self._config.forget_after else attempts

    def _is_due(self, node: str, since: float, attempts: Attempts) -> bool:
        config = self._config
        silent = any(verdict.source is Source.HEARTBEAT for verdict in self._faults(node))
        # What the server finds when it starts is old news, and gets the same time to clear.
        due = max(since, self._born) + (config.unreachable_delay if silent else config.delay)
        return time.time() >= max(due, attempts.next_at(config))

    def _has_room(self) -> bool:
        return sum(run.actor == SYSTEM for run in self._healer.active.values()) < self._config.max_at_once

    def _surveyed(self, since: float) -> bool:
        """Checks are spread over their interval, so a common fault shows on one node long before the last."""
        if self._survey and self._survey.done():
            self._survey, self._surveyed_from = None, self._surveying_from
            return False  # the next cycle counts what it found
        if self._surveyed_from < since and not self._survey:
            self._surveying_from = since
            self._survey = asyncio.create_task(self._checker.survey(since))
        return self._surveyed_from >= since

    def _objection(self, node: str) -> str | None:
        if not self._config.auto:
            return "automatic healing was turned off"
        if self._ledger.marked(_HALTED):
            return "many nodes are failing together"
        return None if self._faults(node) else "an admin has taken the node in hand"


def _store(node: str, attempts: Attempts, change: Change) -> None:
    change.mark(attempts_mark(node), msgspec.to_builtins(attempts))


def _give_up(node: str, attempts: Attempts, change: Change) -> None:
    _store(node, msgspec.structs.replace(attempts, given_up=True), change)
    text = f"still failing after {count_of(attempts.count, 'attempt')}; mend it, then run `corral node heal`"
    change.event("HEALING_GIVEN_UP", text, nodes=[node])
    change.notify("Nodes need a person", text, nodes=[node])


def _announce_halt(crowd: list[str], change: Change) -> None:
    change.mark(_HALTED, fold(crowd) or None)
    if crowd:
        text = f"{len(crowd):,} nodes failed together; automatic healing waits until they are back or drained"
        change.event("HEALING_HALTED", text, nodes=crowd)
        change.notify("Automatic healing halted", text, nodes=crowd)
    else:
        change.event("HEALING_RESUMED", "automatic healing goes on")
