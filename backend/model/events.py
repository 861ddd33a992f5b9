"""The event log's entries, and what is sent to people about them."""

from msgspec import Struct


class Event(Struct, frozen=True, kw_only=True, gc=False):
    id: int
    time: float
    type: str
    job: str | None
    job_key: int | None
    nodes: tuple[str, ...]
    actor: str
    message: str


ADMINS = "admins"


class Notice(Struct, frozen=True, kw_only=True):
    """A row of the outbox. Notices of one recipient and subject that come together are sent as one."""

    time: float
    recipient: str  # ADMINS, or the address that a job gave with --notify
    subject: str
    text: str
    nodes: tuple[str, ...] = ()
    job: str | None = None
    uid: int | None = None  # whose rights a job's address is used with
