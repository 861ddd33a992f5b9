"""Where a job's owner asks to be told: mail:ADDRESS, an http(s) URL, or exec:COMMAND."""

import re
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from backend.model.callers import Caller
from backend.model.errors import UsageError

MAX_LENGTH = 1000
_MAILBOX = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+=-]*(@[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?)?")
_FORMS = "use NAME@DOMAIN, mail:USER, an http:// or https:// URL, or exec:COMMAND"


class Address(Struct, frozen=True):
    kind: Literal["mail", "webhook", "command"]
    target: str

    def __str__(self) -> str:
        return {"mail": "mail:", "webhook": "", "command": "exec:"}[self.kind] + self.target


def parse_address(text: str) -> Address:
    text = text.strip()
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise UsageError(f"a notification address is one line of at most {MAX_LENGTH} characters")
    scheme, _, rest = text.partition(":")
    scheme, rest = scheme.strip().lower(), rest.strip()
    if scheme in ("mail", "mailto") and is_mailbox(rest):
        return Address("mail", rest)
    if "@" in text and is_mailbox(text):
        return Address("mail", text)
    if is_web_url(text):
        return Address("webhook", text)
    if scheme == "exec" and rest:
        return Address("command", rest)
    raise UsageError(f"cannot notify {text!r}: {_FORMS}")


def check_address(text: str, caller: Caller) -> str:
    """The address as it is stored with the job."""
    address = parse_address(text)
    # Both would run on the server, where a user may have no right to log in or to connect from.
    if address.kind != "mail":
        caller.must_be_admin(f"be notified by {address.kind}; use --notify NAME@DOMAIN")
    return str(address)


def is_mailbox(text: str) -> bool:
    return _MAILBOX.fullmatch(text) is not None


def is_web_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        plain = text.isascii() and text.isprintable() and " " not in text
        return plain and url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
