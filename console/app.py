"""The console: starts it, sends each key to its action, and moves between screens."""

import asyncio
import gc
import os
import signal
from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial

from textual import events
from textual.app import App
from textual.screen import Screen

from backend.api.aclient import AsyncClient
from backend.api.server import Summary, WatchSummary
from backend.config.home import Home
from console.actions import ACTIONS, Action, Group, Handlers
from console.desk import Desk
from console.link import Connect, Feed, Link
from console.operations.jobs import post_event, run_job
from console.preferences import Preferences, load_preferences, preferences_path
from console.remote import Remote
from console.screens.cluster import ClusterView
from console.screens.job import JobView
from console.screens.node import NodeView
from console.screens.view import View
from console.widgets.bars import TABS
from console.widgets.dialogs import Choice, Picker
from console.widgets.help import Help

RESULTS_SECONDS = 0.1
LEAVING_SECONDS = 5


class Console(App[None], inherit_bindings=False):
    TITLE = "corral"
    ENABLE_COMMAND_PALETTE = False

    def __init__(
        self,
        link: Link,
        preferences: Preferences,
        read_only: bool = False,
        host: str | None = None,
        greeting: str | None = None,
    ) -> None:
        super().__init__(ansi_color=True)
        self.desk = Desk(self, link, preferences, read_only, host, colour=not os.environ.get("NO_COLOR"))
        self._greeting = greeting or link.session.hint
        self._views: list[View] = []  # ahead of Textual's stack, which changes once a screen is mounted
        self._alerts_seen = 0
        self._results_due = False

    def get_default_screen(self) -> Screen[None]:
        self.cluster = ClusterView(self.desk)
        self._views.append(self.cluster)
        return self.cluster

    def on_mount(self) -> None:
        link = self.desk.link
        link.on_change = self.rearrange
        link.on_bug = partial(self.call_later, self._crash)
        link.spawn(link.keep_up())
        Feed(link, self._receive_summary).ask(WatchSummary())
        self.desk.activity.on_change = self._show_results_soon
        self.rearrange()
        if self._greeting:
            self.desk.say(self._greeting, seconds=12)

    def _crash(self, error: BaseException) -> None:
        raise error

    @property
    def view(self) -> View:
        return self._views[-1]

    def _receive_summary(self, summary: Summary) -> None:
        before, self.desk.summary = self.desk.summary, summary
        if before and (before.jobs, before.nodes, before.drained) == (
            summary.jobs,
            summary.nodes,
            summary.drained,
        ):
            self.view.header.redraw()
        else:
            self.rearrange()  # panes get room by how many jobs and nodes there are

    def _show_results_soon(self) -> None:
        def show() -> None:
            self._results_due = False
            self.view.show_results()

        if not self._results_due:
            self._results_due = True
            asyncio.get_running_loop().call_later(RESULTS_SECONDS, show)

    def rearrange(self) -> None:
        if self._views and self.is_running:
            self.view.retile(self.size)

    async def on_event(self, event: events.Event) -> None:
        """Keys are handled here and at once, so that one typed ahead finds the screen as the last left it."""
        if isinstance(event, events.Key):
            typed = event.character if event.is_printable and event.key != "space" else None
            self.press_key(typed or event.key)
        elif isinstance(event, events.Paste):
            if self.desk.dialogs:
                self.desk.dialogs[0].paste(event.text)
                self.rearrange()
        else:
            await super().on_event(event)

    def press_key(self, key: str) -> None:
        desk = self.desk
        if desk.status and desk.status[0] == self._greeting:
            desk.hush()
        if desk.dialogs:
            desk.dialogs[0].press(key)
            self.rearrange()
        elif key == "ctrl+c":
            self.exit()
        else:
            handlers = self._handlers()
            if action := next((action for action in desk.keymap.actions(key) if action.id in handlers), None):
                self._carry_out(action, handlers)
            elif key in desk.keymap.keys["back"]:
                desk.hush()

    def perform(self, action_id: str) -> None:
        if action_id in (handlers := self._handlers()):
            self._carry_out(ACTIONS[action_id], handlers)

    def _carry_out(self, action: Action, handlers: Handlers) -> None:
        if refusal := self.desk.refusal(action):
            self.desk.say(f"Not available: {refusal}", "warn")
        elif action.needs and self.desk.link.trouble:
            self.desk.say("Not while the server is away.", "warn")
        else:
            handlers[action.id]()
            self.offer_again()

    def _handlers(self) -> Handlers:
        handlers: Handlers = {f"view-{tab}": partial(self.open_tab, tab) for tab in TABS}
        handlers |= {
            "quit": self.exit,
            "help": lambda: self.desk.show(Help(self.desk, self.offered())),
            "palette": self._show_palette,
            "theme": self._switch_theme,
            "attention": self._go_to_alert,
            "run": partial(run_job, self.desk),
            "post-event": partial(post_event, self.desk),
        }
        if len(self._views) > 1:
            handlers["back"] = self._close_view
        return handlers | self.view.handlers()

    def offered(self) -> Collection[str]:
        """The actions that apply now and that this user has."""
        return {name for name in self._handlers() if not self.desk.refusal(ACTIONS[name])}

    def offer_again(self) -> None:
        self.view.footer.redraw()

    def _show_palette(self) -> None:
        offered, keymap = self.offered(), self.desk.keymap
        subjects = {Group.JOB: "Job: ", Group.NODE: "Node: ", Group.QUEUE: "Queue: ", Group.GRAPH: "Graphs: "}
        choices = [
            Choice(action.id, subjects.get(action.group, "") + action.description, keymap.shown(action.id))
            for group in Group
            for action in ACTIONS.values()
            if action.group is group is not Group.MOVE and action.id in offered and action.id != "palette"
        ]
        advice = "Select a job, node or queue to get its actions."
        self.desk.show(Picker("Actions", choices, advice), self.perform)

    def _switch_theme(self) -> None:
        self.desk.set_theme("light" if self.desk.theme == "dark" else "dark")
        self.rearrange()

    def _go_to_alert(self) -> None:
        """Each press goes to the next one."""
        alerts = [alert for alert in (self.desk.summary.alerts if self.desk.summary else ()) if alert.view]
        if not alerts:
            self.desk.say("Nothing needs attention.")
            return
        alert = alerts[self._alerts_seen % len(alerts)]
        self._alerts_seen += 1
        self.open_tab(alert.view or "overview", alert.filter)

    def open_tab(self, tab: str, filter: str | None = None) -> None:
        while len(self._views) > 1:
            self._close_view()
        self.cluster.open_tab(tab, filter)

    def open_job(
        self, job_id: str, moment: float | None = None, output: bool = False, key: int | None = None
    ) -> None:
        self._open_view(JobView(self.desk, job_id, moment, output, key))

    def reopen_job(self, job_id: str, moment: float | None) -> None:
        self._close_view()
        self.open_job(job_id, moment)

    def open_node(self, name: str, moment: float | None = None) -> None:
        self._open_view(NodeView(self.desk, name, moment))

    def _open_view(self, view: View) -> None:
        self.view.cover()
        self._views.append(view)
        self.desk.activity.open = False
        self.rearrange()
        self.call_next(self.push_screen, view)

    def _close_view(self) -> None:
        self._views.pop().cover()
        self.rearrange()
        self.call_next(self.pop_screen)
        # A closed screen is a knot of cycles; left to the collector's own pace, dozens would pile up.
        asyncio.get_running_loop().call_later(0.5, gc.collect)


