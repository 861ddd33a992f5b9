"""The blocking client. It imports little, because every command pays for that."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from backend.api.request import Request
from backend.api.wire import connect, connection_lost, frame, read_server_frame, reply_decoder, request_frame
from backend.config.home import Home


class Client:
    """One request at a time."""

    def __init__(self, home: Home) -> None:
        self.socket = connect(home)
        self._lines = self.socket.makefile("rb", buffering=1 << 16)
        self._number = 0
        self._under_way = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lines.close()
        self.socket.close()

    def call[Reply](self, request: Request[Reply]) -> Reply:
        """The last item of the answer."""
        return list(self.stream(request))[-1]

    def stream[Reply](self, request: Request[Reply]) -> Iterator[Reply]:
        """With a time-out set on `socket`, silence raises TimeoutError, after which the client is spent."""
        decode = reply_decoder(type(request)).decode
        self._number += 1
        number = self._number
        cancel_last = frame(id=number - 1, cancel=True) if self._under_way else b""  # its reader stopped
        self._under_way = True
        with suppress(ConnectionError):  # a server that has hung up may have said why
            self.socket.sendall(cancel_last + request_frame(number, request))
        with suppress(ConnectionError):
            while (line := self._lines.readline()).endswith(b"\n"):
                reply = read_server_frame(line)
                if reply.id not in (number, 0):
                    continue
                if not reply.item:
                    self._under_way = False
                    return reply.raise_error()
                yield decode(reply.item)
        raise connection_lost()

    def feed(self, value: object) -> None:
        """Sends input to the request being streamed; another thread may call this."""
        self.socket.sendall(frame(id=self._number, input=value))
