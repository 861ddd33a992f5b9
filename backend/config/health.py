"""Checks, healing and notifications."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from backend.config.values import Duration, Positive, Section, Size
from backend.model.addresses import is_mailbox, is_web_url
from backend.model.errors import UsageError
from backend.model.nodesets import members

BuiltIn = Literal["mounts", "disk", "memory", "cpus", "clock", "stuck", "stray", "cgroups"]


class ForNodes(Section, frozen=True, kw_only=True):
    nodes: str | None = None  # a node set; by default, every node

    def __post_init__(self) -> None:
        try:
            members(self.nodes or "all")
        except UsageError as error:
            raise ValueError(f"nodes: {error}") from None

    def applies_to(self, node: str) -> bool:
        return not self.nodes or node in members(self.nodes)


class Command(ForNodes, frozen=True, kw_only=True):
    name: str
    command: str  # given to the shell
    timeout: Duration = Duration(60)

    def __post_init__(self) -> None:
        super().__post_init__()
        if unseen := [char for char in self.name if not char.isprintable()]:
            raise ValueError(f"name holds the invisible character {unseen[0]!a}; retype it")
        if not self.command.strip():
            raise ValueError("command is empty")


class Check(Command, frozen=True, kw_only=True):
    """Runs on the node, and passes if it exits 0."""

    warn_only: bool = False


class Expect(ForNodes, frozen=True, kw_only=True):
    """What the built-in checks demand. Every entry that applies to a node must hold."""

    mounts: tuple[str, ...] = ()
    disks: tuple[str, ...] = ()  # paths that must have `free_disk`, and a free inode
    free_disk: Size = Size(1 << 30)
    memory: Size | None = None
    free_memory: Size | None = None
    cpus: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in (*self.mounts, *self.disks):
            if not path.startswith("/"):
                raise ValueError(f"{path!r} must be an absolute path")


class Health(Section, frozen=True, kw_only=True):
    interval: Duration = Duration(60)
    probe_timeout: Duration = Duration(10)  # for a file system to answer
    max_clock_skew: Duration = Duration(5)
    stuck_after: Duration = Duration(300)
    ignore_users: tuple[str, ...] = ()  # whose processes are never stray
    strict: tuple[BuiltIn, ...] = ()  # built-in checks whose warnings are failures
    skip: tuple[BuiltIn, ...] = ()
    expect: tuple[Expect, ...] = ()
    checks: tuple[Check, ...] = ()


class Step(Command, frozen=True, kw_only=True):
    on: Literal["node", "server"] = "node"
    timeout: Duration = Duration(300)
    when: tuple[str, ...] = ()  # only if one of these checks fails; see `TROUBLES` for the other names
    needs_idle: bool = False
    reboots: bool = False  # wait for the node to boot again
    wait: Duration | None = None  # for the node to come back: 15 minutes after a reboot, else 30 seconds

    @property
    def patience(self) -> float:
        return self.wait if self.wait is not None else 900 if self.reboots else 30


UNREACHABLE = "unreachable"  # the agent does not answer
SUSPECTED = "suspected"  # the node was taken out for something that no check sees
TROUBLES = (*get_args(BuiltIn), UNREACHABLE, SUSPECTED)


class Healing(Section, frozen=True, kw_only=True):
    auto: bool = False
    delay: Duration = Duration(10)  # from a failure to the first automatic attempt
    unreachable_delay: Duration = Duration(120)  # the same for a silent node, which may only be rebooting
    backoff: Duration = Duration(300)  # before the second attempt; it then doubles
    max_attempts: Positive = 3
    forget_after: Duration = Duration(24 * 3600)  # a failure this long after the last attempt starts afresh
    max_at_once: Positive = 4
    halt_at: Annotated[int, Meta(ge=2)] = 10  # nodes failing together
    halt_window: Duration = Duration(600)  # how close in time "together" is
    idle_timeout: Duration = Duration(3600)  # for a node's jobs to end
    steps: tuple[Step, ...] = ()


class Notify(Section, frozen=True, kw_only=True):
    mail: tuple[str, ...] = ()
    webhook: str | None = None
    command: str | None = None  # on the server, with the message on its standard input
    gather: Duration = Duration(3)  # the quiet that ends a burst
    retry: Duration = Duration(10)  # after a failure; it doubles, up to ten minutes
    give_up_after: Duration = Duration(24 * 3600)
    sender: str | None = None  # by default, corral@ this host
    smtp_host: str = "localhost"
    smtp_port: Annotated[int, Meta(ge=1, le=65535)] = 25
    smtp_security: Literal["none", "starttls", "tls"] = "none"
    smtp_user: str | None = None
    smtp_password_file: str | None = None

    def __post_init__(self) -> None:
        for address in (*self.mail, self.sender or "corral"):
            if not is_mailbox(address):
                raise ValueError(f"{address!r} is not a mail address; write NAME@DOMAIN")
        if self.webhook is not None and not is_web_url(self.webhook):
            raise ValueError("webhook must be an http:// or https:// URL")
        if bool(self.smtp_user) != bool(self.smtp_password_file):
            raise ValueError("smtp_user and smtp_password_file go together")
        if self.smtp_user and self.smtp_security == "none":
            raise ValueError('a password needs smtp_security = "starttls" or "tls"')
