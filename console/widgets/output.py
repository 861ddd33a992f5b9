"""A job's output, followed or browsed. Only a small stretch of the file is ever held."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

from backend.api.jobs import Match, Output, ReadOutput, SearchOutput
from backend.model.errors import CorralError
from console import words
from console.actions import Handlers
from console.desk import Desk
from console.link import Feed
from console.spans import Line, clean
from console.widgets.dialogs import Prompt
from console.widgets.log_text import Excerpt
from console.widgets.pane import FAR, Scroller, centred, scroll_thumb

STRETCH = 64 * 1024
REPAINT_SECONDS = 0.05
FLOOD_PAUSE_SECONDS = 0.5


class OutputPane(Scroller):
    def __init__(self, desk: Desk, job_id: str) -> None:
        super().__init__(desk, "Output")
        self._job_id = job_id
        self._excerpt = Excerpt()
        self._file_size: int | None = None
        self._top: int | None = None  # the offset of the first line in view; None while following
        self._left = 0
        self._wanted = ""
        self._match: int | None = None
        self._tail = (0, b"")
        self._streamed = 0  # since the last repaint
        self._feed = Feed(desk.link, self._receive, self.failed)
        self._search: Feed[Match] = Feed(desk.link, self._found, self._search_failed)

    def placed(self) -> None:
        if not self.area:
            self._feed.stop()
        elif self._top is None:
            self._follow()
        else:
            self._read_around(self._top)

    def _follow(self, delay: float = 0) -> None:
        self._top = None
        self._feed.ask(ReadOutput(id=self._job_id, offset=-STRETCH, follow=True), delay)

    def _read_around(self, offset: int) -> None:
        self._feed.ask(ReadOutput(id=self._job_id, offset=max(0, offset - STRETCH), length=2 * STRETCH))

    def _receive(self, output: Output) -> None:
        offset, data = self._tail
        if self._feed.received == 1 or output.offset != offset + len(data):
            offset, data = output.offset, b""
        data = (data + output.data)[-2 * STRETCH :]
        self._tail = (output.offset + len(output.data) - len(data), data)
        self._file_size, self.problem = output.size, None
        if self._top is not None:
            self._take_tail()
            return
        if not self._streamed:
            asyncio.get_running_loop().call_later(
                REPAINT_SECONDS * (self._feed.received > 1), self._take_tail
            )
        self._streamed += len(output.data) + 1
        if self._streamed > 4 * STRETCH:  # faster than anyone reads: look at its end now and then
            self._feed.stop()
            self._follow(FLOOD_PAUSE_SECONDS)

    def _take_tail(self) -> None:
        self._excerpt, self._streamed = Excerpt(*self._tail), 0
        self.redraw()

    def _last_top(self) -> int:
        return max(0, len(self._excerpt.starts) - self.inner.height)

    def _top_index(self) -> int:
        return self._last_top() if self._top is None else self._excerpt.index_of(self._top)

    def move(self, rows: int) -> None:
        excerpt, index = self._excerpt, self._top_index() + rows
        at_end = excerpt.end >= (self._file_size or 0)
        if rows >= FAR or not excerpt.starts or (rows > 0 and at_end and index >= self._last_top()):
            self._follow()
        elif rows <= -FAR:
            self._go_to(0)
        elif index < 0 or index >= len(excerpt.starts):  # on through a line longer than the stretch
            self._go_to(max(0, excerpt.offset - 1) if index < 0 else excerpt.end)
        else:
            self._go_to(excerpt.starts[index])
        self.redraw()

    def _go_to(self, offset: int) -> None:
        following, self._top = self._top is None, offset
        excerpt, margin = self._excerpt, STRETCH // 2
        near_start = excerpt.offset > 0 and offset < excerpt.offset + margin
        near_end = excerpt.end < (self._file_size or 0) and offset > excerpt.end - margin
        if following or near_start or near_end or offset > excerpt.end:
            self._read_around(offset)

    def _slide(self, columns: int) -> None:
        self._left = max(0, min(self._left + columns, 4096))
        self.redraw()

    def _ask_search(self) -> None:
        self.desk.show(Prompt("Search the output", "", "text, in any letter case"), self._start_search)

    def _start_search(self, text: str) -> None:
        self._wanted, self._match = text, None
        self._look(backwards=self._top is None)
        self.redraw()

    def _look(self, backwards: bool) -> None:
        if not self._wanted:
            return
        if self._match is not None:
            offset = self._match + (not backwards)
        else:
            offset = (self._file_size or 0) if self._top is None else self._top
        self.desk.say(f"Searching for {self._wanted}…", seconds=600)
        self._search.stop()
        self._search.ask(SearchOutput(id=self._job_id, text=self._wanted, offset=offset, backwards=backwards))

    def _found(self, match: Match) -> None:
        if match.offset is None:
            backwards = isinstance(self._search.request, SearchOutput) and self._search.request.backwards
            self.desk.say(f"No {self._wanted} {'above' if backwards else 'below'} here.", "warn")
            return
        self.desk.hush()
        self._match = match.offset
        self._go_to(match.offset)
        self.redraw()

    def _search_failed(self, error: CorralError) -> None:
        self._search.stop()
        self.desk.say(str(error), "bad")

    def _forget_search(self) -> None:
        self._wanted, self._match = "", None
        self._search.stop()
        self.redraw()

    def step_back(self) -> Callable[[], None] | None:
        return self._forget_search if self._wanted else None

    def handlers(self) -> Handlers:
        handlers: Handlers = super().handlers() | {
            "search": self._ask_search,
            "left": partial(self._slide, -20),
            "right": partial(self._slide, 20),
        }
        if self._top is not None:
            handlers["follow"] = partial(self.move, FAR)
        if self._wanted:
            handlers |= {
                "search-next": partial(self._look, False),
                "search-previous": partial(self._look, True),
            }
        return handlers

    def body(self) -> list[Line]:
        excerpt = self._excerpt
        if not excerpt.starts:
            waiting = "Loading…" if self._file_size is None else "It has written nothing so far."
            return centred([self.problem or waiting], self.inner)
        top = min(self._top_index(), self._last_top())
        return [self._line(index) for index in range(top, min(top + self.inner.height, len(excerpt.starts)))]

    def _line(self, index: int) -> Line:
        text = clean(self._excerpt.line(index))[self._left : self._left + 2 * self.inner.width]
        if not self._wanted:
            return ((text, ""),)
        found = "warn reverse" if self._excerpt.starts[index] == self._match else "warn bold underline"
        parts = re.split(f"({re.escape(self._wanted)})", text, flags=re.IGNORECASE)
        return tuple((part, found if at % 2 else "") for at, part in enumerate(parts))

    def caption(self) -> Line:
        return ((f"/{self._wanted}", "warn"),) if self._wanted else ()

    def footnote(self) -> Line:
        return ((self.problem, "bad"),) if self.problem and self._excerpt.starts else ()

    def position(self) -> Line:
        if not self._file_size:
            return ()
        where = "end" if self._top is None else words.percent(min(1, self._top / self._file_size))
        return (
            (
                f"column {self._left + 1} · " * bool(self._left)
                + f"{where} of {words.size(self._file_size)}",
                "dim",
            ),
        )

    def thumb(self) -> range:
        starts, size = self._excerpt.starts, self._file_size or 0
        if not starts:
            return range(0)
        top = min(self._top_index(), self._last_top())
        below = top + self.inner.height
        shown = (starts[below] if below < len(starts) else self._excerpt.end) - starts[top]
        return scroll_thumb(starts[top], shown, size, self.inner.height)
