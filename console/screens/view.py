"""The base of the screens: a header, panes tiled to the terminal's size, and a footer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import textual.screen
from textual import events
from textual.app import ComposeResult
from textual.geometry import NULL_OFFSET, NULL_SPACING, Region, Size
from textual.layout import Layout, WidgetPlacement
from textual.screen import Screen
from textual.widget import Widget

from console.actions import Handlers
from console.desk import Desk
from console.widgets.activity import ActivityPane
from console.widgets.bars import DialogHost, Footer, Header, StatusLine
from console.widgets.canvas import Canvas
from console.widgets.graphs import GraphsPane
from console.widgets.pane import Pane

Tiles = dict[tuple[Pane, ...], Region]  # panes that are listed together take turns in one place
SMALLEST = Size(40, 12)

# After a frame, Textual paints nothing for up to two periods. At its own 1/60 s, a key that follows live data
# would wait that long. Frames are painted only when something has changed, so a short period costs nothing.
textual.screen.UPDATE_PERIOD = 0.001  # type: ignore[misc]


def _cuts(start: int, size: int, weights: Sequence[float]) -> list[tuple[int, int]]:
    edges = [start + round(size * part / sum(weights)) for part in accumulate(weights, initial=0)]
    return [(begin, end - begin) for begin, end in pairwise(edges)]


def stacked(region: Region, *weights: float) -> list[Region]:
    return [
        Region(region.x, y, region.width, height) for y, height in _cuts(region.y, region.height, weights)
    ]


def beside(region: Region, *weights: float) -> list[Region]:
    return [Region(x, region.y, width, region.height) for x, width in _cuts(region.x, region.width, weights)]


class Placed(Layout):
    """Puts each widget where its screen says; later ones lie over earlier ones."""

    name = "placed"

    def __init__(self) -> None:
        self.regions: dict[Canvas, Region] = {}

    def arrange(
        self, parent: Widget, children: list[Widget], size: Size, greedy: bool = True
    ) -> list[WidgetPlacement]:
        return [
            WidgetPlacement(region.intersection(size.region), NULL_OFFSET, NULL_SPACING, widget, order)
            for order, (widget, region) in enumerate(self.regions.items())
            if widget in children
        ]


class View(Screen[None]):
    DEFAULT_CSS = "View { overflow: hidden; background: ansi_default; }"
    AUTO_FOCUS = None
    ALLOW_SELECT = False
    tab: str | None = None

    def __init__(self, desk: Desk, graphs: GraphsPane, panes: Sequence[Pane]) -> None:
        """The first pane starts as the active one."""
        super().__init__()
        self.desk = desk
        self.graphs = graphs
        self.current = panes[0]
        self.enlarged = False
        self.terminal = Size(0, 0)  # empty while another screen covers this one
        self._results = ActivityPane(desk)
        self._panes = [*panes, self._results]
        self._recent = list(self._panes)  # the last to be active comes first
        self._placed = Placed()
        self.header = Header(desk, lambda: self.tab)
        self.footer = Footer(desk)
        self._status = StatusLine(desk)
        self._dialog = DialogHost(desk)
        self._canvases = [self.header, *self._panes, self.footer, self._status, self._dialog]
        self._turns: list[Pane] = []  # the order of the tab key
        for pane in self._panes:
            pane.activate = self.activate

    def tiles(self, body: Region) -> Tiles:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield from self._canvases

    @property
    def layout(self) -> Layout:
        return self._placed

    def on_resize(self, event: events.Resize) -> None:
        self.desk.navigator.rearrange()

    def cover(self) -> None:
        self.retile(Size(0, 0))

    def retile(self, terminal: Size) -> None:
        """Places and redraws everything. What is off the screen asks the server for nothing."""
        self.terminal = terminal
        regions = (
            self._regions(Size(max(terminal.width, SMALLEST.width), max(terminal.height, SMALLEST.height)))
            if terminal
            else {}
        )
        for canvas in self._canvases:
            canvas.place(regions[canvas].size if canvas in regions else Size(0, 0))
        if regions != self._placed.regions:
            self._placed.regions = regions
            self._clear_arrangement_cache()
            self.refresh(layout=True)

    def _regions(self, size: Size) -> dict[Canvas, Region]:
        width, height = size
        body = Region(0, Header.HEIGHT, width, height - Header.HEIGHT - 1)
        tiles = self._tiles_with_results(body)
        self._turns = [pane for peers in tiles for pane in peers]
        if self.current not in self._turns:
            self.current = next(pane for pane in self._recent if pane in self._turns)
            self.enlarged = False
        if self.enlarged:
            tiles = {(self.current,): body}
        regions: dict[Canvas, Region] = {self.header: Region(0, 0, width, Header.HEIGHT)}
        for peers, region in tiles.items():
            pane = self.current if self.current in peers else min(peers, key=self._recent.index)
            pane.peers, pane.active = peers, pane is self.current
            regions[pane] = region
        regions[self.footer] = Region(0, height - 1, width, 1)
        if lines := len(self._status.wrapped(width)):
            regions[self._status] = Region(0, height - 1 - lines, width, lines)
        if self.desk.dialogs:
            regions[self._dialog] = self.desk.dialogs[0].region(size)
        return regions

    def _tiles_with_results(self, body: Region) -> Tiles:
        if not self.desk.activity.open:
            return self.tiles(body)
        height = max(4, min(self._results.wanted_height(), body.height * 2 // 5, 16))
        above, below = body.split_horizontal(-height)
        return self.tiles(above) | {(self._results,): below}

    def bring_forward(self, pane: Pane) -> None:
        """Shows it in the place that it shares with others."""
        self._recent.remove(pane)
        self._recent.insert(0, pane)

    def activate(self, pane: Pane) -> None:
        self.bring_forward(pane)
        self.current = pane
        self.desk.navigator.rearrange()

    def show_results(self) -> None:
        self._results.redraw()

    def _turn(self, step: int) -> None:
        if self.current in self._turns:
            self.activate(self._turns[(self._turns.index(self.current) + step) % len(self._turns)])

    def toggle_enlarged(self) -> None:
        self.enlarged = not self.enlarged
        self.desk.navigator.rearrange()

    def toggle_results(self) -> None:
        self.desk.activity.open = not self.desk.activity.open
        if self.desk.activity.open:
            self.current = self._results
        self.desk.navigator.rearrange()

    def jump_to(self, moment: float) -> None:
        self.graphs.jump_to(moment)
        self.enlarged = False
        self.bring_forward(self.graphs)
        if self.graphs in self.current.peers:
            self.current = self.graphs
        self.desk.navigator.rearrange()

    def step_back(self) -> Callable[[], None] | None:
        if self.desk.activity.open and (not self.enlarged or self.current is self._results):
            return self.toggle_results
        return self.current.step_back() or (self.toggle_enlarged if self.enlarged else None)

    def handlers(self) -> Handlers:
        handlers: Handlers = {
            "next-pane": partial(self._turn, 1),
            "previous-pane": partial(self._turn, -1),
            "maximise": self.toggle_enlarged,
            "activity": self.toggle_results,
        }
        if back := self.step_back():
            handlers["back"] = back
        if self.graphs.area:
            handlers |= self.graphs.graph_handlers()
        return handlers | self.current.handlers()
