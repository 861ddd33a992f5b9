"""Lists, windows, the map and details of nodes."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from backend.api.jobs import JobRow
from backend.api.nodes import (
    ListNodes,
    NodeCell,
    NodeDetail,
    NodeMap,
    NodeRow,
    NodeWindow,
    ShowNode,
    Trouble,
    WatchNodeMap,
    WatchNodes,
)
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes
from backend.model.callers import Caller
from backend.model.errors import UsageError
from backend.model.filters import MAX_LENGTH, MAX_TERMS, must_be_few
from backend.model.jobs import ON_NODES, Job
from backend.model.nodes import NodeState
from backend.model.nodesets import fold, names_in, natural_key
from backend.server.routes import Call, Routes
from backend.server.rows import Rows, held_nodes_stay
from backend.server.telemetry import Telemetry
from backend.server.views.access import must_be_open
from backend.server.views.orderings import Orderings, Spec
from backend.server.views.pulse import CALM, Pulse, check_window, window_offset
from backend.store.change import Change
from backend.store.ledger import Ledger

_BADNESS = {state: rank for rank, state in enumerate(NodeState)}
_SORTS: dict[str, Callable[[NodeRow], Any]] = {
    **{field: attrgetter(field) for field in NodeRow.__struct_fields__},
    "state": lambda row: (_BADNESS[row.state], row.drained),
    "reason": lambda row: row.reason or None,
}
_natural_key = lru_cache(maxsize=1 << 17)(natural_key)


class NodeViews:
    def __init__(
        self,
        rows: Rows,
        ledger: Ledger,
        telemetry: Telemetry,
        cluster: Cluster,
        orderings: Orderings,
        pulse: Pulse,
        job_row: Callable[[Job], JobRow],
    ) -> None:
        self._rows = rows
        self._ledger = ledger
        self._telemetry = telemetry
        self._cluster = cluster
        self._orderings = orderings
        self._pulse = pulse
        self._job_row = job_row
        self._table: dict[str, NodeRow] = {}
        self._table_at: int | None = None
        self._touched: set[str] = set()
        self._map: tuple[dict[str, NodeRow], NodeMap] | None = None
        ledger.listen(self._note)

    def routes(self) -> Routes:
        return {
            ListNodes: self._list,
            WatchNodes: self._watch,
            WatchNodeMap: self._heat,
            ShowNode: self._show,
        }

    def table(self) -> dict[str, NodeRow]:
        """Every node's row, in natural order. It is the same object for as long as nothing changes."""
        nodes = self._ledger.nodes
        if self._table_at != self._pulse.round():
            self._table = {name: self._rows.node(nodes[name]) for name in sorted(nodes, key=_natural_key)}
            self._table_at = self._pulse.round()
        elif self._touched:
            self._table = self._table | {n: self._rows.node(nodes[n]) for n in self._touched if n in nodes}
        self._touched.clear()
        return self._table

    def _note(self, change: Change) -> None:
        for name, node in change.nodes.items():
            self._touched.add(name)
            if node is None or name not in self._table:
                self._table_at = None
        for key, job in change.jobs.items():
            before = change.jobs_before[key]
            if not (before and held_nodes_stay(before, job)):
                self._touched.update(job.nodes, before.nodes if before else ())

    def _as_seen_by(self, caller: Caller, rows: Iterable[NodeRow]) -> list[NodeRow]:
        if self._orderings.viewer(caller) is None:
            return list(rows)
        jobs = Counter(node for job in self._orderings.get(Spec(), caller).moving for node in job.nodes)
        return [replace(row, jobs=jobs[row.name]) for row in rows]

    async def _list(self, call: Call, request: ListNodes) -> AsyncIterator[list[NodeRow]]:
        must_be_open(self._cluster, call.caller, "see-nodes")
        nodes = self._ledger.nodes
        names = (
            sorted(nodes, key=_natural_key)
            if request.nodes is None
            else known_nodes(self._ledger, request.nodes)
        )
        yield self._as_seen_by(call.caller, (self._rows.node(nodes[name]) for name in names))

    async def _watch(self, call: Call, request: WatchNodes) -> AsyncIterator[NodeWindow]:
        must_be_open(self._cluster, call.caller, "see-nodes")
        check_window(request.limit)
        if request.sort not in _SORTS:
            raise UsageError(
                f"nodes cannot be sorted by {request.sort[:40]!r}; they can by {', '.join(_SORTS)}"
            )
        tests = _read_node_filter(request.filter)
        offset = request.offset
        last: tuple[dict[str, NodeRow], NodeWindow] | None = None

        def look() -> NodeWindow:
            nonlocal offset, last
            table = self.table()
            if last and last[0] is table:
                return last[1]
            rows = self._as_seen_by(call.caller, table.values())
            for test in tests:
                rows = list(filter(test, rows))
            rows = _sorted(rows, request.sort, request.descending)
            at = next((index for index, row in enumerate(rows) if row.name == request.anchor), None)
            start = window_offset(offset, request.limit, len(rows), at, request.anchor_row)
            if at is not None:
                offset = start
            window = NodeWindow(
                total=len(rows), offset=start, rows=rows[start:][: request.limit], anchor_at=at
            )
            last = (table, window)
            return window

        async for window in self._pulse.changes(look, gap=0.05):
            yield window

    async def _heat(self, call: Call, request: WatchNodeMap) -> AsyncIterator[NodeMap]:
        must_be_open(self._cluster, call.caller, "see-nodes")
        async for node_map in self._pulse.changes(self._current_map, CALM):
            yield node_map

    def _current_map(self) -> NodeMap:
        table = self.table()
        if self._map is None or self._map[0] is not table:
            cells = list(map(_cell, table.values()))
            self._map = (table, NodeMap(cells=cells, troubles=_troubles(table.values())))
        return self._map[1]

    async def _show(self, call: Call, request: ShowNode) -> AsyncIterator[NodeDetail]:
        must_be_open(self._cluster, call.caller, "see-nodes")
        select = self._orderings.selector((), call.caller)

        def look() -> NodeDetail:
            name, *others = known_nodes(self._ledger, request.name)
            if others:
                raise UsageError("name one node")
            node, live = self._ledger.nodes[name], self._telemetry.node(name)
            jobs = select([job for job in self._ledger.jobs_on(name) if job.state in ON_NODES])
            jobs.sort(key=attrgetter("key"))
            holders = defaultdict(list)
            for job in jobs:
                for cpu in next(share.cpus for share in job.shares if share.node == name):
                    holders[cpu].append(job.id)
            return NodeDetail(
                row=replace(self._rows.node(node), jobs=len(jobs)),
                hardware=node.hardware,
                verdicts=node.verdicts,
                drain=node.drain,
                jobs=list(map(self._job_row, jobs)),
                holders=dict(holders),
                loads=dict(live.loads) if live and not live.stale else {},
            )

        async for detail in self._pulse.changes(look, gap=0.05):
            yield detail
            if not request.follow:
                return


