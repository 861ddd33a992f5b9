"""The console's connection."""

import asyncio

from console.link import Link
from tests.console.fixed import FixedServer
from tests.support.waiting import PATIENCE


async def test_quitting_just_as_the_server_is_found_away_stops_the_greetings():
    link = await Link.open(FixedServer().connect)
    greeting = link.spawn(link.keep_up())
    for _ in range(3):
        await asyncio.sleep(0)
    link.doubt(link.client)
    await asyncio.sleep(0)
    greeting.cancel()
    stopped, _ = await asyncio.wait([greeting], timeout=PATIENCE)
    await link.close()
    assert stopped
