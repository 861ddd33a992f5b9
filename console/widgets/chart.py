"""One chart as lines of text. plotext draws the curves; the axes and marks around them are drawn here."""

import importlib
import math
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

lazy import plotext

from console import words
from console.spans import Line, Span, merged

AXIS_WIDTH = 10
_FIRST_INK = 16  # plotext gets a curve's number as a colour, which is read back from its output
_RUN = re.compile(r"\x1b\[38;5;(\d+)m([^\x1b]*)|\x1b\[[\d;]*m|([^\x1b]+)")
_TICKS = (5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400
_BRAILLE = 0x2800
_DOT_COLUMNS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # from the top down

plotter_loaded = threading.Event()


def load_plotter() -> None:
    """Slow, so the console does it in a thread before its first chart."""
    importlib.import_module("plotext")
    plotter_loaded.set()


@dataclass(frozen=True)
class Chart:
    unit: str
    start: float
    step: float
    curves: Sequence[tuple[Sequence[float | None], str]]  # values and roles
    limit: float | None = None
    limit_word: str = "limit"
    pauses: Sequence[tuple[float, float | None]] = ()
    moment: float | None = None

    @property
    def span(self) -> float:
        return self.step * max((len(values) for values, _ in self.curves), default=0)


def finite(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def peaks(values: Sequence[float | None], count: int) -> list[float | None]:
    """Stretched or squeezed to `count` values; squeezing keeps the peaks."""
    starts = [index * len(values) // count for index in range(count + 1)]
    return [max(finite(values[a : max(b, a + 1)]), default=None) for a, b in pairwise(starts)]


def round_up(value: float, unit: str) -> float:
    if value < 1e-9:
        return 1024.0 if unit.startswith("bytes") else 1.0
    if unit.startswith("bytes"):
        return float(2 ** max(1, math.ceil(math.log2(value))))
    power = 10.0 ** math.floor(math.log10(value))
    return next((step * power for step in (1, 2, 5) if step * power >= value), 10 * power)


def draw_chart(chart: Chart, width: int, height: int) -> list[Line]:
    """`height` lines, the last of which is the time axis if the curves can spare it."""
    columns, rows = width - AXIS_WIDTH, height - (height > 3)
    if columns < 2 or rows < 1 or chart.span <= 0:
        return []
    curves = [peaks(values, 2 * columns) for values, _ in chart.curves]
    known = [min(1e300, max(-1e300, value)) for values in curves for value in finite(values)]
    peak, least = max(known, default=0), min(known, default=0)
    bottom = -round_up(-least, chart.unit) if least < 0 else 0
    if not chart.limit:
        top = round_up(peak, chart.unit)
    else:
        top = chart.limit if peak <= chart.limit * (1 + 0.5 / rows) else peak
    # The top label, and so the limit line, falls in the middle of the first row.
    ceiling = bottom + (top - bottom) * rows / (rows - 0.5)

    def row_of(value: float) -> int:
        return max(0, min(rows - 1, int((ceiling - value) / (ceiling - bottom) * rows)))

    def column_of(moment: float) -> int:
        return math.floor((moment - chart.start) / chart.span * columns)

    scaled = [[None if v is None else (v - bottom) / (ceiling - bottom) for v in values] for values in curves]
    grid = _plot(scaled, [roles for _, roles in chart.curves], columns, rows)
    labels = {rows - 1: (words.quantity(bottom, chart.unit) if bottom else "0", "dim")}
    if rows > 4:
        labels[row_of((top + bottom) / 2)] = (words.quantity((top + bottom) / 2, chart.unit), "dim")
    labels[0] = (words.quantity(top, chart.unit), "dim")
    if chart.limit:
        row = row_of(chart.limit)
        labels[row] = (words.quantity(chart.limit, chart.unit), "warn")
        word = f"╌{chart.limit_word}"
        room = "".join(text for text, _ in grid[row]).replace("⣿", " ").find(" " * len(word))
        if room >= 0:
            _write(grid[row], room, word, "warn")
        _write(grid[row], 0, "╌" * columns, "warn")
    axis = _time_axis(chart, columns)
    for start, end in chart.pauses:
        left = max(0, column_of(start))
        right = min(columns, columns if end is None else column_of(end) + 1)
        _shade(grid, left, right)
        for x in range(left, right):
            if axis[x][0] == "─":
                axis[x] = ("═", "paused")
    if chart.moment is not None and 0 <= column_of(chart.moment) <= columns:
        for cells in grid:
            cells[min(columns - 1, column_of(chart.moment))] = ("┃", "accent")
    lines: list[Line] = []
    for row, cells in enumerate(grid):
        label, roles = labels.get(row, ("", "dim"))
        edge = ("┤" if label else "│", "faint")
        lines.append(((label.rjust(AXIS_WIDTH - 1)[: AXIS_WIDTH - 1], roles), edge, *merged(cells)))
    return [*lines, ((" " * (AXIS_WIDTH - 1) + "└", "faint"), *merged(axis))][:height]


def _plot(curves: list[list[float | None]], roles: list[str], columns: int, rows: int) -> list[list[Span]]:
    """Curves of values from 0 to 1. plotext aborts the process on a NaN or a value far off its axis."""
    grid = [[(" ", "")] * columns for _ in range(rows)]
    if not any(map(finite, curves)):
        return grid
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(columns, rows)
    figure.axes(False)
    figure.canvas("default")
    figure.ruler("both").frequency(0)
    figure.ruler("both").alignment(lim="edge")
    figure.ruler("x").lim(-0.5, 2 * columns - 0.5)
    figure.ruler("y").lim(0, 1)
    for number, values in enumerate(curves):
        points = {x: min(0.999, max(0.001, value)) for x, value in enumerate(values) if value is not None}
        if points:
            marker = plotext.marker("braille", pixel=plotext.pixel(foreground=_FIRST_INK + number))
            signal = figure.signal(list(points), list(points.values()), marker=marker)
            signal.lines()
            for index, x in enumerate(points):
                if index and x - 1 not in points:
                    signal.line(index, False)
            figure.draw(signal)
    for cells, text in zip(grid, figure.build().string().split("\n"), strict=False):
        x = 0
        for ink, dots, blank in _RUN.findall(text):
            if dots:
                _write(cells, x, dots, roles[int(ink) - _FIRST_INK])
            x += len(dots or blank)
    if len(curves) == 1:
        _fill_below(grid, roles[0])
    return grid


def _fill_below(grid: list[list[Span]], roles: str) -> None:
    """plotext's own fill plots every dot, which would hold up keys on a large screen."""
    for x in range(len(grid[0])):
        above = 0
        for cells in grid:
            if above or cells[x][0] != " ":
                text, above = _filled(cells[x][0], above)
                cells[x] = (text, roles)


@cache
def _filled(cell: str, above: int) -> tuple[str, int]:
    """A braille cell with each dot on that lies under one that is, and the dots passed on to the next."""
    dots = above | (0 if cell == " " else ord(cell) - _BRAILLE)
    below = 0
    for column in _DOT_COLUMNS:
        if highest := next((at + 1 for at, dot in enumerate(column) if dots & dot), 0):
            dots |= sum(column[highest:])
            below |= column[0]
    return chr(_BRAILLE + dots), below


def _write(cells: list[Span], start: int, text: str, roles: str) -> None:
    """Only into cells that are empty or full, so that nothing hides the edge of a curve."""
    for x, character in enumerate(text[: max(0, len(cells) - start)], start):
        if cells[x][0] in " ⣿":
            cells[x] = (character, roles)


def _shade(grid: list[list[Span]], left: int, right: int) -> None:
    if left >= right:
        return
    middle = grid[len(grid) // 2]
    for label in ("suspended", "‖"):
        start = (left + right - len(label)) // 2
        if len(label) <= right - left and all(text in " ⣿" for text, _ in middle[start : start + len(label)]):
            _write(middle, start, label, "paused")
            break
    for cells in grid:
        cells[left:right] = [(text, f"{roles} shade") for text, roles in cells[left:right]]


def _time_axis(chart: Chart, columns: int) -> list[Span]:
    least = chart.span / columns * 13
    gap = next((gap for gap in _TICKS if gap >= least), math.ceil(least / _DAY) * _DAY)
    zone = time.localtime(chart.start).tm_gmtoff
    cells: list[Span] = [("─", "faint")] * columns
    for tick in range(math.ceil((chart.start + zone) / gap) * gap, int(chart.start + zone + chart.span), gap):
        form = "%b %d" if tick % _DAY == 0 and gap >= 3600 else "%H:%M" if gap >= 60 else "%H:%M:%S"
        label = time.strftime(form, time.gmtime(tick))
        x = int((tick - zone - chart.start) / chart.span * columns)
        if x + len(label) < columns:
            cells[x : x + len(label) + 1] = [("┬", "faint"), *((character, "dim") for character in label)]
    return cells
