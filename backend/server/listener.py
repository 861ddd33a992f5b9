"""The server's socket: who is calling, and their requests, within limits."""

import asyncio
import grp
import logging
import os
import pwd
import select
import socket
import struct
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial, reduce
from operator import or_
from typing import Any

from msgspec import DecodeError, json

from backend.api.jobs import Attach, Input
from backend.api.server import Hello
from backend.api.wire import MAX_REQUEST_BYTES, ClientFrame, frame
from backend.config.home import Home
from backend.config.schema import Settings
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.server.allowance import LEAST_REQUEST, Allowance, callers_turn, start_metered
from backend.server.routes import Call, Routes

log = logging.getLogger(__name__)

MAX_REQUESTS = 128  # at once on a connection
MAX_INPUTS = 16
MAX_INPUT_BYTES = 64 << 10
LARGE_ITEM = 16 << 10
_LOOK_FOR_HANG_UP = 0.5
_read_frame = json.Decoder(ClientFrame).decode
_read_input = json.Decoder(Input).decode


def identify(uid: int, gid: int, admin_group: str | None) -> Caller:
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        return Caller(uid, gid, str(uid), uid in (0, os.geteuid()))
    admin = uid in (0, os.geteuid())
    if admin_group and not admin:
        with suppress(KeyError):
            admin = grp.getgrnam(admin_group).gr_gid in os.getgrouplist(account.pw_name, account.pw_gid)
    return Caller(uid, gid, account.pw_name, admin)


