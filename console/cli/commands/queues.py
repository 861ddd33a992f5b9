"""Queues."""

from backend.api.nodes import ListQueues, SetQueues
from backend.model.errors import CorralError
from console.cli.asking import call, report, stream
from console.cli.command import JSON, Argument, Options, command
from console.cli.machine import show_json
from console.cli.table import Column, show_table

_NAME = Argument("name", metavar="NAME", nargs="?", help="by default, every queue")


@command(_NAME, JSON, examples=("corral queue list",))
def list_queues(options: Options) -> None:
    """List queues, or an attached scheduler's partitions."""
    known = call(ListQueues())
    queues = [queue for queue in known if options.name in (None, queue.name)]
    if options.name and not queues:
        raise CorralError(f"no queue {options.name!r}; there are {', '.join(queue.name for queue in known)}")
    if options.json:
        return show_json(queues)
    states = [
        ("started" if queue.started else "stopped")
        + (f" ({queue.scheduler_state})" if queue.scheduler_state else "")
        for queue in queues
    ]
    show_table(
        Column("NAME", [queue.name for queue in queues]),
        Column("STATE", states, coloured=True),
        Column("PRIORITY", [str(queue.priority) for queue in queues], right=True),
        Column("RUNNING", [str(queue.running) for queue in queues], right=True),
        Column("WAITING", [str(queue.waiting) for queue in queues], right=True),
        Column("REASON", [queue.reason for queue in queues]),
    )


@command(_NAME, JSON, examples=("corral queue start", "corral queue start batch"))
def start(options: Options) -> int:
    """Let a queue start its waiting jobs."""
    return report(stream(SetQueues(name=options.name, started=True)), "queue", options.json)


@command(_NAME, JSON, examples=("corral queue stop batch",))
def stop(options: Options) -> int:
    """Keep a queue from starting jobs. It still takes submissions, and running jobs go on."""
    return report(stream(SetQueues(name=options.name, started=False)), "queue", options.json)
