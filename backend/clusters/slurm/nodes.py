"""Reading sinfo's rows."""

import re

from msgspec.structs import replace

from backend.clusters.attached.scheduler import HEALTH_DRAIN, NodeReport
from backend.clusters.slurm.hostlists import hosts
from backend.clusters.slurm.table import Table
from backend.model.errors import CorralError
from backend.model.nodes import NodeState, Queue

_FIELDS = (
    *("PartitionName", "Available", "PriorityTier", "NodeList", "StateComplete"),
    *("CPUs", "Memory", "User", "TimeStamp", "Reason"),
)
_SUFFIXES = {
    "*": "not_responding",
    "~": "powered_down",
    "#": "powering_up",
    "!": "power_down",
    "%": "powering_down",
    "$": "maintenance",
    "@": "reboot_requested",
    "^": "reboot_issued",
    "-": "planned",
}
_DRAINED = {"drain", "drained", "draining", "drng"}
_BOOTING = {"powering_up", "reboot_issued", "boot"}
_ABSENT = _BOOTING | {"future", "futr", "powered_down", "powering_down"}
_SUSPECTED = {"not_responding", "error", "unknown", "unk", "invalid_reg", "inval", "fail", "failing", "failg"}


def node_table() -> Table:
    return Table("sinfo", _FIELDS)


def parse_state(word: str) -> set[str]:
    """The base state and the flags of "mixed+drain" or "idle#". Unknown ones are kept, and harm nothing."""
    word = word.lower()
    return {*re.findall(r"[a-z_]+", word), *(_SUFFIXES[mark] for mark in word if mark in _SUFFIXES)}


def _state(flags: set[str]) -> NodeState:
    if flags & _ABSENT:
        return NodeState.ABSENT
    if "down" in flags:
        return NodeState.DEAD
    return NodeState.SUSPECTED if flags & _SUSPECTED else NodeState.ALIVE


def read_nodes(table: Table, output: bytes) -> tuple[list[NodeReport], list[Queue]]:
    """A row stands for the nodes of one partition that are alike."""
    nodes: dict[str, NodeReport] = {}
    queues = {}
    for line in table.rows(output):
        row = table.values(line)
        try:
            if row["PartitionName"] not in ("", "n/a"):
                queues[row["PartitionName"]] = _queue(row)
            if names := hosts(row["NodeList"]):
                first = _report(names[0], row)
                nodes |= {name: replace(first, name=name) for name in names}
        except ValueError:
            raise table.unreadable(line) from None
    if not nodes:
        raise CorralError("sinfo lists no nodes: may corral's user see them (PrivateData)?")
    return list(nodes.values()), list(queues.values())


def _queue(row: dict[str, str]) -> Queue:
    word = row["Available"]
    return Queue(
        name=row["PartitionName"],
        started=word in ("up", "drain"),  # a drained partition still starts what it holds
        reason="" if word == "up" else f"the partition is {word}",
        priority=int(row["PriorityTier"]),
        scheduler_state=word,
    )


def _is_own_reason(reason: str, drained: bool) -> bool:
    """Slurm keeps the reason of a drain when it marks the node DOWN; an admin has to give a new one."""
    own = reason == "Not responding" or reason.startswith("Node unexpectedly rebooted")
    return reason.startswith(HEALTH_DRAIN) or (own and not drained)


def _report(name: str, row: dict[str, str]) -> NodeReport:
    flags = parse_state(row["StateComplete"])
    reason = "" if row["Reason"] == "none" else row["Reason"]
    since = float(row["TimeStamp"]) if row["TimeStamp"].isdigit() else None
    drained = bool(flags & _DRAINED)
    return NodeReport(
        name=name,
        word=row["StateComplete"],
        state=_state(flags),
        drained=drained,
        reason=reason,
        actor=None if row["User"] == "Unknown" else row["User"],
        since=since,
        drained_since=since,
        cpus=int(row["CPUs"].rstrip("+")),
        memory=int(row["Memory"].rstrip("+")) << 20,
        booting=bool(flags & _ABSENT),
        own_doing=_state(flags) is NodeState.DEAD and _is_own_reason(reason, drained),
    )
