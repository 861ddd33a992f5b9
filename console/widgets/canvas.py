"""The base of every widget: it draws whole lines, and only those that changed reach the terminal."""

from collections.abc import Callable, Iterable

from rich.segment import Segment
from textual import events
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from console.desk import Desk
from console.spans import Line, Span, fit, length, merged
from console.theme import Palette

Button = tuple[Line, Callable[[], object] | None]


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, desk: Desk) -> None:
        super().__init__()
        self.desk = desk
        self.area = Size(0, 0)  # empty while it is not on the screen
        self._lines: list[Line] = []
        self._strips: dict[Line, Strip] = {}
        self._palette = desk.palette
        self._buttons: list[tuple[Region, Callable[[], object]]] = []

    def draw(self) -> list[Line]:
        raise NotImplementedError

    def palette(self) -> Palette:
        return self.desk.palette

    def place(self, area: Size) -> None:
        if area != self.area:
            self.area = area
            self._lines = []
            self._strips = {}
            self.placed()
        self.redraw()

    def placed(self) -> None:
        """It has come on the screen, left it, or changed size."""

    def redraw(self) -> None:
        if not self.area:
            return
        width, height = self.area
        if self.palette() is not self._palette:
            self._palette, self._lines, self._strips = self.palette(), [], {}
        self._buttons = []
        drawn = self.draw()[:height]
        lines = [fit(line, width) for line in drawn + [()] * (height - len(drawn))]
        before, self._lines = self._lines, lines
        changed = [y for y, line in enumerate(lines) if y >= len(before) or line != before[y]]
        if changed:
            if len(self._strips) > 2 * height:
                self._strips = {line: self._strips[line] for line in lines if line in self._strips}
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        if y >= len(self._lines):
            return Strip.blank(self.size.width, self._palette[""])
        line = self._lines[y]
        strip = self._strips.get(line)
        if strip is None:
            segments = [Segment(text, self._palette[roles]) for text, roles in merged(line)]
            strip = self._strips[line] = Strip(segments, self.area.width)
        return strip

    def render_lines(self, crop: Region) -> list[Strip]:
        # The lines are complete, so Textual's pass for borders, padding and colour filters is left out.
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def buttons(self, x: int, y: int, parts: Iterable[Button]) -> Line:
        """Lays parts side by side from a cell; a click on one calls its function."""
        spans: list[Span] = []
        for line, call in parts:
            if call:
                self._buttons.append((Region(x, y, length(line), 1), call))
            spans += line
            x += length(line)
        return tuple(spans)

    def takes_mouse(self) -> bool:
        return not self.desk.dialogs

    def on_click(self, event: events.Click) -> None:
        event.stop()
        if self.area and self.takes_mouse():
            call = next((call for region, call in self._buttons if region.contains(event.x, event.y)), None)
            if call:
                call()
            else:
                self.clicked(event.x, event.y, event.chain > 1)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        if self.area and self.takes_mouse():
            self.wheeled(1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        if self.area and self.takes_mouse():
            self.wheeled(-1)

    def clicked(self, x: int, y: int, double: bool) -> None:
        pass

    def wheeled(self, direction: int) -> None:
        pass
