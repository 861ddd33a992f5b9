"""What a node may send: the server's end of a link, fed bytes and time directly."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend.agent.link import MAX_FRAME
from backend.fleet.errors import Unreachable
from backend.fleet.link import FRAMES_PER_TICK, PUSHES_PER_TICK, TICK_SECONDS, BadFrame, Frame, Link
from backend.fleet.pipe import Pipe
from backend.fleet.reports import Inbox


class Node:
    def __init__(self):
        self.reading, self.news = True, []
        self.pipe = Pipe()
        self.pipe.carrier = self
        self.link = Link(
            "n1", self.pipe, lambda link, frame, size: self.news.append(frame), lambda link: None
        )
        self.says = self.pipe.data_received

    def write(self, data):
        pass

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def abort(self):
        self.reading = False

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.link.tick(TICK_SECONDS)


def test_silence_is_noticed_within_five_seconds_and_any_byte_ends_it():
    node = Node()
    for _ in range(3):
        node.wait(3.5)
        node.says(b"\n")
    assert not node.link.reason
    node.wait(4.5)
    assert node.link.reason == "no answer for 4 s"


def test_the_servers_own_stall_is_not_silence():
    node = Node()
    node.wait(2)
    node.link.tick(600)
    assert not node.link.reason


@pytest.mark.parametrize(
    "data",
    [
        b"{welcome\n",
        b"[]\n",
        b"{}\n",
        b'{"id":"1"}\n',
        b'{"push":"\xff"}\n',
        b'{"body":' + b"[" * 10**6 + b"\n",
    ],
    ids=range(6),
)
async def test_a_bad_frame_ends_the_link_and_its_calls(data):
    node = Node()
    exchange = node.link.begin("freeze", {})
    node.says(data)
    with pytest.raises(Unreachable, match="broke the protocol"):
        await exchange.next_chunk()


def test_a_frame_without_end_is_cut_off_at_the_limit():
    node = Node()
    for _ in range((MAX_FRAME >> 20) + 1):
        node.says(b"x" * (1 << 20))
        node.wait(TICK_SECONDS)
    assert "over 16 MiB" in node.link.reason


def test_a_flood_is_slowed_and_thinned():
    node = Node()
    node.says(b'{"push":"tick"}\n' * (FRAMES_PER_TICK + 10))
    assert not node.reading and len(node.news) == PUSHES_PER_TICK
    node.wait(TICK_SECONDS)
    assert node.reading and len(node.news) == PUSHES_PER_TICK + 10


def test_output_that_nobody_asked_for_is_not_kept():
    node = Node()
    node.link.begin("run", {}, streaming=True)
    for _ in range(100):
        node.says(b'{"id":1,"chunk":"%b"}\n' % (b"x" * 100_000))
    assert "more output" in node.link.reason


async def test_reports_that_nobody_asked_for_are_not_kept():
    node, inbox = Node(), Inbox("n1", "job", int, None)
    with pytest.raises(BadFrame):
        for seq in range(5000):
            inbox.add(node.link, "boot", Frame(report="job", seq=seq), 50)
    inbox.task.cancel()


values = st.recursive(st.none() | st.booleans() | st.integers() | st.text(max_size=5), st.lists, max_leaves=3)
frames = st.dictionaries(st.sampled_from(Frame.__struct_fields__), values | st.just(1), max_size=3)


@given(st.lists(st.binary(max_size=20) | frames.map(lambda frame: json.dumps(frame).encode() + b"\n")))
def test_nothing_that_a_node_says_raises(pieces):
    node = Node()
    node.link.begin("run", {}, streaming=True)
    for piece in pieces:
        node.says(piece)
    assert node.link.reason is None or node.link.reason.isprintable()


@given(st.lists(st.text(max_size=10), max_size=8), st.integers(1, 30))
def test_frames_survive_any_split(kinds, size):
    node = Node()
    data = b"".join(json.dumps({"push": kind}).encode() + b"\n\n" for kind in kinds)
    for start in range(0, len(data), size):
        node.says(data[start : start + size])
    assert [frame.push for frame in node.news] == kinds
