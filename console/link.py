"""The console's connection to the server, which mends itself, and the subscriptions that ride on it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress

from backend.api.aclient import AsyncClient
from backend.api.request import Request
from backend.api.server import Hello, Session
from backend.api.wire import ServerAway
from backend.model.errors import CorralError, UsageError

Connect = Callable[[], Awaitable[AsyncClient]]

RETRY_SECONDS = 1.0
PATIENCE_SECONDS = 8.0


class Link:
    """`trouble` says why the server is away, and is None while it answers."""

    def __init__(self, connect: Connect, client: AsyncClient, session: Session) -> None:
        self._connect = connect
        self.client = client
        self.session = session
        self.trouble: str | None = None
        self.on_change: Callable[[], None] = lambda: None
        self.on_bug: Callable[[BaseException], object] = lambda error: None
        self.up = asyncio.Event()
        self.up.set()
        self._doubted = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, connect: Connect) -> Link:
        client = await connect()
        return cls(connect, client, await client.call(Hello()))

    def spawn(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.on_bug(error)

    def doubt(self, client: AsyncClient) -> None:
        """A request on `client` found the server away."""
        if client is self.client:
            self.up.clear()
            self._doubted.set()

    async def keep_up(self) -> None:
        """Greets the server each second: one that hangs, or a link that is cut, closes nothing."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._doubted.wait()
            self._doubted.clear()
            before = (self.trouble, self.session)
            self.trouble = await self._greet()
            if self.trouble:
                self.up.clear()
                self.client.close()
            else:
                self.up.set()
            if before != (self.trouble, self.session):
                self.on_change()

    async def _greet(self) -> str | None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if self.trouble:
                    self.client = await self._connect()
                self.session = await self.client.call(Hello())
        except TimeoutError:
            return "it does not answer"
        except CorralError as error:
            return str(error)
        return None

    async def close(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.client.close()


class Feed[Item]:
    """One standing request. It is asked again after a reconnection, and after a failure that may pass."""

    def __init__(
        self,
        link: Link,
        on_item: Callable[[Item], None],
        on_error: Callable[[CorralError], None] = lambda error: None,
    ) -> None:
        self._link = link
        self._on_item = on_item
        self._on_error = on_error
        self._task: asyncio.Task[None] | None = None
        self.request: Request[Item] | None = None
        self.received = 0  # items since it was last sent
        self._unanswered = False  # the server may still be working on a request, even a replaced one

    def ask(self, request: Request[Item] | None, delay: float = 0) -> None:
        """Replaces the request, unless it is the same; no answer to the old one arrives after this."""
        if request != self.request:
            self.stop()
            self.request = request
            if request is not None:
                self._task = self._link.spawn(self._run(request, delay))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self.request = None

    async def _run(self, request: Request[Item], delay: float) -> None:
        if delay:
            await asyncio.sleep(delay)
        while True:
            await self._link.up.wait()
            client = self._link.client
            self.received = 0
            try:
                if self._unanswered:
                    # It answers in order, so of the requests that quick keys make meanwhile, one is sent.
                    await client.call(Hello())
                self._unanswered = True
                async with aclosing(client.stream(request)) as items:
                    async for item in items:
                        self._unanswered = False
                        self.received += 1
                        self._on_item(item)
                        if self.request is not request:  # a cancellation waits for the next real pause
                            return
                return
            except ServerAway:
                self._link.doubt(client)
            except CorralError as error:
                self._on_error(error)
                if isinstance(error, UsageError):
                    return
                await asyncio.sleep(2 * RETRY_SECONDS)
