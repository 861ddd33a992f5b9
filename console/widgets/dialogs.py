"""Dialogs. While one is open it gets every key; the panes behind it stay live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from textual.geometry import Region, Size

from backend.model.errors import CorralError
from console.spans import Line, apart, cells, fit, tinted, wrap
from console.widgets.editor import Editor
from console.widgets.pane import FAR, framed, padded, scroll_thumb

CANCEL = ("escape", "ctrl+c")


def key_hints(*pairs: tuple[str, str]) -> Line:
    spans = [span for key, what in pairs for span in (("  ", ""), (key, "accent bold"), (f" {what}", ""))]
    return tuple(spans[1:])


class Dialog[Answer]:
    close: Callable[[Answer | None], None]  # set when it is shown
    editor: Editor | None = None
    greys_panes = False

    def region(self, screen: Size) -> Region:
        raise NotImplementedError

    def draw(self, area: Size) -> list[Line]:
        raise NotImplementedError

    def press(self, key: str) -> None:
        raise NotImplementedError

    def paste(self, text: str) -> None:
        if self.editor:
            self.editor.insert(" ".join(text.splitlines()))
            self.edited()

    def edited(self) -> None:
        pass

    def click(self, x: int, y: int) -> None:
        pass


class Prompt(Dialog[str]):
    """One line in the footer's place. `on_edit` gets each change, and the first text again on a cancel."""

    editor: Editor

    def __init__(
        self, label: str, text: str, example: str, on_edit: Callable[[str], None] | None = None
    ) -> None:
        self.editor = Editor(text)
        self._label, self._first, self._example, self._on_edit = label, text, example, on_edit

    def region(self, screen: Size) -> Region:
        return Region(0, screen.height - 1, screen.width, 1)

    def draw(self, area: Size) -> list[Line]:
        typed = self.editor.line(area.width - len(self._label) - 24, self._example)
        left = ((f" {self._label} ", "accent bold reverse"), (" ", ""), *typed)
        hints = key_hints(("enter", "done"), ("esc", "cancel ")) if self.editor.text else ()
        return [tinted(apart(left, hints, area.width), "band")]

    def press(self, key: str) -> None:
        if key == "enter":
            self.close(self.editor.text)
            return
        if key in CANCEL:
            self.editor = Editor(self._first)
            self.close(None)
        else:
            self.editor.press(key)
        self.edited()

    def edited(self) -> None:
        if self._on_edit:
            self._on_edit(self.editor.text)


class Box[Answer](Dialog[Answer]):
    """A framed dialog: fixed lines, then rows that scroll."""

    greys_panes = True
    roles = "accent"
    widest = 76

    def __init__(self, title: str, hints: Line) -> None:
        self._title, self._hints = title, hints
        self.top = 0
        self._room = self._bottom = 1

    def fixed(self, width: int) -> list[Line]:
        return []

    def rows(self, width: int) -> Sequence[Line]:
        raise NotImplementedError

    def keep_in_view(self) -> int | None:
        return None

    def region(self, screen: Size) -> Region:
        width = min(self.widest, screen.width - 2)
        height = min(len(self.fixed(width - 4)) + len(self.rows(width - 4)) + 2, screen.height - 2)
        return Region(
            (screen.width - width) // 2, min(screen.height // 5, (screen.height - height) // 2), width, height
        )

    def draw(self, area: Size) -> list[Line]:
        width, self._bottom = area.width - 4, area.height - 1
        fixed, rows = self.fixed(width), self.rows(width)
        self._room = room = max(1, area.height - 2 - len(fixed))
        if (wanted := self.keep_in_view()) is not None:
            self.top = max(wanted - room + 1, min(self.top, wanted))
        self.top = max(0, min(self.top, len(rows) - room))
        lines = framed(
            padded(((self._title, f"{self.roles} bold"),), width),
            [*fixed, *rows[self.top : self.top + room]],
            padded(self._hints, width),
            area,
            self.roles,
            scroll_thumb(self.top, room, len(rows), area.height - 2),
        )
        return [tuple((text, f"band {roles}") for text, roles in line) for line in lines]

    def click(self, x: int, y: int) -> None:
        """A hint on the bottom edge is its key."""
        if y != self._bottom:
            self.click_row(y)
            return
        start = 3
        for (key, _), (what, _) in zip(self._hints[::3], self._hints[1::3], strict=True):
            if start <= x < start + len(key + what) and key.isascii():
                self.press("escape" if key == "esc" else key)
            start += len(key + what) + 2

    def click_row(self, y: int) -> None:
        pass

    def step(self, key: str) -> int:
        """How many rows a key moves by."""
        return {"up": -1, "down": 1, "pageup": -self._room, "pagedown": self._room}.get(key, 0)

    def scroll(self, key: str) -> None:
        vi_keys = {"k": -1, "j": 1, "space": self._room, "g": -FAR, "home": -FAR, "G": FAR, "end": FAR}
        self.top += self.step(key) or vi_keys.get(key, 0)


