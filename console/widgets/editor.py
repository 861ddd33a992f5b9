"""One line of text being typed, with the usual readline keys."""

import re

from console.spans import Line, cells

LONGEST = 4096


class Editor:
    def __init__(self, text: str = "") -> None:
        self.text = text
        self._at = len(text)

    def insert(self, typed: str) -> None:
        self._set(self.text[: self._at] + typed[: LONGEST - len(self.text)], self.text[self._at :])

    def _set(self, before: str, after: str) -> None:
        self.text, self._at = before + after, len(before)

    def press(self, key: str) -> None:
        before, after = self.text[: self._at], self.text[self._at :]
        match key:
            case "space":
                self.insert(" ")
            case "backspace":
                self._set(before[:-1], after)
            case "delete" | "ctrl+d":
                self._set(before, after[1:])
            case "left" | "ctrl+b":
                self._set(before[:-1], before[-1:] + after)
            case "right" | "ctrl+f":
                self._set(before + after[:1], after[1:])
            case "home" | "ctrl+a":
                self._set("", self.text)
            case "end" | "ctrl+e":
                self._set(self.text, "")
            case "ctrl+u":
                self._set("", after)
            case "ctrl+k":
                self._set(before, "")
            case "ctrl+w":
                self._set(re.sub(r"\S+$", "", before.rstrip()), after)
            case _ if len(key) == 1:
                self.insert(key)

    def line(self, width: int, placeholder: str = "") -> Line:
        """The text around the caret, which stays in view."""
        before, after = self.text[: self._at][-max(1, width) :], self.text[self._at :]
        while before and cells(before) > width - 2:
            before = before[1:]
        return (
            (before, ""),
            (after[:1] or " ", "reverse"),
            (after[1:], ""),
            (placeholder * (not self.text), "dim"),
        )
