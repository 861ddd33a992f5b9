"""Past a limit the refusal is clear, and the server goes on."""

import json
import socket
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backend.api.jobs import Submit
from backend.api.nodes import ListNodes
from backend.api.server import Hello, ListEvents, PostEvent
from backend.api.wire import MAX_REQUEST_BYTES, connect, frame
from backend.model.errors import CorralError
from backend.server.listener import MAX_REQUESTS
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


def test_a_connection_has_a_limit_of_requests(site):
    waits = b"".join(frame(id=n, request={"op": "WaitForJob", "id": "2"}) for n in range(1, MAX_REQUESTS + 2))
    answer = first_answer(site, waits)
    assert answer["id"] == MAX_REQUESTS + 1 and f"at most {MAX_REQUESTS}" in answer["error"]


def test_names_and_node_sets_have_limits(site):
    with pytest.raises(CorralError, match="at most 256"):
        site.one(Submit(launch=launch("true", site.work), name="x" * 257))
    with pytest.raises(CorralError, match="more than 100,000 nodes"):
        site.one(ListNodes(nodes="n[1-999999999]"))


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
