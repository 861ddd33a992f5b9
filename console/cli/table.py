"""Aligned tables. They are built a column at a time, which keeps 10,000 rows quick."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from unicodedata import category, east_asian_width

from backend.model.text import printable
from console.cli.terminal import BOLD, colour_of, columns, paint

GAP = "  "
BATCH_ROWS = 20_000
ID_WIDTH = 24  # an array's id may list thousands of tasks


def cells_of(text: str) -> int:
    """How many cells of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(0 if category(c) in ("Mn", "Me", "Cf") else 1 + (east_asian_width(c) in "WF") for c in text)


def cut(text: str, width: int) -> str:
    if cells_of(text) <= width:
        return text
    text = text[:width]
    while cells_of(text) >= width:
        text = text[:-1]
    return text + "…"


class Column:
    """To fit a terminal, columns are cut to `least` cells, then `spare` ones go, then the cuts go deeper.

    A cell wider than `most` does not widen the other rows: it is cut in a terminal, and sticks out elsewhere.
    """

    def __init__(
        self,
        title: str,
        cells: Sequence[str],
        *,
        right: bool = False,
        least: int | None = None,
        most: int = sys.maxsize,
        spare: bool = False,
        coloured: bool = False,
    ) -> None:
        everything = "".join(cells)
        self.cells = [title, *(cells if everything.isprintable() else map(printable, cells))]
        self.narrow = everything.isascii() and everything.isprintable()
        self._longest = max(map(len if self.narrow else cells_of, self.cells))
        self.width = min(most, self._longest)
        self.right = right
        self.least = self.width if least is None else min(self.width, max(least, len(title)))
        self.may_be_cut = least is not None
        self.spare = spare
        self.coloured = coloured

    def shrink_to(self, width: int) -> None:
        if width < self._longest:
            self.cells = [cut(cell, width) for cell in self.cells]
        self.width = width

    def padded(self, last: bool) -> list[str]:
        pad, width = str.rjust if self.right else str.ljust, self.width
        if last and not self.right:
            cells = self.cells
        elif self.narrow:
            cells = [pad(cell, width) for cell in self.cells]
        else:
            cells = [pad(cell, width + len(cell) - cells_of(cell)) for cell in self.cells]
        if self.coloured and paint("", BOLD):
            painted = {cell: paint(cell, colour_of(cell)) for cell in set(cells)}
            return [painted[cell] for cell in cells]
        return cells


def _fit(table: list[Column], room: int) -> list[Column]:
    def spare_room(widths: list[int]) -> int:
        return room - sum(widths) - len(GAP) * (len(widths) - 1)

    for column in reversed(table):
        if column.spare and spare_room([kept.least for kept in table]) < 0:
            table = [kept for kept in table if kept is not column]
    widths = [column.least for column in table]
    if spare_room(widths) < 0:
        widths = [len(column.cells[0]) if column.may_be_cut else column.width for column in table]
    for _ in range(spare_room(widths)):
        if wanting := [place for place, column in enumerate(table) if widths[place] < column.width]:
            widths[min(wanting, key=widths.__getitem__)] += 1
    for column, width in zip(table, widths, strict=True):
        column.shrink_to(width)
    return table


def render(table: list[Column], room: int | None) -> list[str]:
    if room:
        table = _fit(table, room)
    padded = [column.padded(last=column is table[-1]) for column in table]
    return list(map(str.rstrip, map(GAP.join, zip(*padded, strict=True))))


def show_table(*table: Column) -> None:
    show_pages([list(table)])


def show_pages(pages: Iterable[list[Column]], fitted: bool = True) -> int:
    """One table, printed as its pages come; a column only ever widens. Returns the number of rows."""
    widths: list[int] = []
    shown = 0
    for table in pages:
        for column, width in zip(table, widths, strict=False):
            column.width = max(column.width, width)
        header, *rows = render(table, columns() if fitted else None)
        sys.stdout.write("\n".join([*rows, ""] if widths else [paint(header, BOLD), *rows, ""]))
        sys.stdout.flush()
        widths = [column.width for column in table]
        shown += len(rows)
    return shown


def gathered[Row](pages: Iterable[list[Row]]) -> Iterator[list[Row]]:
    """At least one batch. Most lists fit in one, and so are aligned as a whole."""
    batch: list[Row] = []
    for page in pages:
        if len(batch) >= BATCH_ROWS:
            yield batch
            batch = []
        batch += page
    yield batch
