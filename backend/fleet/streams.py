"""A request whose answer comes in chunks."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self

from backend.fleet.link import Exchange, Link


class Stream:
    """Iterate for the chunks; `result` is set after the last. The agent sends no faster than they are read.

    Leaving the loop cancels the request. Inside `async with`, that happens before the block is left.
    """

    def __init__(
        self,
        reach: Callable[[], Awaitable[Link]],
        op: str,
        args: Mapping[str, object] | None,
        inputs: AsyncIterable[object] | None,
        type: Any,
    ) -> None:
        self.result: Any = None
        self._reach = reach
        self._op = op
        self._args = args
        self._inputs = inputs
        self._type = type
        self._exchange: Exchange | None = None
        self._feeder: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncIterator[Any]:
        link = await self._reach()
        exchange = self._exchange = link.begin(self._op, self._args, streaming=True)
        try:
            if self._inputs is not None:
                self._feeder = asyncio.create_task(self._feed(exchange, self._inputs))
            while (chunk := await exchange.next_chunk()) is not None:
                yield link.read(chunk, self._type)
            assert exchange.result is not None
            self.result = link.read(exchange.result, Any)
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        if self._feeder:
            self._feeder.cancel()
        if self._exchange:
            self._exchange.link.finish(self._exchange)

    async def _feed(self, exchange: Exchange, inputs: AsyncIterable[object]) -> None:
        async for value in inputs:
            await exchange.link.pipe.writable.wait()
            exchange.link.send({"id": exchange.number, "input": value})
