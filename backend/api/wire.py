"""Frames on the server's socket: one line of JSON each."""

import socket
from functools import cache
from typing import Any, get_args

from msgspec import Raw, Struct, json

from backend.api.request import Request
from backend.config.home import Home
from backend.model.errors import CorralError, UsageError

MAX_REQUEST_BYTES = 8 << 20
MAX_REPLY_BYTES = 256 << 20
NOTHING = Raw()


class ServerAway(CorralError):
    pass


class ClientFrame(Struct, omit_defaults=True):
    """Starts, feeds or cancels the request `id`."""

    id: int
    request: Raw = NOTHING
    input: Raw = NOTHING
    cancel: bool = False


class ServerFrame(Struct, omit_defaults=True):
    """An item, or else the end of the request `id`. An error with id 0 is about the connection."""

    id: int
    item: Raw = NOTHING
    error: str | None = None
    usage: bool = False

    def raise_error(self) -> None:
        if self.error is not None:
            raise (UsageError if self.usage else CorralError)(self.error)


read_server_frame = json.Decoder(ServerFrame).decode


def frame(**fields: object) -> bytes:
    return json.encode(fields) + b"\n"


def request_frame(number: int, request: Request[Any]) -> bytes:
    try:
        line = frame(id=number, request=request)
    except UnicodeEncodeError as error:
        raise UsageError(f"{error.object[:60]!r} is not valid UTF-8") from None
    if len(line) > MAX_REQUEST_BYTES:
        raise UsageError(f"the request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
    return line


@cache
def reply_decoder(request_type: type) -> json.Decoder[Any]:
    return json.Decoder(get_args(vars(request_type)["__orig_bases__"][0])[0])


def connect(home: Home) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with home.socket_address() as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise CorralError(
                f"no permission to reach {home.socket}: set CORRAL_HOME to another home"
            ) from None
        raise ServerAway(f"no server is running in {home.path}: start one with `corral up`") from None
    return connection


def connection_lost() -> ServerAway:
    return ServerAway("the server went away before it answered: see `corral status`")
