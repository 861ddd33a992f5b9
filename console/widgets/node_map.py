"""The heat map of all nodes, and the failing ones grouped by reason."""

from collections.abc import Callable
from functools import partial

from backend.api.nodes import NodeCell, NodeMap, Trouble, WatchNodeMap
from backend.model.nodes import NodeState
from backend.model.nodesets import expand
from console import words
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.operations.nodes import NODE_OPERATIONS, node_target
from console.operations.targets import Selection, bind
from console.spans import Line, Span, cells, joined, level, merged
from console.theme import heat
from console.widgets.columns import Column, number_column, plain
from console.widgets.nodes import node_sign
from console.widgets.pane import Scroller, centred, scroll_thumb
from console.widgets.sources import ListTable

MODES = ("state", "CPU", "memory")
MOST_NAMED = 200  # with more, names would drown the pattern
WIDEST_BLOCK = 6


def _fraction(percent: int | None) -> float | None:
    return None if percent is None else percent / 100


class MapPane(Scroller):
    """Each node is as large as the room allows: a named tile, or down to a single cell."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Map")
        self.on_select: Callable[[], None] = lambda: None
        self.selected: str | None = None
        self._cells: list[NodeCell] | None = None
        self._at = 0
        self._top = 0
        self._mode = MODES[0]
        self._longest_name = 0
        self._drawn: dict[int, tuple[object, Line]] = {}
        self._feed = Feed(desk.link, self._receive, self.failed)

    def placed(self) -> None:
        self._feed.ask(WatchNodeMap() if self.area else None)

    def _receive(self, found: NodeMap) -> None:
        self._cells, self.problem = found.cells, None
        self._longest_name = max((cells(cell.name) for cell in found.cells), default=0)
        self._go_to(next((at for at, cell in enumerate(found.cells) if cell.name == self.selected), 0))
        self.desk.navigator.offer_again()

    def _go_to(self, at: int) -> None:
        self._at = max(0, min(at, len(self._cells or ()) - 1))
        self.selected = self._cells[self._at].name if self._cells else None
        self.on_select()
        self.redraw()

    def _grid(self) -> tuple[int, int, int]:
        """The width of a node, how many are in a row, and the width of the rows' labels."""
        (width, height), count = self.inner, len(self._cells or ())
        label = self._longest_name + 1
        named = [(max(label + extra, WIDEST_BLOCK + 1), 0) for extra in (9, 3)] * (count <= MOST_NAMED)
        for size, margin in (*named, *((size, label) for size in range(WIDEST_BLOCK, 0, -1)), (1, 0)):
            across = max(1, (width - margin) // size)
            if margin and across > 10:
                across -= across % 10
            if across * height >= count:
                break
        return size, across, margin

    def _tile(self, cell: NodeCell, size: int, chosen: bool) -> list[Span]:
        sign, roles = node_sign(cell.state, cell.drained)
        load = _fraction(cell.cpu if self._mode == "CPU" else cell.mem)
        measured = self._mode != "state"
        in_service = cell.state is NodeState.ALIVE and not cell.drained
        if measured and in_service:
            sign, roles = ("·", "dim") if load is None else (level(load), heat(load))
        elif in_service:
            sign = "■"
        else:
            roles += " bold"
        if size <= WIDEST_BLOCK:
            block = sign * max(1, size - 1) if in_service else sign.center(max(1, size - 1))
            look = "text reverse" if chosen else roles if in_service else f"{roles} reverse"
            return [("◆" * len(block) if chosen and in_service else block, look), (" " * (size > 1), roles)]
        amount = f"{words.percent(load):>5} " * (size >= self._longest_name + 10) if measured else ""
        name = f" {cell.name:<{self._longest_name}}{amount}".ljust(size - 2)
        cursor = (" cursor" if self.active else " resting") * chosen
        return [(sign, roles + cursor), (name, ("" if in_service else roles) + cursor), (" ", "")]

    def body(self) -> list[Line]:
        if not self._cells:
            return centred([self.problem or ("Loading…" if self._cells is None else "No nodes.")], self.inner)
        size, across, margin = self._grid()
        row, height = self._at // across, self.inner.height
        self._top = max(0, row - height + 1, min(self._top, row, self._rows() - height))
        before, self._drawn = self._drawn, {}
        for start in range(self._top * across, min(len(self._cells), (self._top + height) * across), across):
            nodes = self._cells[start : start + across]
            chosen = self._at - start if 0 <= self._at - start < across else None
            looks = (nodes, size, margin, chosen, self._mode, self.active)
            if start in before and before[start][0] == looks:
                self._drawn[start] = before[start]
                continue
            tiles = (span for at, cell in enumerate(nodes) for span in self._tile(cell, size, at == chosen))
            self._drawn[start] = looks, merged(((nodes[0].name.ljust(margin)[:margin], "dim"), *tiles))
        return [line for _, line in self._drawn.values()]

    def _rows(self) -> int:
        return -(-len(self._cells or ()) // self._grid()[1])

    def thumb(self) -> range:
        return scroll_thumb(self._top, self.inner.height, self._rows(), self.inner.height)

    def caption(self) -> Line:
        legend: list[Line] = [((f"by {self._mode}", ""),)]
        if self._mode == "state":
            legend.append((("■", "good"), (" Alive", "dim")))
        else:
            legend.append((("0 ", "dim"), *((level(n / 8), heat(n / 7)) for n in range(8)), (" 100%", "dim")))
        odd = {(cell.state, cell.drained and cell.state is NodeState.ALIVE) for cell in self._cells or ()}
        for state, drained in sorted(odd - {(NodeState.ALIVE, False)}):
            legend.append((node_sign(state, drained), (" drained" if drained else f" {state}", "dim")))
        return joined(legend, ("  ", ""))

    def footnote(self) -> Line:
        if not self._cells:
            return ()
        cell = self._cells[self._at]
        state = f" {cell.state}{', drained' * cell.drained}"
        loads = f"  CPU {words.percent(_fraction(cell.cpu))}  memory {words.percent(_fraction(cell.mem))}"
        return ((cell.name, "bold"), (state, node_sign(cell.state, cell.drained)[1]), (loads, ""))

    def move(self, rows: int) -> None:
        self._go_to(self._at + rows * self._grid()[1])

    def pointed(self, x: int, y: int, double: bool) -> None:
        size, across, margin = self._grid()
        at = (self._top + y) * across + (x - margin) // size
        if 0 <= x - margin < across * size and at < len(self._cells or ()):
            self._go_to(at)
            if double:
                self.desk.navigator.perform("open")

    def _next_mode(self) -> None:
        self._mode = MODES[(MODES.index(self._mode) + 1) % len(MODES)]
        self.redraw()

    def handlers(self) -> Handlers:
        handlers = super().handlers() | {"map-colour": self._next_mode}
        if name := self.selected:
            handlers["left"] = partial(self._go_to, self._at - 1)
            handlers["right"] = partial(self._go_to, self._at + 1)
            handlers["open"] = partial(self.desk.navigator.open_node, name)
            handlers |= bind(NODE_OPERATIONS, self.desk, lambda: Selection([node_target(name)]))
        return handlers


TROUBLE_COLUMNS: tuple[Column[Trouble], ...] = (
    number_column("COUNT", "count", "{:,}".format, 6, 0),
    Column("NODES", lambda trouble, _: plain(trouble.nodes, "bold"), 18, 0, "nodes", most=50),
    Column("STATE", lambda trouble, _: plain(trouble.state, "warn"), 10, 1, "state", most=24),
    Column("REASON", lambda trouble, _: plain(trouble.reason), 20, 0, "reason", most=300),
)


class TroublesTable(ListTable[Trouble]):
    """An action here hits every node of the row."""

    noun = "group"

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Out of service", TROUBLE_COLUMNS, "count")
        self.descending = True
        self._feed: Feed[NodeMap] = Feed(desk.link, lambda found: self.load(found.troubles), self.failed)

    def placed(self) -> None:
        self._feed.ask(WatchNodeMap() if self.area else None)

    def identity(self, row: Trouble) -> str:
        return f"“{row.state}: {row.reason}”"

    def _members(self) -> Selection | None:
        if self.selection() is None or self.selected is None:
            return None
        return Selection([node_target(name) for name in expand(self.selected.nodes)])

    def opener(self, row: Trouble) -> Callable[[], None]:
        if row.count == 1:
            return partial(self.desk.navigator.open_node, row.nodes)
        return partial(self.desk.navigator.open_tab, "nodes", row.nodes)

    def handlers(self) -> Handlers:
        return super().handlers() | (bind(NODE_OPERATIONS, self.desk, self._members) if self.total else {})

    def caption(self) -> Line:
        return (("by reason", "dim"), (self.filter and f"  /{self.filter}", "warn"))

    def nothing(self) -> list[str]:
        return ["Every node is in service."]
