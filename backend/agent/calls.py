"""One request from the server, as its handler sees it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .link import CHUNK_WINDOW, Link, encode
from .log import describe_exception, log_exception
from .loop import Loop, guarded


class Refusal(Exception):
    """A failure that the server shows as it is. `event` is the event type that it should raise."""

    def __init__(self, message: str, event: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.event = event


class Call:
    """Callbacks run on the loop's thread, or at once if what they wait for has already happened."""

    def __init__(self, loop: Loop, link: Link, number: int) -> None:
        self.link = link
        self.number = number
        self.cancelled = False
        self._loop = loop
        self._changed = threading.Condition()
        self._untaken = 0
        self._early_inputs: list[Any] = []
        self._on_input: Callable[[Any], object] | None = None
        self._on_cancel: list[Callable[[], object]] = []

    @property
    def abandoned(self) -> bool:
        """Cancelled by the loss of the link, not by anybody's wish."""
        return self.link.closed

    @property
    def congested(self) -> bool:
        return self._untaken >= CHUNK_WINDOW

    def send(self, chunk: object) -> None:
        """Waits while the reader is behind, except on the loop's thread. Does nothing once cancelled."""
        line = encode({"id": self.number, "chunk": chunk})
        with self._changed:
            while self.congested and not self.cancelled and not self._loop.is_current:
                self._changed.wait()
            if not self.cancelled:
                self._untaken += len(line)
                self.link.send(line)

    def on_input(self, callback: Callable[[Any], object]) -> None:
        with self._changed:
            self._on_input = callback
            for value in self._early_inputs:
                guarded(callback, value)
            self._early_inputs.clear()

    def on_cancel(self, callback: Callable[[], object]) -> None:
        with self._changed:
            if not self.cancelled:
                self._on_cancel.append(callback)
                return
        callback()

    def answer(self, op: str, handler: Callable[..., object], args: dict[str, Any]) -> None:
        try:
            line = encode({"id": self.number, "result": handler(self, **args)})
        except Refusal as refusal:
            line = encode({"id": self.number, "error": refusal.message, "event": refusal.event})
        except Exception:
            log_exception(op)
            line = encode({"id": self.number, "error": f"{op} failed: {describe_exception()}", "event": None})
        with self._changed:
            self._on_cancel.clear()
            self._on_input = None
        self.link.send(line)

    def receive(self, frame: dict[str, Any]) -> None:
        if frame.get("cancel"):
            self.cancel()
            return
        with self._changed:
            if "taken" in frame:
                self._untaken -= frame["taken"]
                self._changed.notify_all()
            elif self._on_input:
                guarded(self._on_input, frame["input"])
            else:
                self._early_inputs.append(frame["input"])

    def cancel(self) -> None:
        with self._changed:
            self.cancelled = True
            callbacks, self._on_cancel = self._on_cancel, []
            self._changed.notify_all()
        for callback in callbacks:
            guarded(callback)
