"""The server's end of one connection to an agent. Nothing that the node sends is taken on trust."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from backend.agent.link import CHUNK_WINDOW, MAX_FRAME
from backend.fleet.errors import AgentRefusal, Unreachable
from backend.fleet.pipe import Pipe
from backend.model.errors import CorralError
from backend.model.text import printable

TICK_SECONDS = 0.5
SILENCE_SECONDS = 4.0
FRAMES_PER_TICK = 4000  # past either of these, the node waits for the next tick
BYTES_PER_TICK = 32 << 20
PUSHES_PER_TICK = 100  # the rest are dropped
MAX_ERROR_TEXT = 4000


class Frame(Struct, gc=False):
    id: int | None = None
    chunk: Raw = Raw()
    result: Raw = Raw()
    error: str | None = None
    event: str | None = None
    push: str | None = None
    report: str | None = None
    seq: int = 0
    body: Raw = Raw(b"null")


class BadFrame(Exception):
    pass


_encode = msgspec.json.Encoder().encode
_decode_frame = msgspec.json.Decoder(Frame).decode


@cache
def _decoder(type: Any) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(type).decode


def decode(raw: Raw, type: Any) -> Any:
    try:
        return _decoder(type)(raw)
    except (ValueError, RecursionError) as error:
        raise BadFrame(printable(str(error)[:200])) from None


class Exchange:
    """One request in progress."""

    def __init__(self, link: Link, number: int, *, streaming: bool) -> None:
        self.link = link
        self.number = number
        self.result: Raw | None = None
        self._streaming = streaming
        self._error: CorralError | None = None
        self._chunks: deque[tuple[Raw, int]] = deque()
        self._held = 0
        self._taken = 0
        self._waiter: asyncio.Future[None] | None = None

    async def next_chunk(self) -> Raw | None:
        """None once `result` is there."""
        while not self._chunks:
            if self._error:
                raise self._error
            if self.result is not None:
                return None
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        chunk, size = self._chunks.popleft()
        self._held -= size
        self._take(size)
        return chunk

    def receive(self, frame: Frame, size: int) -> bool:
        """Whether that was the last frame."""
        if frame.chunk and not self._streaming:
            self._take(size)
            return False
        if frame.chunk:
            if self._held > CHUNK_WINDOW + MAX_FRAME // 4:
                raise BadFrame("more output than was asked for")
            self._chunks.append((frame.chunk, size))
            self._held += size
        elif frame.error is not None:
            self._error = AgentRefusal(printable(frame.error[:MAX_ERROR_TEXT]), frame.event)
        elif frame.result:
            self.result = frame.result
        else:
            raise BadFrame("an answer with nothing in it")
        self._wake()
        return not frame.chunk

    def fail(self, error: CorralError) -> None:
        self._error = error
        self._wake()

    def _take(self, size: int) -> None:
        self._taken += size
        if self._taken >= CHUNK_WINDOW // 2:
            self.link.send({"id": self.number, "taken": self._taken})
            self._taken = 0

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Link:
    def __init__(
        self,
        node: str,
        pipe: Pipe,
        on_news: Callable[[Link, Frame, int], None],
        on_close: Callable[[Link], None],
    ) -> None:
        self.node = node
        self.pipe = pipe
        self.reason: str | None = None  # why it closed
        self.hung_up = False  # by the other end, which is therefore still there
        self.closed = asyncio.Event()
        self._on_news = on_news
        self._on_close = on_close
        self._numbers = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._buffer = bytearray()
        self._searched = 0
        self._silence = 0.0
        self._bytes = self._frames = self._pushes = 0
        self._paused = False
        pipe.on_data = self._receive
        pipe.on_close = self._hang_up
        if pipe.closed:
            asyncio.get_running_loop().call_soon(self._hang_up)

    def send(self, frame: object) -> None:
        self.pipe.write(_encode(frame) + b"\n")

    def begin(self, op: str, args: Mapping[str, object] | None, *, streaming: bool = False) -> Exchange:
        if self.reason:
            raise Unreachable(self.node, self.reason)
        number = next(self._numbers)
        line = _encode({"id": number, "op": op, "args": args}) + b"\n"
        if len(line) > MAX_FRAME:
            raise AgentRefusal(f"a request to a node has at most {MAX_FRAME >> 20} MiB")
        exchange = self._exchanges[number] = Exchange(self, number, streaming=streaming)
        self.pipe.write(line)
        return exchange

    def finish(self, exchange: Exchange) -> None:
        if self._exchanges.pop(exchange.number, None):
            self.send({"id": exchange.number, "cancel": True})

    def read(self, raw: Raw, type: Any) -> Any:
        try:
            return decode(raw, type)
        except BadFrame as error:
            raise AgentRefusal(f"{self.node} gave an answer that cannot be read: {error}") from None

    async def call(self, op: str, args: Mapping[str, object] | None = None, type: Any = Any) -> Any:
        exchange = self.begin(op, args)
        try:
            await exchange.next_chunk()
        finally:
            self.finish(exchange)
        assert exchange.result is not None
        return self.read(exchange.result, type)

    def tick(self, elapsed: float) -> None:
        """Time for which the server itself was stalled is not the node's silence."""
        self._silence = 0 if self._bytes or self._paused else self._silence + min(elapsed, 2 * TICK_SECONDS)
        self._bytes = self._frames = self._pushes = 0
        if self._silence >= SILENCE_SECONDS:
            self.close(f"no answer for {SILENCE_SECONDS:g} s")
        elif self._paused:
            self._paused = False
            self._drain()
            if not self._paused and not self.reason:
                self.pipe.carrier.resume_reading()

    def close(self, reason: str) -> None:
        if self.reason:
            return
        self.reason = reason
        self.closed.set()
        self._buffer.clear()
        self.pipe.close()
        exchanges, self._exchanges = self._exchanges, {}
        for exchange in exchanges.values():
            exchange.fail(Unreachable(self.node, reason, sent=True))
        self._on_close(self)

    def _hang_up(self) -> None:
        self.hung_up = not self.reason
        self.close("the connection closed")

    def _receive(self, data: bytes) -> None:
        if not self.reason:
            self._bytes += len(data)
            self._buffer += data
            if not self._paused:
                self._drain()
                if self._paused and not self.reason:
                    self.pipe.carrier.pause_reading()

    def _drain(self) -> None:
        buffer = self._buffer
        try:
            while (end := buffer.find(b"\n", self._searched, MAX_FRAME)) >= 0:
                line = bytes(buffer[:end])
                del buffer[: end + 1]
                self._searched = 0
                self._frames += 1
                if line:
                    self._dispatch(_decode_frame(line), end + 1)
                if self._frames >= FRAMES_PER_TICK:
                    self._paused = True
                    return
            self._searched = len(buffer)
            if self._searched >= MAX_FRAME:
                raise BadFrame(f"a message over {MAX_FRAME >> 20} MiB")
            self._paused = self._bytes >= BYTES_PER_TICK
        except (BadFrame, ValueError, RecursionError) as error:
            self.close(f"its agent broke the protocol: {printable(str(error)[:200])}")

    def _dispatch(self, frame: Frame, size: int) -> None:
        if frame.id is not None:
            exchange = self._exchanges.get(frame.id)
            if exchange and exchange.receive(frame, size):
                self._exchanges.pop(frame.id, None)
        elif frame.push is not None:
            self._pushes += 1
            if self._pushes <= PUSHES_PER_TICK:
                self._on_news(self, frame, size)
        elif frame.report is not None:
            self._on_news(self, frame, size)
        else:
            raise BadFrame("a message of no known kind")
