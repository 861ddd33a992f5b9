"""Acting on jobs."""

from backend.api.jobs import ActOnJobs, JobAction
from backend.model.errors import CorralError, UsageError
from backend.model.units import parse_cpu_list, parse_duration, parse_size
from console.cli.asking import filter_text, report, stream
from console.cli.command import JOB, JSON, Argument, Options, command, flag
from console.cli.terminal import progress
from console.cli.values import count, signal_number

_TARGETS = (
    Argument("ids", metavar="ID", nargs="*", help="the jobs"),
    Argument(
        "--where", metavar="FILTER", nargs="+", action="extend", help="the jobs that match, in place of ids"
    ),
    JSON,
)


def _act(action: JobAction, ids: list[str], where: list[str] | None, as_json: bool) -> int:
    ids = list(dict.fromkeys(id.strip() for id in ids))
    chosen = filter_text(where).strip() if where else None
    if bool(ids) == bool(where):
        raise UsageError("give job ids or --where FILTER" + (", not both" if ids else ""))
    if chosen == "":
        raise UsageError("--where is empty, which would mean every job; give a filter such as user:ana")
    with progress(f"{action.verb}: waiting for the nodes") as shown:
        outcomes = []
        for outcome in stream(ActOnJobs(action=action, ids=ids, where=chosen)):
            outcomes.append(outcome)
            shown.text = f"{action.verb}: {len(outcomes):,} done"
    if not outcomes:
        raise CorralError(f"no job matches {chosen!r}; try the filter with `corral jobs`")
    return report(outcomes, "job", as_json, force_with="--force")


@command(
    *_TARGETS,
    Argument("--for", dest="duration", metavar="DURATION", read=parse_duration, help="then resume by itself"),
    examples=("corral suspend 41 42", "corral suspend --for 10m --where 'user:ana node:n[01-04]'"),
)
def suspend(options: Options) -> int:
    """Freeze jobs on all their nodes, or on none. They keep their CPUs and memory, and their clock stops."""
    if options.duration == 0:
        raise UsageError("--for: must be longer than 0s")
    return _act(
        JobAction(verb="suspend", duration=options.duration), options.ids, options.where, options.json
    )


@command(
    *_TARGETS,
    flag("--force", help="even if a Slurm job would then share its cores with another"),
    examples=("corral resume 41", "corral resume --where state:suspended"),
)
def resume(options: Options) -> int:
    """Thaw suspended jobs, or release held ones."""
    return _act(JobAction(verb="resume", force=options.force), options.ids, options.where, options.json)


@command(*_TARGETS, examples=("corral hold 41", "corral hold --where 'queue:batch state:waiting'"))
def hold(options: Options) -> int:
    """Keep waiting jobs from starting, until `corral resume`."""
    return _act(JobAction(verb="hold"), options.ids, options.where, options.json)


@command(*_TARGETS, examples=("corral kill 41", "corral kill --where 'user:ana idle'"))
def kill(options: Options) -> int:
    """End jobs, and return once they are gone from their nodes."""
    return _act(JobAction(verb="kill"), options.ids, options.where, options.json)


@command(*_TARGETS, examples=("corral requeue 41", "corral requeue --where node:n07"))
def requeue(options: Options) -> int:
    """End jobs and submit them again."""
    return _act(JobAction(verb="requeue"), options.ids, options.where, options.json)


@command(
    Argument("signal", metavar="SIGNAL", read=signal_number, help="a name such as USR1, or a number"),
    *_TARGETS,
    examples=("corral signal USR1 41", "corral signal term --where node:n07"),
)
def signal(options: Options) -> int:
    """Send a signal to jobs."""
    return _act(JobAction(verb="signal", signal=options.signal), options.ids, options.where, options.json)


@command(
    JOB,
    Argument("--mem", metavar="SIZE", read=parse_size, help="the memory limit on each node"),
    Argument("--cpus", metavar="N", read=count, help="the number of CPUs on each node"),
    Argument("--pin", metavar="LIST", read=parse_cpu_list, help="exactly these CPUs, such as 0-3,8"),
    Argument("--time", metavar="DURATION", read=parse_duration, help="the whole walltime"),
    JSON,
    examples=("corral set 41 --mem 16G && corral resume 41", "corral set 41 --pin 8-15 --time 12h"),
)
def set_limits(options: Options) -> int:
    """Change a running or suspended job. A limit below what it uses is refused."""
    changes = {name: getattr(options, name) for name in ("mem", "cpus", "pin", "time")}
    if all(value is None for value in changes.values()):
        raise UsageError("give what to change: --mem, --cpus, --pin or --time")
    return _act(JobAction(verb="set", **changes), [options.id], None, options.json)
