"""What one user may hold in the server, over all of their connections."""

from collections.abc import Iterator
from contextlib import contextmanager

from backend.model.errors import CorralError

MAX_CONNECTIONS = 256
MAX_HELD_BYTES = 64 << 20
LEAST_REQUEST = 64 << 10  # what any request counts for, since its task and its answer take room too


class Allowance:
    def __init__(self, *, limited: bool) -> None:
        self._limited = limited
        self._connections = 0
        self._held = 0

    @contextmanager
    def connection(self) -> Iterator[None]:
        if self._limited and self._connections >= MAX_CONNECTIONS:
            raise CorralError(f"you already have {MAX_CONNECTIONS} connections to the server")
        self._connections += 1
        try:
            yield
        finally:
            self._connections -= 1

    def take(self, size: int) -> None:
        if self._limited and self._held + size > MAX_HELD_BYTES:
            raise CorralError(
                f"a user has at most {MAX_HELD_BYTES // LEAST_REQUEST:,} requests under way, "
                f"of {MAX_HELD_BYTES >> 20} MiB in all"
            )
        self._held += size

    def give_back(self, size: int) -> None:
        self._held -= size
