"""Agents stamp samples with their idea of the server's time. This keeps that idea right."""

import asyncio
import time
from contextlib import suppress

from backend.fleet.fleet import Fleet
from backend.model.errors import CorralError
from backend.server.sample_messages import Clock

CLOCK_ERROR = 1.0  # seconds by which an agent's idea of our time may be off


class SampleClocks:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._under_way: dict[str, asyncio.Task[None]] = {}

    def correct(self, node: str) -> None:
        if node not in self._under_way:
            self._under_way[node] = asyncio.create_task(self._correct(node))
            self._under_way[node].add_done_callback(lambda _: self._under_way.pop(node))

    async def _correct(self, node: str) -> None:
        with suppress(CorralError):
            asked = time.time()
            clock = await self._fleet.call(node, "sample_clock", {}, type=Clock)
            trip = time.time() - asked
            error = clock.time - (asked + trip / 2)
            if abs(error) > trip / 2 + CLOCK_ERROR / 4:  # else the link was slow, not the clock wrong
                await self._fleet.call(node, "sample_clock", {"offset": clock.offset - error})
