"""Lines of styled text. Text goes to the screen as it is, but for control characters: see `fit`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby

from rich.cells import cell_len, chop_cells, set_cell_size

from backend.model.text import printable

Span = tuple[str, str]  # text, roles
Line = tuple[Span, ...]

LEVELS = "▁▂▃▄▅▆▇█"


def clean(text: str) -> str:
    return text if text.isprintable() else printable(text)


def cells(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def length(line: Iterable[Span]) -> int:
    return sum(cells(text) for text, _ in line)


def clip(line: Iterable[Span], width: int) -> Line:
    """At most `width` cells of printable text, with an ellipsis where it was cut."""
    spans = [(clean(text), roles) for text, roles in line if text]
    if length(spans) <= width:
        return tuple(spans)
    kept: list[Span] = []
    for text, roles in spans:
        if cells(text) >= width:
            return (*kept, (set_cell_size(text, width - 1) + "…", roles)) if width > 0 else ()
        kept.append((text, roles))
        width -= cells(text)
    return tuple(kept)


@lru_cache(maxsize=1024)
def fit(line: Line, width: int, right: bool = False) -> Line:
    """Exactly `width` cells. Every line passes through here on its way to the screen."""
    line = clip(line, width)
    spare = width - length(line)
    if spare <= 0:
        return line
    return ((" " * spare, ""), *line) if right else (*line, (" " * spare, ""))


def apart(left: Iterable[Span], right: Iterable[Span], width: int, filler: Span = (" ", "")) -> Line:
    """`left` and `right` at the two ends of a line; `left` gives way."""
    right = clip(right, width)
    left = clip(left, width - length(right))
    return (*left, (filler[0] * (width - length(left) - length(right)), filler[1]), *right)


def tinted(line: Iterable[Span], role: str) -> Line:
    return tuple((text, f"{roles} {role}") for text, roles in line)


def joined(parts: Iterable[Iterable[Span]], separator: Span = (" · ", "faint")) -> Line:
    spans = [span for part in map(tuple, parts) if part for span in (separator, *part)]
    return tuple(spans[1:])


def merged(spans: Iterable[Span]) -> Line:
    runs = groupby(spans, key=lambda span: span[1])
    return tuple(("".join(text for text, _ in run), roles) for roles, run in runs)


def wrap(text: str, width: int) -> list[str]:
    width = max(width, 2)
    text = clean(text)
    if cells(text) <= width:
        return [text]
    lines = [""]
    for word in text.split(" "):
        if not lines[-1]:
            lines[-1:] = chop_cells(word, width) or [""]
        elif cells(lines[-1]) + 1 + cells(word) > width:
            lines += chop_cells(word, width) or [""]
        else:
            lines[-1] += " " + word
    return lines


def hanging(head: Line, text: str, roles: str, width: int) -> list[Line]:
    """`text` wrapped to the right of `head`."""
    indent = length(head)
    first, *rest = wrap(text, width - indent)
    return [(*head, (first, roles)), *(((" " * indent + line, roles),) for line in rest)]


def level(fraction: float) -> str:
    return LEVELS[max(0, min(7, int(fraction * 8)))]


def sparkline(values: Sequence[float | None], top: float, width: int) -> str:
    """The last `width` values; a missing one is a blank."""
    return "".join(" " if value is None else level(value / top) for value in values[-width:]).rjust(width)


def bar(fraction: float, width: int, roles: str) -> Line:
    full = max(0, min(width, round(fraction * width)))
    return (("■" * full, roles), ("·" * (width - full), "faint"))
