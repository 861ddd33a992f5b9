"""The event log."""

import sys
from collections.abc import Iterable

from backend.api.server import ListEvents, PostEvent
from backend.model.events import Event
from console import words
from console.cli.asking import call, stream
from console.cli.command import FOLLOW, JSON, Argument, Options, command, flag
from console.cli.machine import show_json, show_json_line, show_json_pages
from console.cli.table import Column, render
from console.cli.terminal import BOLD, note, paint, say
from console.cli.values import count

SHOWN_ON_A_TERMINAL = 100


@command(
    Argument("--job", metavar="ID", help="only this job's"),
    Argument("--node", metavar="NAME", help="only this node's"),
    FOLLOW,
    Argument("-n", "--last", metavar="N", read=count, help="only the last N (on a terminal or with -f: 100)"),
    flag("-a", "--all", help="all of them, also on a terminal"),
    flag("--json", help="print JSON; with -f, an object a line"),
    examples=("corral events --job 41", "corral events --node n07 -n 20", "corral events -f --json"),
)
def events(options: Options) -> None:
    """Show the event log, oldest first: what happened, to what, and who did it."""
    glance = not (options.all or options.last) and (options.follow or sys.stdout.isatty())
    limit = SHOWN_ON_A_TERMINAL if glance else options.last
    pages = stream(ListEvents(job=options.job, node=options.node, limit=limit, follow=options.follow))
    if options.json and options.follow:
        for page in pages:
            for event in page:
                show_json_line(event)
    elif options.json:
        show_json_pages(pages)
    elif _show_pages(pages) == SHOWN_ON_A_TERMINAL and glance:
        note(f"These are the last {SHOWN_ON_A_TERMINAL}; --all shows every event.")


def _show_pages(pages: Iterable[list[Event]]) -> int:
    """Prints each page as it comes; a column only ever widens. Messages are never cut."""
    widths: list[int] = []
    shown = 0
    for page in pages:
        table = [
            Column("TIME", [words.timestamp(event.time) for event in page]),
            Column("TYPE", [event.type for event in page]),
            Column("JOB", [event.job or words.UNKNOWN for event in page], right=True),
            Column("NODES", [words.node_set(event.nodes) for event in page]),
            Column("ACTOR", [event.actor for event in page]),
            Column("MESSAGE", [event.message for event in page]),
        ]
        for column, width in zip(table, widths, strict=False):
            column.width = max(column.width, width)
        header, *rows = render(table, room=None)
        sys.stdout.write("".join(f"{line}\n" for line in (rows if widths else [paint(header, BOLD), *rows])))
        sys.stdout.flush()
        widths = [column.width for column in table]
        shown += len(page)
    return shown


@command(
    Argument("type", metavar="TYPE", help="such as PROLOGUE_ERROR; docs/events.md lists them"),
    Argument("--job", metavar="ID", help="the job that it is about"),
    Argument("--node", metavar="NODESET", help="the nodes that it is about"),
    Argument("--message", metavar="TEXT", default="", help="what happened"),
    JSON,
    examples=("corral event post PROLOGUE_ERROR --job 41 --node n07 --message 'no licence server'",),
)
def post(options: Options) -> None:
    """Raise an event from a site's script. It has the same effects as one that corral raises."""
    event = call(PostEvent(type=options.type, job=options.job, nodes=options.node, message=options.message))
    if options.json:
        show_json(event)
    else:
        say(f"event {event.id}: {event.type} recorded")
