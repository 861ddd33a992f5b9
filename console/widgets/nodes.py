"""The tables of nodes and of queues."""

from collections.abc import Callable
from functools import partial
from typing import Any

from backend.api.nodes import ListQueues, NodeRow, QueueRow, WatchNodes
from backend.model.nodes import NodeState
from console import words
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.operations.nodes import NODE_OPERATIONS, QUEUE_OPERATIONS, node_target
from console.operations.targets import Target, bind
from console.spans import Line, Span, joined
from console.widgets.columns import Column, gauge, number_column, plain, share
from console.widgets.sources import ListTable, WindowTable

STATE_ROLES = {
    NodeState.ALIVE: "good",
    NodeState.SUSPECTED: "bad",
    NodeState.ABSENT: "dim",
    NodeState.DEAD: "bad",
}


def node_sign(state: NodeState, drained: bool) -> Span:
    if drained and state is NodeState.ALIVE:
        return words.DRAINED_SIGN, "warn"
    return words.NODE_SIGNS[state], STATE_ROLES[state]


def node_state(node: NodeRow) -> Line:
    sign, roles = node_sign(node.state, node.drained)
    return ((f"{sign} {words.node_state(node)}", roles),)


def node_note(node: NodeRow) -> Line:
    text = node.reason or node.link_error or "its agent is not answering" * node.stale
    return ((text, "warn"),) if text else ()


def _cpu(node: NodeRow, width: int) -> Line:
    return gauge(share(node.cpu, node.cpus), width, "dim" if node.stale else "cpu", alarming=False)


def _mem(node: NodeRow, width: int) -> Line:
    return gauge(share(node.mem, node.mem_total), width, "dim" if node.stale else "mem")


def _taken(node: NodeRow, _: int) -> Line:
    return ((str(node.cpus_taken), ""), (f"/{node.cpus or words.UNKNOWN}", "dim"))


COLUMNS: tuple[Column[NodeRow], ...] = (
    Column("NODE", lambda node, _: plain(node.name, "bold"), 12, 0, "name", most=32),
    Column("STATE", lambda node, _: node_state(node), 12, 0, "state", most=40, largest_first=True),
    number_column("JOBS", "jobs", str, 5, 4),
    Column("TAKEN", _taken, 7, 5, "cpus_taken", number=True, largest_first=True),
    Column("CPU", _cpu, 11, 2, "cpu", largest_first=True),
    Column("MEM", _mem, 11, 1, "mem", largest_first=True),
    Column("USED", lambda node, _: plain(words.size(node.mem)), 8, 8, number=True),
    number_column("TOTAL", "mem_total", words.size, 8, 8),
    Column(
        "CONTAINMENT", lambda node, _: plain(node.containment or words.UNKNOWN, "dim"), 12, 10, "containment"
    ),
    number_column("SINCE", "since", words.moment, 12, 9),
    Column("REASON", lambda node, _: node_note(node), 24, 3, "reason", most=200, largest_first=True),
)


class NodesTable(WindowTable[NodeRow]):
    noun = "node"
    filter_example = "n[01-16], or words of a name, state or reason"
    markable = True

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Nodes", COLUMNS, "name")

    def identity(self, row: NodeRow) -> str:
        return row.name

    def target(self, row: NodeRow) -> Target:
        return node_target(row.name)

    def window_request(self, filter: str, **window: Any) -> WatchNodes:
        return WatchNodes(filter=filter, **window)

    def opener(self, row: NodeRow) -> Callable[[], None]:
        return partial(self.desk.navigator.open_node, row.name)

    def handlers(self) -> Handlers:
        return super().handlers() | (
            bind(NODE_OPERATIONS, self.desk, self.selection) if self.has_targets() else {}
        )

    def about(self, row: NodeRow) -> Line:
        return node_note(row)

    def position(self) -> Line:
        """The way to the node that is short of memory, for which the footer has no room."""
        offered = self.active and self.sort != "mem" and self.total and not self.footnote()
        hint = self.desk.hint("sort-memory", "sorts by memory") if offered else ""
        return joined([((hint, "dim"),) * bool(hint), super().position()])

    def nothing(self) -> list[str]:
        return ["No nodes.", "List them under [cluster] in corral.toml; `corral init` writes one."]


def _queue_state(queue: QueueRow, _: int) -> Line:
    own = f" ({queue.scheduler_state})" if queue.scheduler_state else ""
    return ((f"● Started{own}", "good"),) if queue.started else ((f"■ Stopped{own}", "warn"),)


QUEUE_COLUMNS: tuple[Column[QueueRow], ...] = (
    Column("QUEUE", lambda queue, _: plain(queue.name, "bold"), 16, 0, "name", most=32),
    Column("STATE", _queue_state, 12, 0, "started", most=28),
    number_column("PRIORITY", "priority", str, 9, 3),
    number_column("RUNNING", "running", "{:,}".format, 8, 1),
    number_column("WAITING", "waiting", "{:,}".format, 8, 1),
    Column("REASON", lambda queue, _: plain(queue.reason, "warn"), 16, 2, most=200),
)


class QueuesTable(ListTable[QueueRow]):
    noun = "queue"
    markable = True

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Queues", QUEUE_COLUMNS, "name")
        self._feed: Feed[list[QueueRow]] = Feed(desk.link, self.load, self.failed)

    def placed(self) -> None:
        self._feed.ask(ListQueues(follow=True) if self.area else None)

    def identity(self, row: QueueRow) -> str:
        return row.name

    def opener(self, row: QueueRow) -> Callable[[], None]:
        return partial(self.desk.navigator.open_tab, "jobs", f"queue:{row.name}")

    def handlers(self) -> Handlers:
        return super().handlers() | bind(QUEUE_OPERATIONS, self.desk, self.selection)

    def nothing(self) -> list[str]:
        return ["No queues.", "`corral doctor` tests the way to the scheduler."]