class Confirm(Box[bool]):
    """Only `y` agrees, so that an enter typed ahead destroys nothing."""

    roles = "bad"

    def __init__(self, question: str, consequence: str, targets: Sequence[str]) -> None:
        super().__init__(question, key_hints(("y", "yes"), ("n", "no")))
        self._consequence, self._targets = consequence, targets
        self._wrapped: dict[int, list[Line]] = {}

    def fixed(self, width: int) -> list[Line]:
        return [(), *(((line, ""),) for line in wrap(self._consequence, width)[:8]), ()]

    def rows(self, width: int) -> Sequence[Line]:
        if width not in self._wrapped:
            lines = [line for target in self._targets for line in wrap(target, width - 2)]
            self._wrapped = {width: [*(((f"  {line}", "bold"),) for line in lines), ()]}
        return self._wrapped[width]

    def press(self, key: str) -> None:
        if key in ("y", "Y"):
            self.close(True)
        elif key in ("n", "N", "q", *CANCEL):
            self.close(None)
        else:
            self.scroll(key)


@dataclass(frozen=True)
class Choice[Answer]:
    value: Answer
    text: str
    aside: str = ""


class Entry[Answer](Box[Answer]):
    """A box that is typed into, with one current row."""

    editor: Editor
    _at = 0

    def submit(self) -> None:
        raise NotImplementedError

    def step(self, key: str) -> int:
        return {"tab": 1, "ctrl+n": 1, "shift+tab": -1, "ctrl+p": -1}.get(key) or super().step(key)

    def go_to(self, at: int) -> None:
        raise NotImplementedError

    def keep_in_view(self) -> int:
        return self._at

    def press(self, key: str) -> None:
        if key in CANCEL:
            self.close(None)
        elif key == "enter":
            self.submit()
        elif step := self.step(key):
            self.go_to(self._at + step)
        else:
            self.editor.press(key)
            self.edited()


class Picker[Answer](Entry[Answer]):
    """A list that narrows as you type. `advice` is for when nothing is left of it."""

    widest = 70

    def __init__(self, title: str, choices: Sequence[Choice[Answer]], advice: str = "") -> None:
        super().__init__(title, key_hints(("↑↓", "choose"), ("enter", "go"), ("esc", "cancel")))
        self.editor = Editor()
        self._choices = self._matches = choices
        self._advice = advice

    def edited(self) -> None:
        typed = self.editor.text.lower().strip()
        matches = [c for c in self._choices if all(word in c.text.lower() for word in typed.split())]
        self._matches = sorted(matches, key=lambda c: (c.text.lower() + " ").find(typed + " ") % FAR)
        self._at = 0

    def fixed(self, width: int) -> list[Line]:
        return [(("> ", "accent"), *self.editor.line(width - 2, "type to narrow the list")), ()]

    def rows(self, width: int) -> Sequence[Line]:
        lines = [apart(((c.text, ""),), ((c.aside, "accent"),), width) for c in self._matches]
        chosen = [tinted(line, "cursor") if at == self._at else line for at, line in enumerate(lines)]
        return chosen or [((f"Nothing matches. {self._advice}", "dim"),)]

    def go_to(self, at: int) -> None:
        self._at = max(0, min(at, len(self._matches) - 1))

    def submit(self) -> None:
        self._choose(self._at)

    def click_row(self, y: int) -> None:
        if 0 <= y - 3 < self._room:
            self._choose(self.top + y - 3)

    def _choose(self, at: int) -> None:
        if at < len(self._matches):
            self.close(self._matches[at].value)


@dataclass(frozen=True)
class Field:
    label: str
    example: str = ""
    text: str = ""


class Values(dict[str, str]):
    """What was typed into a form, by label. An error names its field."""

    def get_as[Answer](self, label: str, parse: Callable[[str], Answer]) -> Answer | None:
        try:
            return parse(self[label]) if self.get(label) else None
        except CorralError as error:
            raise CorralError(f"{label}: {error}") from None

    def need[Answer](self, label: str, parse: Callable[[str], Answer]) -> Answer:
        value = self.get_as(label, parse)
        if value is None:
            raise CorralError(f"{label}: fill this in")
        return value


class Form[Answer](Entry[Answer]):
    """`build` makes the answer from what was typed, or raises an error, which keeps the form open."""

    def __init__(self, title: str, fields: Sequence[Field], build: Callable[[Values], Answer]) -> None:
        several = [("tab", "next field")] * (len(fields) > 1)
        super().__init__(title, key_hints(("enter", "go"), *several, ("esc", "cancel")))
        self._fields, self._build = fields, build
        self._editors = [Editor(field.text) for field in fields]
        self.error = ""
        self.go_to(0)

    def go_to(self, at: int) -> None:
        self._at = at % len(self._fields)
        self.editor = self._editors[self._at]

    def fixed(self, width: int) -> list[Line]:
        self._errors = wrap(self.error, width)[:4]
        return [((line, "bad"),) for line in self._errors]

    def rows(self, width: int) -> Sequence[Line]:
        indent = max(cells(field.label) for field in self._fields) + 2
        lines: list[Line] = []
        for field, editor in zip(self._fields, self._editors, strict=True):
            label = field.label.ljust(indent)
            if editor is self.editor:
                typed = fit(editor.line(width - indent, field.example), width - indent)
                lines.append(((label, "accent bold"), *tinted(typed, "page")))
            else:
                lines.append(((label, ""), (editor.text, "bold") if editor.text else (field.example, "dim")))
        return [*lines, ()]

    def submit(self) -> None:
        typed = zip(self._fields, self._editors, strict=True)
        try:
            answer = self._build(Values({field.label: editor.text.strip() for field, editor in typed}))
        except CorralError as error:
            self.error = str(error)
        else:
            self.close(answer)

    def click_row(self, y: int) -> None:
        at = self.top + y - 1 - len(self._errors)
        if 0 <= at < len(self._fields):
            self.go_to(at)
