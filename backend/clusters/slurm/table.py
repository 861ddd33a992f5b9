"""The output of squeue and sinfo, framed so that no job name or reason can forge a row."""

import secrets
from collections.abc import Iterator, Sequence

from backend.model.errors import CorralError
from backend.model.text import printable


class Table:
    """For one call only: the marks are secret until its command line shows them."""

    def __init__(self, program: str, fields: Sequence[str]) -> None:
        self._program = program
        self._fields = fields
        self.between, self.end = (f"~{secrets.token_urlsafe(6)}" for _ in range(2))

    @property
    def option(self) -> str:
        *most, last = self._fields
        return f"--Format={''.join(f'{field}:0{self.between},' for field in most)}{last}:0{self.end}"

    def rows(self, output: bytes) -> Iterator[bytes]:
        """With NUL between the fields, which none of them can hold."""
        between = self.between.encode()
        *rows, rest = output.split(f"{self.end}\n".encode())
        if rest:
            raise self.unreadable(rest)
        return (row.replace(between, b"\0") for row in rows)

    def values(self, row: bytes) -> dict[str, str]:
        values = row.decode(errors="replace").split("\0")
        if len(values) != len(self._fields):
            raise self.unreadable(row)
        return dict(zip(self._fields, values, strict=True))

    def unreadable(self, text: bytes) -> CorralError:
        """Quotes only the start of a row: users see this, and later fields may be private."""
        start = text.partition(b"\0")[0].partition(self.between.encode())[0][:60].decode(errors="replace")
        return CorralError(f"cannot read the output of {self._program}, at {printable(start)!r}")