def _read_node_filter(text: str) -> list[Callable[[NodeRow], bool]]:
    """Each word is a node set, or is found in a name, state or reason. A leading minus turns it round."""
    words = text.split()
    if len(text) > MAX_LENGTH or len(words) > MAX_TERMS:
        raise UsageError(f"a filter has at most {MAX_LENGTH:,} characters and {MAX_TERMS} terms")
    tests, named = [], []
    for word in words:
        negated = word[0] in "-!" and len(word) > 1
        word = word.lstrip("-!") or "-" if negated else word
        word = word.lower().removeprefix("state:").removeprefix("node:")
        named.append(_named_by(word))
        must_be_few(named)
        tests.append(_node_test(word, named[-1], negated))
    return tests


def _named_by(word: str) -> frozenset[str]:
    if "[" in word:
        return names_in(word)
    with suppress(UsageError):  # it may be a part of a reason
        if "," in word:
            return names_in(word)
    return frozenset()


def _node_test(word: str, names: frozenset[str], negated: bool) -> Callable[[NodeRow], bool]:
    return lambda row: (row.name.lower() in names or word in _words(row)) is not negated


def _words(row: NodeRow) -> str:
    marks = "drained " * row.drained + "healing " * row.healing + "stale unreachable" * row.stale
    return f"{row.name} {row.state} {row.scheduler_state or ''} {row.reason} {marks}".lower()


def _sorted(rows: list[NodeRow], field: str, descending: bool) -> list[NodeRow]:
    """From natural order, with unknown values last."""
    if field == "name":
        return rows[::-1] if descending else rows
    value = _SORTS[field]
    known = sorted((row for row in rows if value(row) is not None), key=value, reverse=descending)
    return known if len(known) == len(rows) else known + [row for row in rows if value(row) is None]


def _cell(row: NodeRow) -> NodeCell:
    cpu, mem = (None, None) if row.stale else (_percent(row.cpu, row.cpus), _percent(row.mem, row.mem_total))
    return NodeCell(row.name, row.state, row.drained, cpu, mem)


def _percent(part: float | None, whole: float | None) -> int | None:
    return min(100, round(100 * part / whole)) if part is not None and whole else None


def _troubles(rows: Iterable[NodeRow]) -> list[Trouble]:
    """The largest group first. A reason that names its own node is the same reason on another."""
    groups: defaultdict[tuple[str, str], list[NodeRow]] = defaultdict(list)
    for row in rows:
        if row.state is not NodeState.ALIVE or row.drained:
            state = "Drained" if row.state is NodeState.ALIVE else str(row.state)
            groups[state, _without_name(row.reason, row.name)].append(row)
    troubles = [
        Trouble(fold(row.name for row in group), len(group), state, reason if group[1:] else group[0].reason)
        for (state, reason), group in groups.items()
    ]
    return sorted(troubles, key=lambda trouble: -trouble.count)


def _without_name(reason: str, node: str) -> str:
    if node not in reason:
        return reason
    return " ".join(
        w.replace(node, "NODE") if w.strip(":;,.()`'\"") == node else w for w in reason.split(" ")
    )
