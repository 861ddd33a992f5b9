"""Requests about checks, healing and commands on nodes."""

from typing import Literal

from msgspec import Struct

from backend.api.request import Request

LineKind = Literal["plan", "step", "output", "check", "healed", "failed"]


class CheckResult(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["ok", "warning", "failed"]  # only "failed" suspects the node
    message: str


class NodeChecks(Struct, kw_only=True):
    node: str
    time: float
    passed: bool
    results: list[CheckResult]


class HealLine(Struct, kw_only=True):
    """`plan` lines answer a dry run; each node's last line is `healed` or `failed`."""

    node: str
    time: float
    kind: LineKind
    text: str


class HealRun(Struct, kw_only=True):
    id: int
    node: str
    actor: str
    started: float
    ended: float | None
    healed: bool | None
    lines: list[HealLine]  # empty unless the caller is an admin


class NodeHealth(Struct, kw_only=True):
    checks: NodeChecks | None
    runs: list[HealRun]  # newest first


class CommandResult(Struct, kw_only=True):
    node: str
    exit_status: int | None  # None: it could not run, and `output` says why
    output: bytes


class CheckNodes(Request[NodeChecks], kw_only=True):
    nodes: str


class HealNodes(Request[HealLine], kw_only=True):
    """Healing goes on if the client leaves."""

    nodes: str
    dry_run: bool = False


class ShowHealth(Request[NodeHealth], kw_only=True):
    node: str
    follow: bool = False


class ExecOnNodes(Request[CommandResult], kw_only=True):
    nodes: str
    command: list[str]  # joined and given to the shell, as ssh does
    timeout: float = 60
