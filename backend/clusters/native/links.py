"""Asking the agents of a job, whose links may be down."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from backend.fleet.errors import Unreachable
from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.model.nodesets import fold

GRACE = 3.0  # for a link that has just dropped
SLACK = 10.0  # over the agent's own deadline, so that its account of a failure arrives first

Failures = dict[str, CorralError]


class Links:
    """A node is ready once its jobs have been compared with the record."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._ready: set[str] = set()
        self._lost_at: dict[str, float] = {}
        self._news: dict[str, asyncio.Event] = {}
        self._watchers: list[Callable[[], None]] = []

    def on_ready(self, watcher: Callable[[], None]) -> None:
        self._watchers.append(watcher)

    def ready(self, node: str) -> bool:
        return node in self._ready

    def found(self, node: str) -> None:
        self._ready.add(node)
        self._lost_at.pop(node, None)
        self._announce(node)
        for watcher in self._watchers:
            watcher()

    def greeting(self, node: str) -> None:
        self._ready.discard(node)

    def lost(self, node: str) -> None:
        self.greeting(node)
        self._lost_at.setdefault(node, time.monotonic())
        self._announce(node)

    def _announce(self, node: str) -> None:
        if news := self._news.pop(node, None):
            news.set()

    async def reach(self, node: str, grace: float | None = GRACE) -> None:
        """Waits for a node that is being greeted, or was lost less than `grace` ago (None: for ever)."""
        while node not in self._ready:
            left = None
            if grace is not None and node in self._lost_at:
                left = self._lost_at[node] + grace - time.monotonic()
                if left <= 0:
                    raise Unreachable(node, self.fleet.error(node) or "it is being reconnected")
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._news.setdefault(node, asyncio.Event()).wait()

    async def silent(self, nodes: Iterable[str]) -> Failures:
        doubtful = [node for node in nodes if not self.ready(node)]
        return (await on_each(doubtful, self.reach))[1] if doubtful else {}

    async def ask(
        self, node: str, op: str, args: Mapping[str, Any], timeout: float, grace: float | None = GRACE
    ) -> Any:
        """Requests are idempotent, so one that a link dropped is sent again."""
        give_up = time.monotonic() + timeout + SLACK
        while True:
            await self.reach(node, grace)
            try:
                return await self.fleet.call(node, op, args, timeout=timeout + SLACK)
            except Unreachable:
                if grace is not None and time.monotonic() > give_up:
                    raise
                await asyncio.sleep(0.05)


async def on_each(
    nodes: Iterable[str], work: Callable[[str], Awaitable[Any]]
) -> tuple[dict[str, Any], Failures]:
    """Runs `work` for all nodes at once, and sorts the answers from the failures."""
    answers: dict[str, Any] = {}
    failures: Failures = {}

    async def attempt(node: str) -> None:
        try:
            answers[node] = await work(node)
        except CorralError as error:
            failures[node] = error

    names = list(nodes)
    await (attempt(names[0]) if len(names) == 1 else asyncio.gather(*map(attempt, names)))
    return answers, failures


def describe(failures: Mapping[str, object]) -> str:
    """The nodes, and the first one's own words."""
    node, error = next(iter(failures.items()))
    if len(failures) == 1:
        return str(error) if node in str(error) else f"{node}: {error}"
    return f"{fold(failures)}; {describe({node: error})}"