@contextmanager
def _leaving_on_signals(app: Console) -> Iterator[None]:
    """Textual waits for ever on a terminal that has hung up or stalled, so an alarm then ends the process."""
    loop = asyncio.get_running_loop()

    def leave(*_: object) -> None:
        signal.alarm(LEAVING_SECONDS)
        loop.call_soon_threadsafe(app.exit)

    before = {number: signal.signal(number, leave) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.alarm(0)


async def _run(home: Home, read_only: bool, host: str | None, greeting: str | None) -> int:
    preferences = load_preferences(preferences_path())
    async with AsyncExitStack() as stack:
        connect: Connect = partial(AsyncClient.connect, home)
        if host:
            remote = Remote(host)
            stack.push_async_callback(remote.close)
            connect = remote.connect
        link = await Link.open(connect)
        stack.push_async_callback(link.close)
        app = Console(link, preferences, read_only, host, greeting)
        stack.enter_context(_leaving_on_signals(app))
        gc.freeze()  # the modules need no scanning, and a full collection would hold up a key
        await app.run_async()
        return app.return_code or 0


def run(home: Home, read_only: bool = False, host: str | None = None, greeting: str | None = None) -> int:
    """Returns the exit status. Whatever keeps the console from starting is raised before the screen opens."""
    return asyncio.run(_run(home, read_only, host, greeting))