class Listener:
    def __init__(
        self, settings: Settings, home: Home, routes: Routes, permit: Callable[[Caller, object], None]
    ) -> None:
        self._settings = settings
        self._home = home
        self._routes = routes
        self._permit = permit
        self._read_request: Callable[[Any], object] = json.Decoder(reduce(or_, routes)).decode
        self._connections: dict[asyncio.Task[Any], int] = {}
        self._allowances: dict[tuple[int, bool], Allowance] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        listening = socket.socket(socket.AF_UNIX)
        self._home.socket.unlink(missing_ok=True)
        with self._home.socket_address() as address:
            listening.bind(address)
        self._home.socket.chmod(0o666)  # each request is judged by the peer's credentials
        self._server = await asyncio.start_unix_server(self._connected, sock=listening, backlog=1024)

    async def close(self) -> None:
        if self._server:
            self._server.close()
            self._home.socket.unlink(missing_ok=True)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def drop_others(self) -> None:
        """Their rights were settled when they connected."""
        for task, uid in self._connections.items():
            if uid not in (0, os.geteuid()):
                task.cancel()

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, gid = struct.unpack("iII", credentials)
        task = asyncio.current_task()
        assert task
        self._connections[task] = uid
        try:
            group = self._settings.config.cluster.admin_group
            # Another's account may be on a slow directory server.
            own = uid in (0, os.geteuid())
            caller = identify(uid, gid, group) if own else await asyncio.to_thread(identify, uid, gid, group)
            allowance = self._allowances.setdefault((uid, caller.admin), Allowance(limited=not caller.admin))
            with allowance.connection():
                await self._serve(caller, allowance, reader, writer)
        except CorralError as error:
            writer.write(frame(id=0, error=str(error)))
        except ConnectionError, asyncio.CancelledError:
            pass
        finally:
            del self._connections[task]
            # What a stalled client has not taken is dropped, or its socket would stay open for ever.
            (writer.transport.abort if writer.transport.get_write_buffer_size() else writer.close)()

    async def _serve(
        self, caller: Caller, allowance: Allowance, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        calls: dict[int, tuple[asyncio.Task[None], asyncio.Queue[Input] | None]] = {}

        def forget(number: int, size: int, task: asyncio.Task[None]) -> None:
            allowance.give_back(size)
            if number in calls and calls[number][0] is task:
                del calls[number]

        try:
            while message := await _next_frame(reader, allowance):
                number = message.id
                if message.cancel or message.input:
                    task, inputs = calls.get(number, (None, None))
                    if task and message.cancel:
                        calls.pop(number)[0].cancel()
                    elif inputs is not None:
                        if len(message.input) > MAX_INPUT_BYTES:
                            raise CorralError(f"a piece of input has at most {MAX_INPUT_BYTES >> 10} KiB")
                        await _feed(inputs, _decoded(_read_input, message.input), writer)
                    continue
                try:
                    if len(calls) >= MAX_REQUESTS or number in calls:
                        raise CorralError(
                            f"a connection has at most {MAX_REQUESTS} requests at once, by number"
                        )
                    request = _decoded(self._read_request, message.request)
                    least = MAX_INPUTS * MAX_INPUT_BYTES if isinstance(request, Attach) else LEAST_REQUEST
                    allowance.take(size := max(len(message.request), least))
                except CorralError as error:
                    writer.write(frame(id=number, error=str(error)))
                    await writer.drain()
                    continue
                call = Call(caller, asyncio.Queue(MAX_INPUTS))
                task = start_metered(self._answer(number, call, request, writer))
                calls[number] = (task, call.inputs if isinstance(request, Attach) else None)
                task.add_done_callback(partial(forget, number, size))
                await asyncio.sleep(0)  # a flood from one client leaves turns for the others
        finally:
            for task, _ in calls.values():
                task.cancel()

    async def _answer(self, number: int, call: Call, request: object, writer: asyncio.StreamWriter) -> None:
        waits_its_turn = not isinstance(request, Hello)  # by which a console tells that the server is there
        try:
            if waits_its_turn:
                await callers_turn()
            self._permit(call.caller, request)
            async with aclosing(self._routes[type(request)](call, request)) as items:  # type: ignore[type-var]
                async for item in items:
                    line = frame(id=number, item=item)
                    writer.write(line)
                    await writer.drain()
                    if len(line) > LARGE_ITEM:
                        await asyncio.sleep(0)
                    if waits_its_turn:
                        await callers_turn()
            end = frame(id=number)
        except CorralError as error:
            end = frame(id=number, error=_encodable(str(error)), usage=isinstance(error, UsageError))
        except Exception as error:
            if isinstance(error, ConnectionError) and writer.is_closing():
                return
            log.exception("%s failed", type(request).__name__)
            end = frame(id=number, error=f"the server failed at this request: see {self._home.logs}")
        if not writer.is_closing():
            writer.write(end)
        while not call.inputs.empty():  # frees the connection's reader, if it waits to add one
            call.inputs.get_nowait()


async def _feed(inputs: asyncio.Queue[Input], piece: Input, writer: asyncio.StreamWriter) -> None:
    """While a job takes no input, its client's end of file waits unread behind the rest."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_FOR_HANG_UP):
                return await inputs.put(piece)
        if writer.is_closing() or _has_hung_up(writer):
            raise ConnectionResetError


def _has_hung_up(writer: asyncio.StreamWriter) -> bool:
    poll = select.poll()
    poll.register(writer.get_extra_info("socket").fileno(), select.POLLHUP)
    return bool(poll.poll(0))


async def _next_frame(reader: asyncio.StreamReader, allowance: Allowance) -> ClientFrame | None:
    """A long line counts against the allowance while it arrives."""
    start = bytearray()
    try:
        while True:
            try:
                piece = await reader.readuntil(b"\n")
            except asyncio.IncompleteReadError:
                return None
            except asyncio.LimitOverrunError as overrun:
                piece = await reader.readexactly(overrun.consumed)
            if len(start) + len(piece) > MAX_REQUEST_BYTES:
                raise CorralError(f"a request has at most {MAX_REQUEST_BYTES >> 20} MiB")
            if piece.endswith(b"\n"):
                return _decoded(_read_frame, start + piece)
            allowance.take(len(piece))
            start += piece
    finally:
        allowance.give_back(len(start))


def _decoded[Value](decode: Callable[[Any], Value], data: object) -> Value:
    try:
        return decode(data)
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise CorralError(
            f"the server cannot read this request ({str(error)[:200]}); after an upgrade, restart it"
        ) from None


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
