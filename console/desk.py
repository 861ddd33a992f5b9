"""What panes and operations share: the link, the keys, the look, the dialogs and the status line."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, Protocol

from backend.api.server import Summary
from console.actions import ACTIONS, Action
from console.activity import Activity
from console.link import Link
from console.preferences import Preferences
from console.spans import Span
from console.theme import Palette
lazy from console.widgets.dialogs import Dialog


class Navigator(Protocol):
    def open_job(
        self, job_id: str, moment: float | None = None, output: bool = False, key: int | None = None
    ) -> None: ...
    def reopen_job(self, job_id: str, moment: float | None) -> None: ...
    def open_node(self, name: str, moment: float | None = None) -> None: ...
    def open_tab(self, tab: str, filter: str | None = None) -> None: ...
    def perform(self, action_id: str) -> None: ...
    def rearrange(self) -> None: ...
    def offer_again(self) -> None: ...
    def offered(self) -> Collection[str]: ...


class Desk:
    def __init__(
        self,
        navigator: Navigator,
        link: Link,
        preferences: Preferences,
        read_only: bool,
        host: str | None,
        colour: bool,
    ) -> None:
        self.navigator = navigator
        self.link = link
        self.keymap = preferences.keymap
        self.read_only = read_only
        self.host = host
        self.activity = Activity()
        self.summary: Summary | None = None
        self.dialogs: list[Dialog[Any]] = []  # the first is on the screen; none jumps the queue
        self.status: Span | None = None
        self._status_timer: asyncio.TimerHandle | None = None
        self._colour = colour
        self.set_theme(preferences.theme)

    def set_theme(self, theme: str) -> None:
        self.theme = theme
        self.palette = Palette(theme, self._colour)
        self.grey_palette = Palette(theme, self._colour, grey=True)

    def refusal(self, action: Action) -> str | None:
        """Why this user does not have the action."""
        if action.needs and self.read_only:
            return "this console is read-only"
        return self.link.session.refusals.get(action.needs or "")

    def hint(self, action_id: str, what: str) -> str:
        """`R runs a job`, or nothing if the user has no such key."""
        key = self.keymap.shown(action_id)
        return f"{key} {what}" if key and not self.refusal(ACTIONS[action_id]) else ""

    def hints(self, *pairs: tuple[str, str]) -> str:
        return " · ".join(filter(None, (self.hint(*pair) for pair in pairs)))

    def say(self, text: str, roles: str = "", seconds: float = 5) -> None:
        self.hush()
        self.status = (text, roles)
        self._status_timer = asyncio.get_running_loop().call_later(seconds, self.hush)
        self.navigator.rearrange()

    def hush(self) -> None:
        if self._status_timer:
            self._status_timer.cancel()
        if self.status:
            self.status = None
            self.navigator.rearrange()

    def show[Answer](self, dialog: Dialog[Answer], then: Callable[[Answer], object] | None = None) -> None:
        """Opens a dialog; `then` gets the answer, unless the user cancels."""

        def close(answer: Answer | None) -> None:
            self.dialogs.remove(dialog)
            if then and answer is not None:
                then(answer)
            self.navigator.rearrange()

        dialog.close = close
        self.dialogs.append(dialog)
        self.navigator.rearrange()
