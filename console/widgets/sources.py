"""The two ways a table gets its rows: a whole short list, or a moving window onto a long one."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, Protocol

from msgspec.structs import replace

from backend.api.request import Request
from backend.model.errors import CorralError, UsageError
from console.desk import Desk
from console.link import Feed
from console.widgets.columns import Column
from console.widgets.table import Table

MOST_MARKS = 20_000


class ListTable[Row](Table[Row]):
    """Holds every row, and filters and sorts them itself."""

    everything: Sequence[Row] | None = None

    def load(self, rows: Sequence[Row]) -> None:
        self.everything, self.problem = rows, None
        self.requery()

    def belongs(self, row: Row) -> bool:
        return True

    def requery(self) -> None:
        if self.everything is None:
            return
        rows = list(filter(self.belongs, self.everything))
        if wanted := self.filter.casefold().split():
            rows = [row for row in rows if all(map(self._searched_text(row).__contains__, wanted))]
        if field := self.sort:
            known = [row for row in rows if getattr(row, field) is not None]
            known.sort(key=lambda row: getattr(row, field), reverse=self.descending)
            rows = known + [row for row in rows if getattr(row, field) is None]
        self.show(rows, 0, len(rows))

    def _searched_text(self, row: Row) -> str:
        return " ".join(text for column in self.columns for text, _ in column.cell(row, 0)).casefold()


class Window(Protocol):
    total: int
    offset: int
    rows: list[Any]


class WindowTable[Row](Table[Row]):
    """The server filters and sorts. Some pages around the cursor are at hand, so keys wait for nothing."""

    def __init__(self, desk: Desk, title: str, columns: Sequence[Column[Row]], sort: str) -> None:
        super().__init__(desk, title, columns, sort)
        self.feed: Feed[Any] = Feed(desk.link, self.receive, self._refused)
        self.applied_filter = ""  # the last one that the server could read
        self._asked_filter = ""
        self._anchored_on: object = None

    def window_request(self, filter: str, **window: Any) -> Request[Any]:
        raise NotImplementedError

    def placed(self) -> None:
        if self.area:
            self._fetch()
        else:
            self.feed.stop()

    def requery(self) -> None:
        self._asked_filter = self.filter
        self.feed.stop()
        self.placed()

    def moved(self) -> None:
        if self.area and self.total:
            page = self.page()
            start, end = max(0, self.top - page // 2), min(self.total, self.top + page + page // 2)
            if start < self.first or end > self.first + len(self.rows):
                self._fetch()

    def _fetch(self) -> None:
        reach = max(20, 2 * self.page())
        held = self.selected if self.lost_at is None else None
        self._anchored_on = None if held is None else self.identity(held)
        request = self.window_request(
            self._asked_filter,
            sort=self.sort,
            descending=self.descending,
            offset=max(0, self.cursor - reach),
            limit=2 * reach,
            anchor=self._anchored_on,
            anchor_row=reach,
        )
        self.feed.ask(request)

    def receive(self, window: Window) -> None:
        held = self.selected if self.lost_at is None else None
        unanchored = held is not None and self._anchored_on != self.identity(held)
        if unanchored and self.find_selected(window.rows) is None:
            self._fetch()  # it may only have moved out of this window
            return
        self.applied_filter = self._asked_filter
        if self.applied_filter == self.filter:
            self.problem = None
        self.show(window.rows, window.offset, window.total)
        self.moved()

    def _refused(self, error: CorralError) -> None:
        self.failed(error)
        if isinstance(error, UsageError) and self._asked_filter != self.applied_filter:
            self._asked_filter = self.applied_filter  # half-typed: keep showing live rows
            self._fetch()

    def mark_all(self) -> None:
        if self.problem or self.applied_filter != self.filter:
            self.desk.say("Nothing was marked: the filter is not in force.", "warn")
        elif (self.total or 0) > MOST_MARKS:
            self.desk.say(f"At most {MOST_MARKS:,} rows can be marked; narrow the filter.", "warn")
        else:
            self.desk.link.spawn(self._mark_all(self.window_request(self.applied_filter, limit=500)))

    async def _mark_all(self, request: Request[Any]) -> None:
        """Every page answers the one request, whatever keys are pressed meanwhile."""
        rows: list[Row] = []
        try:
            while len(rows) < MOST_MARKS and (page := await self._rows_from(request, len(rows))):
                rows += page
        except CorralError as error:
            self.desk.say(f"Nothing was marked: {error}", "bad")
        else:
            self.mark(rows)

    async def _rows_from(self, request: Request[Any], offset: int) -> list[Row]:
        async with aclosing(self.desk.link.client.stream(replace(request, offset=offset))) as windows:
            window: Window = await anext(windows)
        return window.rows[offset - window.offset :]
