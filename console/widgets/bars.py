"""What every screen has around and over its panes: the header, the footer, the status line, a dialog."""

from collections.abc import Callable
from functools import partial

from backend.api.server import Summary
from backend.model.jobs import JobState
from backend.model.nodes import NodeState
from console import words
from console.actions import ACTIONS
from console.desk import Desk
from console.spans import Line, apart, bar, fit, joined, length, tinted, wrap
from console.widgets import jobs, nodes
from console.widgets.canvas import Button, Canvas
from console.widgets.columns import fullness, share

TABS = ("overview", "jobs", "nodes", "map", "queues", "events")


class Header(Canvas):
    """Three lines: the views, the cluster's totals, and what needs attention."""

    HEIGHT = 3

    def __init__(self, desk: Desk, tab: Callable[[], str | None]) -> None:
        super().__init__(desk)
        self._tab = tab

    def draw(self) -> list[Line]:
        summary = self.desk.summary
        totals = self._totals(summary) if summary else ()
        if self.desk.link.trouble:
            totals = tuple((text, "dim") for text, _ in totals)
        return [self._views(), totals, self._attention(summary)]

    def _views(self) -> Line:
        desk, session = self.desk, self.desk.link.session
        parts: list[Button] = [(((" corral ", "accent bold"),), None)]
        for tab in TABS:
            key, title = desk.keymap.shown(f"view-{tab}"), tab.capitalize()
            line: Line = ((f" {key} ", "accent"), (f"{title} ", ""))
            if tab == self._tab():
                line = ((f" {key} {title} ", "accent bold reverse"),)
            parts.append((line, partial(desk.navigator.open_tab, tab)))
        views = self.buttons(0, 0, parts)
        who = [
            (("read-only", "warn bold"),) * desk.read_only,
            ((session.user + (f"@{desk.host}" if desk.host else ""), ""),),
            ((session.kind, "dim"),),
        ]
        while len(who) > 1 and length(views) + length(joined(who)) + 1 > self.area.width:
            who.pop()
        line = apart(views, (*joined(who), (" ", "")), self.area.width)
        return tuple((text, roles if "reverse" in roles else f"{roles} band") for text, roles in line)

    def _totals(self, summary: Summary) -> Line:
        """As many words as the width allows."""
        for detail in (3, 2, 1, 0):
            parts = (_job_totals(summary, detail), _node_totals(summary, detail), *_loads(summary, detail))
            line = ((" ", ""), *joined(parts, ("   " if detail else "  ", "")))
            if length(line) <= self.area.width:
                break
        return line

    def _attention(self, summary: Summary | None) -> Line:
        width = self.area.width
        if trouble := self.desk.link.trouble:
            return tinted(fit(((f" Server away, reconnecting: {trouble}", ""),), width), "bad bold reverse")
        if summary is None:
            return ()
        if summary.banner:
            return tinted(fit(((f" {summary.banner}", ""),), width), "warn bold reverse")
        if not summary.alerts:
            return ((" ✓ Nothing needs attention", "dim"),)
        parts: list[Button] = []
        for alert in summary.alerts:
            sign, roles = ("✗", "bad bold") if alert.level == "critical" else ("▲", "warn")
            go = partial(self.desk.navigator.open_tab, alert.view, alert.filter) if alert.view else None
            parts.append((((f" {sign} {alert.text} ", roles),), go))
        key = self.desk.keymap.shown("attention")
        return apart(
            self.buttons(0, 2, parts), ((f" {key}", "accent bold"), (" go there ", "dim")) * bool(key), width
        )


def _job_totals(summary: Summary, detail: int) -> Line:
    counts = [(state, summary.jobs.get(state, 0)) for state in JobState]
    parts = [
        (
            (
                f" {words.JOB_SIGNS[state]} {count:,}{f' {state.lower()}' * (detail > 1)}",
                jobs.STATE_ROLES[state],
            ),
        )
        for state, count in counts
        if count or state is JobState.RUNNING
    ]
    return (("Jobs", "bold"), *joined(parts, (" " * bool(detail), "")))


def _node_totals(summary: Summary, detail: int) -> Line:
    counts = [
        (nodes.node_sign(state, False), state.lower(), summary.nodes.get(state, 0)) for state in NodeState
    ]
    counts.append((nodes.node_sign(NodeState.ALIVE, True), "drained", summary.drained))
    parts = [
        ((f" {sign} {count:,}{f' {word}' * (detail > 1)}", roles),)
        for (sign, roles), word, count in counts
        if count
    ]
    return (("Nodes", "bold"), *joined(parts, (" " * bool(detail), "")))


def _loads(summary: Summary, detail: int) -> tuple[Line, Line]:
    busy, full = share(summary.cpu, summary.cpus), share(summary.mem, summary.mem_total)
    width = (0, 5, 8, 12)[detail]

    def load(name: str, fraction: float | None, roles: str, amounts: str) -> Line:
        number = (f" {words.percent(fraction):>3}", roles)
        return (
            (f"{name}{' ' * bool(width)}", "bold"),
            *bar(fraction or 0, width, roles),
            number,
            (amounts * (detail > 2), "dim"),
        )

    return (
        load("CPU", busy, "cpu", f"  {summary.cpus_taken:,} of {summary.cpus:,} taken"),
        load(
            "Mem",
            full,
            fullness(full or 0, "mem"),
            f"  {words.size(summary.mem)} of {words.size(summary.mem_total)}",
        ),
    )


class Footer(Canvas):
    def _button(self, action_id: str, label: str) -> Button:
        key = self.desk.keymap.shown(action_id)
        line = ((f" {key}", "accent bold"), (f" {label} ", "")) if key else ()
        return line, partial(self.desk.navigator.perform, action_id)

    def draw(self) -> list[Line]:
        live, parts = self.desk.navigator.offered(), []
        pinned = [self._button(name, name) for name in ("back", "help", "quit") if name in live]
        edge = room = self.area.width - sum(length(line) for line, _ in pinned)
        for action in ACTIONS.values():
            if action.label and action.id in live:
                button = self._button(action.id, action.label)
                room -= length(button[0])
                if room < 0:
                    break
                parts.append(button)
        return [
            tinted(apart(self.buttons(0, 0, parts), self.buttons(edge, 0, pinned), self.area.width), "band")
        ]


class StatusLine(Canvas):
    """Lies over the bottom of the panes while there is something to say."""

    def wrapped(self, width: int) -> list[str]:
        return wrap(self.desk.status[0], width - 2)[:4] if self.desk.status else []

    def draw(self) -> list[Line]:
        roles = f"{self.desk.status[1] or 'accent'} reverse" if self.desk.status else ""
        return [
            tinted(fit(((f" {text}", ""),), self.area.width), roles) for text in self.wrapped(self.area.width)
        ]

    def clicked(self, x: int, y: int, double: bool) -> None:
        self.desk.hush()


class DialogHost(Canvas):
    def draw(self) -> list[Line]:
        return self.desk.dialogs[0].draw(self.area) if self.desk.dialogs else []

    def takes_mouse(self) -> bool:
        return bool(self.desk.dialogs)

    def clicked(self, x: int, y: int, double: bool) -> None:
        self.desk.dialogs[0].click(x, y)
        self.desk.navigator.rearrange()

    def wheeled(self, direction: int) -> None:
        self.desk.dialogs[0].press("down" if direction > 0 else "up")
        self.desk.navigator.rearrange()
