"""Past a limit the refusal is clear, and the server goes on."""

import asyncio
import json
import socket
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.api.aclient import AsyncClient
from backend.api.health import ExecOnNodes
from backend.api.history import ShowGraphs
from backend.api.jobs import ActOnJobs, Attach, JobAction, ListJobs, SearchOutput, Submit, WatchJobs
from backend.api.nodes import ActOnNodes, ListNodes, NodeAction, WatchNodes
from backend.api.server import Hello, ListEvents, PostEvent
from backend.api.wire import MAX_REQUEST_BYTES, connect, frame
from backend.model.errors import CorralError
from backend.model.jobs import Ask
from backend.server.listener import MAX_INPUTS, MAX_REQUESTS
from tests.support.driver import Driver, launch
from tests.support.waiting import PATIENCE

# Every request but the ones that stop the server, run commands, or never end.
FIELDS = {
    "ListJobs": ["filter", "finished"],
    "ShowJob": ["id"],
    "ListProcesses": ["id"],
    "ReadOutput": ["id", "offset", "length"],
    "SearchOutput": ["id", "text", "offset", "backwards"],
    "ActOnJobs": ["action", "ids", "where"],
    "ListNodes": ["nodes"],
    "ShowNode": ["name"],
    "ShowHealth": ["node"],
    "ActOnNodes": ["action", "nodes"],
    "ListEvents": ["job", "node", "limit", "before"],
    "ShowGraphs": ["job", "node", "metrics", "span", "end", "points"],
    "ListSamples": ["id", "since"],
    "WatchJobs": ["filter", "sort", "offset", "limit", "anchor", "anchor_row", "finished"],
    "WatchNodes": ["filter", "sort", "offset", "limit", "anchor", "anchor_row"],
    "PostEvent": ["type", "job", "nodes", "message"],
    "SetQueues": ["name", "started"],
}
TEXTS = st.sampled_from(["", "1", "2", "local1", "cpu", "\0", "'", "n[1-", "USER_ERROR", "mem>1", "9" * 30])
NUMBERS = st.sampled_from([0, 1, -1, 5, 2**31, 2**63 - 1, -(2**63), 10**30])
FLOATS = NUMBERS | st.sampled_from([0.001, 1e308, -1e308])
ACTIONS = st.fixed_dictionaries(
    {"verb": st.sampled_from(["suspend", "resume", "hold", "signal", "set", "drain", "undrain", "state"])},
    optional={"duration": FLOATS, "time": FLOATS, "mem": NUMBERS, "pin": st.lists(NUMBERS), "reason": TEXTS},
)
VALUES = {
    **dict.fromkeys(["offset", "length", "limit", "before", "points", "anchor_row"], NUMBERS),
    **dict.fromkeys(["span", "end", "since"], FLOATS),
    **dict.fromkeys(["finished", "backwards", "started"], st.booleans()),
    **dict.fromkeys(["ids", "metrics"], st.lists(TEXTS, max_size=3)),
    "action": ACTIONS,
    "anchor": NUMBERS | TEXTS,
}


@st.composite
def requests(draw):
    op = draw(st.sampled_from(sorted(FIELDS)))
    return {"op": op} | {
        name: draw(VALUES.get(name, TEXTS)) for name in FIELDS[op] if draw(st.integers(0, 3))
    }


@pytest.fixture(scope="module")
def site(cluster):
    site = Driver(cluster)
    site.wait(site.submit("echo done"))
    site.start()
    return site


def first_answer(site, data):
    with connect(site.corral.home) as link, link.makefile("rb") as lines:
        link.settimeout(PATIENCE)
        with suppress(ConnectionError):
            link.sendall(data)
        return json.loads(lines.readline())


@settings(max_examples=600)
@given(requests())
def test_odd_values_are_answered_or_refused_by_name(site, request_):
    answer = first_answer(site, json.dumps({"id": 1, "request": request_}).encode() + b"\n")
    assert answer["id"] == 1 and "the server failed" not in answer.get("error", ""), site.corral.log()[-1500:]


@given(st.binary(max_size=60).filter(lambda data: b"\n" not in data) | st.just(b"[" * 100_000))
def test_rubbish_is_refused(site, data):
    assert "cannot read" in first_answer(site, data + b"\n")["error"]


def test_an_oversized_request_is_refused(site):
    assert "at most 8 MiB" in first_answer(site, b"x" * (MAX_REQUEST_BYTES + 1024) + b"\n")["error"]
    assert site.one(Hello()).admin


