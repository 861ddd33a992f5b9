"""Writing for programs: JSON with every field present, and CSV that is safe to open in a spreadsheet."""

import json
import sys
from collections.abc import Iterable, Set
from datetime import datetime
from typing import Any

from msgspec import Struct

from backend.model.text import printable

_MOMENTS = frozenset({"time", "submitted", "started", "ended", "since", "resume_at"})
_FOR_THE_CONSOLE = frozenset({"key", "job_key", "cpu_recent", "mem_recent"})
_PLAIN = (str, int, bool, type(None))


def iso(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="milliseconds")


def as_data(value: Any, moments: Set[str] = _MOMENTS) -> Any:
    """`moments` names the fields that hold a time, not a duration."""
    if isinstance(value, Struct):
        return {
            name: _field(getattr(value, name), name in moments)
            for name in value.__struct_fields__
            if name not in _FOR_THE_CONSOLE
        }
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _field(value: Any, is_moment: bool) -> Any:
    if isinstance(value, _PLAIN):
        return value
    return iso(value) if is_moment else as_data(value)


def show_json(value: object) -> None:
    print(json.dumps(as_data(value), indent=2 if sys.stdout.isatty() else None))


def show_json_line(value: object) -> None:
    print(json.dumps(as_data(value)), flush=True)


def show_json_pages(pages: Iterable[Iterable[object]]) -> None:
    """One array with an item a line, written as the pages arrive."""
    before = "["
    for page in pages:
        for item in page:
            sys.stdout.write(f"{before}\n{json.dumps(as_data(item))}")
            before = ","
    print("[]" if before == "[" else "\n]")


def csv_cell(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
