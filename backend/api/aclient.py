"""The asyncio client: many requests at once on one connection."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from itertools import count
from typing import Self

from msgspec import DecodeError

from backend.api import wire
from backend.api.request import Request
from backend.config.home import Home


class AsyncClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """`reader` needs a limit of `wire.MAX_REPLY_BYTES`."""
        self._writer = writer
        self._numbers = count(1)
        self._replies: dict[int, asyncio.Queue[wire.ServerFrame | None]] = {}
        self._farewell: wire.ServerFrame | None = None  # why the server hung up
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def connect(cls, home: Home) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=wire.connect(home), limit=wire.MAX_REPLY_BYTES))

    @property
    def connected(self) -> bool:
        return not self._reading.done()

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reading])

    async def call[Reply](self, request: Request[Reply]) -> Reply:
        """The last item of the answer."""
        return [item async for item in self.stream(request)][-1]

    async def stream[Reply](
        self, request: Request[Reply], inputs: AsyncIterable[object] | None = None
    ) -> AsyncGenerator[Reply]:
        """Closing the generator cancels the request."""
        if self._farewell:
            self._farewell.raise_error()
        if not self.connected:
            raise wire.connection_lost()
        decode = wire.reply_decoder(type(request)).decode
        number = next(self._numbers)
        self._writer.write(wire.request_frame(number, request))
        replies = self._replies[number] = asyncio.Queue()
        feeding = asyncio.create_task(self._feed(number, inputs)) if inputs else None
        try:
            while (reply := await replies.get()) and reply.item:
                yield decode(reply.item)
            if reply is None:
                raise wire.connection_lost()
            reply.raise_error()
        finally:
            if feeding:
                feeding.cancel()
            if self._replies.pop(number, None) and not self._writer.is_closing():
                self._writer.write(wire.frame(id=number, cancel=True))

    async def _feed(self, number: int, inputs: AsyncIterable[object]) -> None:
        with suppress(ConnectionError):
            async for value in inputs:
                self._writer.write(wire.frame(id=number, input=value))
                await self._writer.drain()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(OSError, DecodeError):
                while (line := await reader.readline()).endswith(b"\n"):
                    reply = wire.read_server_frame(line)
                    if reply.id == 0:
                        self._farewell = reply
                    elif reply.id in self._replies:
                        self._replies[reply.id].put_nowait(reply)
                        if not reply.item:
                            del self._replies[reply.id]
        finally:
            self._writer.close()
            for replies in self._replies.values():
                replies.put_nowait(self._farewell)
