"""A table that draws only the rows in view. Its cursor and marks hold on to rows, not to positions."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import ClassVar

from console.actions import Handlers
from console.desk import Desk
from console.operations.targets import Selection, Target
from console.spans import Line, Span, clip, fit, length, tinted
from console.widgets.columns import Column, gap_between, share_width
from console.widgets.dialogs import Choice, Picker, Prompt
from console.widgets.pane import Scroller, centred, scroll_thumb

RESEAT_SECONDS = 5


class Table[Row](Scroller):
    noun: ClassVar[str]
    filter_example: ClassVar[str] = "words to look for"
    markable: ClassVar[bool] = False

    def __init__(
        self, desk: Desk, title: str, columns: Sequence[Column[Row]], sort: str | None = None
    ) -> None:
        super().__init__(desk, title)
        self.columns = columns
        self.filter = ""
        self.sort = sort
        self.descending = False
        self.rows: Sequence[Row] = ()  # those at hand, from position `first` on
        self.first = 0
        self.total: int | None = None  # None until rows have come
        self.top = 0
        self.cursor = 0
        self.selected: Row | None = None  # None until the row at the cursor has come
        self.lost_at: float | None = None  # when the selected row left the list
        self.marks: dict[Hashable, Target] = {}
        self.on_select: Callable[[], None] = lambda: None
        self._chosen = False  # the user put the cursor where it is
        self._outdated = False  # the rows at hand answer an earlier filter or order
        self._widest: dict[Column[Row], int] = {}
        self._widths: dict[Column[Row], int] = {}
        self._gap: Span = (" ", "")
        self._drawn_width = 0
        self._drawn: dict[Hashable, tuple[Row, Line]] = {}

    def identity(self, row: Row) -> Hashable:
        raise NotImplementedError

    def target(self, row: Row) -> Target:
        return Target(str(self.identity(row)), str(self.identity(row)))

    def requery(self) -> None:
        """Gets the rows for a new filter or order."""
        raise NotImplementedError

    def moved(self) -> None:
        pass

    def nothing(self) -> list[str]:
        raise NotImplementedError

    def about(self, row: Row) -> Line:
        """A footnote on the selected row."""
        return ()

    def row_at(self, position: int) -> Row | None:
        index = position - self.first
        return self.rows[index] if 0 <= index < len(self.rows) else None

    def find_selected(self, rows: Sequence[Row]) -> int | None:
        wanted = None if self.selected is None else self.identity(self.selected)
        return next((index for index, row in enumerate(rows) if self.identity(row) == wanted), None)

    def show(self, rows: Sequence[Row], first: int, total: int) -> None:
        index = self.find_selected(rows)
        if self._outdated and index is None:
            self.selected = None
        self.rows, self.first, self.total, self._outdated = rows, first, total, False
        if index is not None:
            if self.top:  # the rows stay still on the screen while others come and go above them
                self.top += first + index - self.cursor
            self.cursor, self.selected, self.lost_at = first + index, rows[index], None
        elif self.selected is not None and self.lost_at is None:
            # The cursor does not slip to a neighbour, which the next key would then hit.
            self.lost_at = time.monotonic()
        self.cursor = max(0, min(self.cursor, total - 1))
        abandoned = self.lost_at is not None and time.monotonic() - self.lost_at > RESEAT_SECONDS
        if self.selected is None or (abandoned and not self._chosen and not self.desk.dialogs):
            self.selected, self.lost_at = self.row_at(self.cursor), None
            self.desk.navigator.offer_again()
        self.on_select()
        self.redraw()

    def go_to(self, position: int) -> None:
        self.cursor = max(0, min(position, (self.total or 0) - 1))
        self.selected = None if self._outdated else self.row_at(self.cursor)
        self.lost_at, self._chosen = None, True
        self.on_select()
        self.redraw()
        self.moved()

    def move(self, rows: int) -> None:
        if abs(rows) >= self.page() > 1:
            self.top += rows
        self.go_to(self.cursor + rows - (self.lost_at is not None and rows == 1))

    def start_over(self, keep_cursor: bool = False) -> None:
        if not (keep_cursor and self._chosen and self.lost_at is None):
            self.selected, self._chosen = None, False
        self.cursor = self.top = 0
        self.lost_at = self.problem = None
        self._outdated = True
        self.requery()

    def set_filter(self, text: str) -> None:
        if text.strip() != self.filter:
            self.filter = text.strip()
            self.start_over(keep_cursor=not self.filter)

    def sort_by(self, field: str | None, descending: bool) -> None:
        self.sort, self.descending = field, descending
        self.start_over()

    def _sort_by_column(self, column: Column[Row]) -> None:
        self.sort_by(column.sort, not self.descending if column.sort == self.sort else column.largest_first)

    def _sort_by_neighbour(self, step: int) -> None:
        sortable = [column for column in self._widths or self.columns if column.sort]
        at = next((at for at, column in enumerate(sortable) if column.sort == self.sort), -step)
        if sortable:
            self._sort_by_column(sortable[(at + step) % len(sortable)])

    def _pick_sort(self) -> None:
        choices = [Choice(column, column.title) for column in self.columns if column.sort]
        self.desk.show(Picker("Sort by", choices), self._sort_by_column)

    def _ask_filter(self) -> None:
        text = self.filter and self.filter + " "
        self.desk.show(Prompt(f"Filter {self.title.lower()}", text, self.filter_example, self.set_filter))

    def has_targets(self) -> bool:
        return bool(self.selected is not None or self.total or self.marks)

    def selection(self) -> Selection | None:
        """What an action would hit; where that is nothing, the user is told."""
        self._chosen = True
        if self.marks:
            return Selection(list(self.marks.values()), self.unmark_all)
        if self._outdated:
            self.desk.say("Nothing was done: the list is still loading.", "warn")
        elif self.selected is None:
            self.desk.say(f"No {self.noun} is selected.", "warn")
        elif self.lost_at is not None:
            self.desk.say(f"Nothing was done: {self._departure(self.selected)}.", "warn")
        else:
            return Selection([self.target(self.selected)])
        return None

    def _departure(self, row: Row) -> str:
        return f"{self.noun} {self.target(row).id} has left this list"

    def _mark(self) -> None:
        if self.selected is not None and self.lost_at is None:
            key = self.identity(self.selected)
            if not self.marks.pop(key, None):
                self.marks[key] = self.target(self.selected)
            self.move(1)

    def mark(self, rows: Sequence[Row]) -> None:
        self.marks.update({self.identity(row): self.target(row) for row in rows})
        self.redraw()

    def mark_all(self) -> None:
        self.mark(self.rows)

    def unmark_all(self) -> None:
        self.marks.clear()
        self.redraw()

    def step_back(self) -> Callable[[], None] | None:
        return self.unmark_all if self.marks else partial(self.set_filter, "") if self.filter else None

    def opener(self, row: Row) -> Callable[[], object] | None:
        return None

    def handlers(self) -> Handlers:
        handlers = super().handlers() | {"filter": self._ask_filter}
        if self.selected is not None and (opener := self.opener(self.selected)):
            handlers["open"] = opener
        if self.markable:
            handlers |= {"mark": self._mark, "mark-all": self.mark_all}
        fields = {column.sort for column in self.columns if column.sort}
        if fields:
            handlers |= {
                "sort": self._pick_sort,
                "sort-next": partial(self._sort_by_neighbour, 1),
                "sort-previous": partial(self._sort_by_neighbour, -1),
                "sort-invert": lambda: self.sort_by(self.sort, not self.descending),
            }
        if {"cpu", "mem"} <= fields:
            handlers["sort-cpu"] = partial(self.sort_by, "cpu", True)
            handlers["sort-memory"] = partial(self.sort_by, "mem", True)
        return handlers

    def pointed(self, x: int, y: int, double: bool) -> None:
        if y and self.top + y - 1 < (self.total or 0):
            self.go_to(self.top + y - 1)
            self.desk.navigator.offer_again()
            if double:
                self.desk.navigator.perform("open")

    def body(self) -> list[Line]:
        if not self.total:
            if self.problem or self.total is None:
                return centred([self.problem or "Loading…"], self.inner)
            unmatched = [f"No {self.noun} matches {self.filter}", self.desk.hint("back", "clears the filter")]
            return centred(unmatched if self.filter else self.nothing(), self.inner)
        page = self.page()
        self.top = max(0, self.cursor - page + 1, min(self.top, self.cursor, self.total - page))
        visible = [self.row_at(position) for position in range(self.top, min(self.top + page, self.total))]
        self._size_columns([row for row in visible if row is not None and not self._is_drawn(row)])
        before, self._drawn = self._drawn, {}
        lines = [self._heading()]
        for position, row in enumerate(visible, self.top):
            lines.append(((" …", "faint"),) if row is None else self._line(row, position, before))
        return lines

    def _is_drawn(self, row: Row) -> bool:
        drawn = self._drawn.get(self.identity(row))
        return drawn is not None and drawn[0] == row

    def _size_columns(self, new_rows: Sequence[Row]) -> None:
        """Columns only widen, so that the table does not jitter as values change."""
        for column in self.columns:
            if column.most and self._widest.get(column, 0) < column.most:
                lengths = [length(clip(column.cell(row, column.most), column.most)) for row in new_rows]
                self._widest[column] = max([self._widest.get(column, 0), *lengths])
        width = self.inner.width - self.markable
        widths = share_width(self.columns, width, self._widest)
        if (widths, width) != (self._widths, self._drawn_width):
            self._widths, self._drawn_width, self._drawn = widths, width, {}
            self._gap = (" " * gap_between(self.columns, width), "")

    def _heading(self) -> Line:
        parts = []
        for column, width in self._widths.items():
            sorted_by = column.sort is not None and column.sort == self.sort
            title = column.title + ("↓" if self.descending else "↑") * sorted_by
            cell = fit(((title, "accent bold" if sorted_by else "dim bold"),), width, column.number)
            parts.append(((*cell, self._gap), partial(self._sort_by_column, column) if column.sort else None))
        line = self.buttons(2, 1, [(((" " * self.markable, ""),), None), *parts])
        return line[:-1]

    def _line(self, row: Row, position: int, before: dict[Hashable, tuple[Row, Line]]) -> Line:
        key = self.identity(row)
        if key in before and before[key][0] == row:
            line = before[key][1]
        else:
            spans: list[Span] = []
            for column, width in self._widths.items():
                spans += (*fit(column.cell(row, width), width, column.number), self._gap)
            line = fit(tuple(spans[:-1]), self._drawn_width)
        self._drawn[key] = (row, line)
        if self.markable:
            line = (("▶", "warn"), *tinted(line, "bold")) if key in self.marks else ((" ", ""), *line)
        if position == self.cursor and self.selected is not None and self.lost_at is None:
            return tinted(line, "cursor" if self.active else "resting")
        return line

    def caption(self) -> Line:
        spans: list[Span] = [] if self.total is None else [(f"{self.total:,}", "dim")]
        if self.filter:
            spans.append((f"  /{self.filter}", "warn"))
        hidden = next(
            (c for c in self.columns if c.sort and c.sort == self.sort and c not in self._widths), None
        )
        if hidden and self.total:
            spans.append((f"  by {hidden.title}{'↓' if self.descending else '↑'}", "accent"))
        if self.marks:
            spans.append((f"  {len(self.marks):,} marked", "warn bold"))
        return tuple(spans)

    def footnote(self) -> Line:
        if self.problem and self.total:
            return ((self.problem, "bad"),)
        if self.selected is None:
            return ()
        if self.lost_at is not None:
            hint = self.desk.hint("open", "shows it") if self.opener(self.selected) else ""
            return ((self._departure(self.selected), "warn"), (hint and f" · {hint}", "dim"))
        return self.about(self.selected)

    def position(self) -> Line:
        return ((f"{self.cursor + 1:,}/{self.total:,}", "dim"),) if (self.total or 0) > self.page() else ()

    def thumb(self) -> range:
        return scroll_thumb(self.top, self.page(), self.total or 0, self.inner.height)
