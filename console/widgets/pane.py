"""A framed part of a screen, which can be the active one and be maximised."""

from collections.abc import Callable, Sequence
from functools import partial

from textual.geometry import Size

from backend.model.errors import CorralError
from console.actions import Handlers
from console.desk import Desk
from console.spans import Line, apart, cells, clip, fit, length, wrap
from console.theme import Palette
from console.widgets.canvas import Button, Canvas

FAR = 10**9


def framed(top: Line, body: Sequence[Line], bottom: Line, area: Size, roles: str, thumb: range) -> list[Line]:
    """`thumb` is the rows at which the right edge shows the scroll position."""
    width, height = area.width - 4, area.height - 2
    left, edges = ("│ ", roles), ((" │", roles), (" ┃", "dim" if roles == "faint" else roles))
    rows = [*body[:height], *[()] * (height - len(body))]
    return [
        (("╭─", roles), *apart(top, (), width, ("─", roles)), ("─╮", roles)),
        *((left, *fit(row, width), edges[y in thumb]) for y, row in enumerate(rows)),
        (("╰─", roles), *apart(bottom, (), width, ("─", roles)), ("─╯", roles)),
    ]


def padded(line: Line, width: int) -> Line:
    return ((" ", ""), *clip(line, width - 2), (" ", "")) if line and width > 4 else ()


def scroll_thumb(top: int, shown: int, total: int, height: int) -> range:
    if total <= shown:
        return range(0)
    size = max(1, height * shown // total)
    start = round((height - size) * min(1, top / (total - shown)))
    return range(start, start + size)


def centred(texts: Sequence[str], area: Size) -> list[Line]:
    lines = [line for text in texts if text for line in wrap(text, area.width)]
    above: list[Line] = [()] * ((area.height - len(lines)) // 2)
    return above + [((" " * ((area.width - cells(line)) // 2) + line, "dim"),) for line in lines]


class Pane(Canvas):
    def __init__(self, desk: Desk, title: str) -> None:
        super().__init__(desk)
        self.title = title
        self.active = False
        self.peers: Sequence[Pane] = ()  # the panes that take turns in its place, itself among them
        self.problem: str | None = None
        self.activate: Callable[[Pane], None] = lambda pane: None

    @property
    def inner(self) -> Size:
        return Size(max(1, self.area.width - 4), max(1, self.area.height - 2))

    def body(self) -> list[Line]:
        raise NotImplementedError

    def caption(self) -> Line:
        """Follows the title."""
        return ()

    def footnote(self) -> Line:
        return ()

    def position(self) -> Line:
        """At the bottom right."""
        return ()

    def thumb(self) -> range:
        return range(0)

    def handlers(self) -> Handlers:
        return {}

    def step_back(self) -> Callable[[], None] | None:
        """What the back key would undo here."""
        return None

    def failed(self, error: CorralError) -> None:
        self.problem = str(error)
        self.redraw()

    def palette(self) -> Palette:
        behind_dialog = self.desk.dialogs and self.desk.dialogs[0].greys_panes
        return self.desk.grey_palette if self.desk.link.trouble or behind_dialog else self.desk.palette

    def draw(self) -> list[Line]:
        width = self.inner.width
        roles = "accent" if self.active else "faint"
        body = self.body()
        top = self.buttons(2, 0, map(self._tab, self.peers or [self]))
        if len(self.peers) < 2 or self.peers[-1] is self:
            top += padded(self.caption(), width - length(top))
        elif caption := padded(self.caption(), width - length(top)):
            top = apart(top, caption, width, ("─", roles))
        position = padded(self.position(), width)
        bottom = apart(padded(self.footnote(), width - length(position)), position, width, ("─", roles))
        return framed(top, body, bottom, self.area, roles, self.thumb())

    def _tab(self, pane: Pane) -> Button:
        roles = "dim" if pane is not self else "accent bold reverse" if self.active else "bold"
        return ((f" {pane.title} ", roles),), partial(self.activate, pane)

    def clicked(self, x: int, y: int, double: bool) -> None:
        self.activate(self)
        if 0 < y <= self.inner.height:
            self.pointed(x - 2, y - 1, double)

    def pointed(self, x: int, y: int, double: bool) -> None:
        """A click inside the frame."""


class Scroller(Pane):
    """A pane that the moving keys and the wheel act on."""

    def move(self, rows: int) -> None:
        raise NotImplementedError

    def page(self) -> int:
        return max(1, self.inner.height - 1)

    def handlers(self) -> Handlers:
        steps = {"up": -1, "down": 1, "page-up": -self.page(), "page-down": self.page()}
        return {
            name: partial(self.move, rows) for name, rows in (steps | {"top": -FAR, "bottom": FAR}).items()
        }

    def wheeled(self, direction: int) -> None:
        self.move(3 * direction)


class TextPane(Scroller):
    def __init__(self, desk: Desk, title: str) -> None:
        super().__init__(desk, title)
        self.top = 0
        self.line_count = 0

    def text(self, width: int) -> list[Line]:
        raise NotImplementedError

    def nothing(self) -> list[str]:
        """What to say while there is no text."""
        return ["Loading…"]

    def body(self) -> list[Line]:
        lines = self.text(self.inner.width)
        self.line_count = len(lines)
        self.top = max(0, min(self.top, len(lines) - self.inner.height))
        if not lines:
            return centred([self.problem] if self.problem else self.nothing(), self.inner)
        return lines[self.top : self.top + self.inner.height]

    def thumb(self) -> range:
        return scroll_thumb(self.top, self.inner.height, self.line_count, self.inner.height)

    def move(self, rows: int) -> None:
        self.top += rows
        self.redraw()
