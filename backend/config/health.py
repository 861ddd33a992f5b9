"""Checks, healing and notifications."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta

from backend.config.values import Duration, Section, Size
from backend.model.addresses import is_mailbox, is_web_url
from backend.model.errors import UsageError
from backend.model.nodesets import expand

Positive = Annotated[int, Meta(ge=1)]
BuiltIn = Literal["mounts", "disk", "memory", "cpus", "clock", "stuck", "stray", "cgroups"]


class ForNodes(Section, frozen=True, kw_only=True):
    nodes: str | None = None  # a node set; by default, every node

    def __post_init__(self) -> None:
        try:
            expand(self.nodes or "all")
        except UsageError as error:
            raise ValueError(f"nodes: {error}") from None

    def applies_to(self, node: str) -> bool:
        return not self.nodes or node in expand(self.nodes)


class Command(ForNodes, frozen=True, kw_only=True):
    name: str
    command: str  # given to the shell
    timeout: Duration = Duration(60)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.name.strip() or not self.name.isprintable():
            raise ValueError("name must be one line of text")
        if not self.command.strip():
            raise ValueError("command is empty")
        if self.timeout <= 0:
            raise ValueError("timeout must be above 0")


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

    def __post_init__(self) -> None:
        if self.interval <= 0 or self.probe_timeout <= 0:
            raise ValueError("interval and probe_timeout must be above 0")
        _must_differ(self.checks, "checks")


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

    def __post_init__(self) -> None:
        _must_differ(self.steps, "steps")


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


def check_step_conditions(health: Health, healing: Healing) -> None:
    """A misspelt name would make its step never run."""
    known = [*(check.name for check in health.checks), *TROUBLES]
    for step in healing.steps:
        if unknown := [name for name in step.when if name not in known]:
            raise ValueError(f"step {step.name!r} is for {unknown[0]!r}; use one of {', '.join(known)}")


def _must_differ(commands: Sequence[Command], what: str) -> None:
    names = [command.name for command in commands]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two {what} are named {twice!r}; give each its own name")
