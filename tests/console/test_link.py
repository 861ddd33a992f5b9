"""The console's connection."""

import asyncio

from backend.api.jobs import WatchJobs
from console.link import Feed, Link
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


async def test_of_the_requests_made_while_the_server_is_busy_only_the_last_is_sent():
    class BusyServer(FixedServer):
        def __init__(self):
            super().__init__()
            self.filters, self.free = [], asyncio.Event()

        async def call(self, request):
            await self.free.wait()
            return self.answer(request)

        async def stream(self, request):
            self.filters.append(request.filter)
            yield await self.call(request)

    server, windows = BusyServer(), asyncio.Queue()
    link = Link(server.connect, server, server.session)
    feed = Feed(link, windows.put_nowait)
    for text in ("t", "tr", "tra", "train"):
        feed.ask(WatchJobs(filter=text))
        for _ in range(3):
            await asyncio.sleep(0)
    server.free.set()
    await asyncio.wait_for(windows.get(), PATIENCE)
    await link.close()
    assert server.filters == ["t", "train"]
