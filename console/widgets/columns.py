"""A table's columns, and how they share its width."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from console import words
from console.spans import Line, bar

ROOMY = 110  # from this width on, columns are two cells apart even if some must be left out
EXTRA = 8  # from this rank on, a column waits until the others' text is whole, or READABLE
READABLE = 40


@dataclass(frozen=True, eq=False)
class Column[Row]:
    title: str
    cell: Callable[[Row, int], Line]  # gets the width
    width: int
    rank: int = 0  # in a narrow table, high ranks are left out
    sort: str | None = None  # a field of the row
    most: int = 0  # if set, it is as wide as its text: up to `width` at once, up to this if there is room
    number: bool = False  # aligned right
    largest_first: bool = False


def gap_between[Row](columns: Sequence[Column[Row]], width: int) -> int:
    return 2 if width >= min(ROOMY, sum(column.width + 2 for column in columns)) else 1


def share_width[Row](
    columns: Sequence[Column[Row]], width: int, widest: Mapping[Column[Row], int]
) -> dict[Column[Row], int]:
    """The columns that fit, in order, with their widths. `widest` is the longest text seen in each."""
    wanted = {c: min(c.most, max(widest.get(c, 0), len(c.title) + 1)) if c.most else c.width for c in columns}
    given: dict[Column[Row], int] = {}
    gap = gap_between(columns, width)
    spare = width + gap
    ranked = sorted(columns, key=lambda column: column.rank)
    usual, extras = [c for c in ranked if c.rank < EXTRA], [c for c in ranked if c.rank >= EXTRA]
    for tier, longest in ((usual, READABLE), (extras, width)):
        for column in tier:
            need = min(column.width, wanted[column])
            if need + gap <= spare or not column.rank:
                given[column] = need
                spare -= need + gap
        for column in given:
            growth = max(0, min(spare, min(longest, wanted[column]) - given[column]))
            given[column] += growth
            spare -= growth
    return {column: given[column] for column in columns if column in given}


def plain(text: str, roles: str = "") -> Line:
    return ((text, "dim" if text == words.UNKNOWN else roles),)


def number_column(title: str, field: str, word: Callable[[Any], str], width: int, rank: int) -> Column[Any]:
    def cell(row: object, _: int) -> Line:
        return plain(word(getattr(row, field)))

    return Column(title, cell, width, rank, field, number=True, largest_first=True)


def share(used: float | None, total: int | None) -> float | None:
    return used / total if used is not None and total else None


def fullness(fraction: float, calm: str) -> str:
    return "bad" if fraction >= 0.9 else "warn" if fraction >= 0.75 else calm


def gauge(fraction: float | None, width: int, calm: str, alarming: bool = True) -> Line:
    """A bar and its percentage."""
    if fraction is None:
        return ()
    roles = fullness(fraction, calm) if alarming else calm
    return (*bar(fraction, width - 5, roles), (f"{words.percent(min(fraction, 9.99)):>5}", roles))
