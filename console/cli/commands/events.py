"""The event log."""

import sys

from backend.api.server import ListEvents, PostEvent
from backend.model.events import Event
from console import words
from console.cli.asking import call, stream
from console.cli.command import FOLLOW, JSON, Argument, Options, command, flag
from console.cli.machine import show_json, show_json_line, show_json_pages
from console.cli.table import ID_WIDTH, Column, show_pages
from console.cli.terminal import note, say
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
    elif show_pages(map(_table, pages), fitted=False) == SHOWN_ON_A_TERMINAL and glance:
        note(f"These are the last {SHOWN_ON_A_TERMINAL}; --all shows every event.")


def _table(page: list[Event]) -> list[Column]:
    when = words.moment if sys.stdout.isatty() else words.timestamp
    return [
        Column("TIME", [when(event.time) for event in page]),
        Column("TYPE", [event.type for event in page]),
        Column("JOB", [event.job or words.UNKNOWN for event in page], right=True, most=ID_WIDTH),
        Column("NODES", [words.node_set(event.nodes) for event in page]),
        Column("ACTOR", [event.actor for event in page]),
        Column("MESSAGE", [event.message for event in page]),
    ]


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
