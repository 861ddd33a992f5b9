"""The base of every section, and values that the file gives with units."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Size(int):
    """Bytes, written as "4G"."""


class Duration(float):
    """Seconds, written as "90s"."""