def test_oversized_input_is_refused(site):
    attach = frame(id=1, request=Attach(id=site.submit(interactive=True, hold=True), size=(24, 80)))
    answer = first_answer(site, attach + frame(id=1, input={"data": "AAAA" * 20_000}))
    assert "at most 64 KiB" in answer["error"]


def test_a_connection_has_a_limit_of_requests(site):
    waits = b"".join(frame(id=n, request={"op": "WaitForJob", "id": "2"}) for n in range(1, MAX_REQUESTS + 2))
    answer = first_answer(site, waits)
    assert answer["id"] == MAX_REQUESTS + 1 and f"at most {MAX_REQUESTS}" in answer["error"]


def test_a_client_that_leaves_with_input_untaken_hangs_up_its_job(site):
    id = site.submit(interactive=True, hold=True)
    with connect(site.corral.home) as link:
        link.sendall(frame(id=1, request=Attach(id=id, size=(24, 80))))
        link.sendall(frame(id=1, input={"data": "AAAA"}) * (MAX_INPUTS + 5))
    assert site.wait(id).reason == "its terminal was closed"


PAST_A_LIMIT = {
    "at most 256 characters": Submit(launch=launch("true", "/"), name="x" * 257),
    "at most 65,536, and": Submit(launch=launch("true", "/"), ask=Ask(cpus=10**4000)),
    "--nodes 100,000": Submit(launch=launch("true", "/"), ask=Ask(nodes=100_001)),
    "at most 65,536 CPUs": ActOnJobs(action=JobAction(verb="set", pin=(0,) * 65_537), ids=["1"]),
    "a path 4095": Submit(launch=launch("true", "/"), output="x" * 4096),
    "more than 100,000 nodes": ListNodes(nodes="n[1-999999999]"),
    "more than 4,194,304 characters": ListNodes(nodes="n" * 200 + "[1-99999]"),
    "at most 253 characters": ListNodes(nodes="n" * 1_000_000 + "[1-99999]"),
    "at most 20,000 numbers": ListNodes(nodes="r1n[1]," * 10_001),
    "at most 200,000 nodes and ids": ListJobs(filter="node:n[1-99999] id:1-99999 node:m[1-9]"),
    "200,000 nodes and ids in all": WatchNodes(filter="a[1-99999] -b[1-99999] c[1-9]"),
    "at most 1,048,576 characters": ListEvents(node="n1," * 400_000),
    "at most 8,192 characters": ListJobs(filter="x" * 8193),
    "at most 32 terms": ListJobs(filter="x " * 33),
    "and 32 terms": WatchNodes(filter="x " * 33),
    "at most 200,000": ActOnJobs(action=JobAction(verb="hold"), ids=["9"] * 200_001),
    "a reason has at most 1,000": ActOnNodes(
        action=NodeAction(verb="drain", reason="x" * 1001), nodes="local1"
    ),
    "1 to 1,000 characters": SearchOutput(id="1", text="x" * 1001, offset=0),
    "at most 100,000 characters": ExecOnNodes(nodes="local1", command=[":" * 100_001]),
    "1 to 4000 points": ShowGraphs(node="local1", points=4001),
    "at most 16 metrics": ShowGraphs(node="local1", metrics=("cpu",) * 17),
    "at most 2,000 rows": WatchJobs(limit=2001),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_refused_with_its_value(site, limit):
    with site.corral.client() as client:
        with pytest.raises(CorralError, match=limit):
            client.call(PAST_A_LIMIT[limit])
        assert client.call(Hello()).admin


async def test_a_client_that_was_turned_away_before_it_asked_says_why():
    ours, servers = socket.socketpair()
    with servers:
        servers.sendall(frame(id=0, error="too many connections"))
    client = AsyncClient(*await asyncio.open_unix_connection(sock=ours))
    await client.wait_closed()
    with pytest.raises(CorralError, match="too many connections"):
        await client.call(Hello())


def test_a_client_that_reads_nothing_holds_up_nobody_and_misses_nothing(site):
    with ExitStack() as stack:
        stalled = stack.enter_context(site.corral.client())
        stalled.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.socket.settimeout(PATIENCE)
        pages = stalled.stream(ListEvents(limit=1, follow=True))
        (seen,) = next(pages)
        poster = stack.enter_context(site.corral.client())
        for _ in range(2500):
            last = poster.call(PostEvent(type="FRAG_JOB_REQUEST", message="x" * 2000))
        ids = []
        while last.id not in ids[-2000:]:
            ids += [event.id for event in next(pages)]
        assert ids == list(range(seen.id + 1, ids[-1] + 1))
