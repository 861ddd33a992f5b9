import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from backend.api.server import ListEvents
from backend.server.event_requests import EventRequests
from backend.server.routes import Call
from backend.store.database import DatabaseAway
from tests.support.stage import ADMIN, until


@pytest.fixture
async def events(stage):
    route = EventRequests(stage.ledger, stage.cluster).routes()[ListEvents]
    return lambda **fields: aclosing(route(Call(ADMIN), ListEvents(**fields)))


async def post(stage, message, *nodes):
    await stage.ledger.commit(lambda change: change.event("TEST", message, nodes=nodes))


async def next_messages(pages):
    return [event.message for event in await until(pages)]


async def test_a_node_matches_in_any_letter_case_and_one_that_has_left_keeps_its_events(stage, events):
    await stage.add_nodes(["Big1", "small1"])
    for node in ("Big1", "small1", "gone1"):
        await post(stage, f"of {node}", node)
    async with events(node="BIG1,gone1") as pages:
        assert await next_messages(pages) == ["of Big1", "of gone1"]


async def test_following_an_empty_node_set_shows_nothing(stage, events):
    async with events(node="n1!n1", follow=True) as none, events(node="n1", follow=True) as some:
        assert await next_messages(none) == await next_messages(some) == []
        waiting = asyncio.create_task(next_messages(none))
        for message in ("first", "second"):
            await post(stage, message, "n1")
            assert await next_messages(some) == [message]
        assert not waiting.done()
        waiting.cancel()
        await asyncio.wait([waiting])


async def test_without_the_database_a_follower_gets_the_last_from_memory_once(stage, events, monkeypatch):
    @asynccontextmanager
    async def failing_slowly():
        await post(stage, "meanwhile")
        raise DatabaseAway("away")
        yield

    for message in "abc":
        await post(stage, message)
    monkeypatch.setattr(stage.ledger.database, "connection", failing_slowly)
    async with events(limit=2, follow=True) as pages:
        assert await next_messages(pages) == ["b", "c"]
        assert await next_messages(pages) == ["meanwhile"]
