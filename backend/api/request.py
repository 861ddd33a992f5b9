"""The shape of every request.

A request is answered by any number of items of its reply type, then by an end or an error.
One with `follow` set goes on until the client cancels it.
"""

from msgspec import Struct


class Request[Reply](Struct, tag=True, tag_field="op", kw_only=True, omit_defaults=True):
    pass


class Outcome(Struct, frozen=True):
    """What an action did to one target."""

    target: str
    ok: bool
    message: str
    needs_force: bool = False  # refused until the same request is sent with `force`
