"""Turning OAR's rows into jobs and nodes."""

import posixpath
import pwd
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, json

from backend.clusters.attached.scheduler import NodeReport, Sighting
from backend.model.jobs import ENDED, MAX_PATH, QUEUED, SHOWN_COMMAND, Ask, Job, JobState, Share, pauses_until
from backend.model.nodes import NodeState

NOBODY = 2**32 - 2  # the uid of a user whom this machine does not know
_STATES = {state.value: state for state in JobState} | {
    "toAckReservation": JobState.WAITING,
    "toLaunch": JobState.LAUNCHING,
    "toError": JobState.FINISHING,
}
_ENDINGS = {"WALLTIME": "it reached its walltime", "FRAG_JOB_REQUEST": "killed"}


class _Row(Struct, array_like=True):
    id: int
    name: str
    user: str
    queue: str
    state: str
    message: str
    type: str
    command: str
    directory: str
    stdout: str
    submitted: int
    started: int
    ended: int
    exit_code: int | None
    walltime: int | None
    resources: list[tuple[str, str]] | None
    pauses: list[tuple[int, int]] | None
    contained: bool
    ending: str | None
    resubmission_of: int | None


class Resource(NamedTuple):
    node: str
    id: int
    cpuset: str
    state: str
    drained: bool
    wakeable: bool
    since: int | None
    drained_since: int | None


@lru_cache(maxsize=4096)
def cpus_of(cpuset: str) -> tuple[int, ...]:
    """A resource's hardware threads, which sites write as "3", "3,35", "3+35" or "2-3"."""
    spans = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", cpuset)
    return tuple(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


@lru_cache(maxsize=4096)
def _uid(user: str) -> int:
    return pwd.getpwnam(user).pw_uid


def sighting(text: str) -> Sighting:
    row = json.decode(text, type=_Row)
    state = _STATES.get(row.state) or (JobState.RUNNING if row.resources else JobState.WAITING)
    cpus: dict[str, set[int]] = defaultdict(set)
    for node, cpuset in () if state in QUEUED else row.resources or ():
        cpus[node].update(cpus_of(cpuset))
    started = float(row.started) if row.started and row.resources and state not in QUEUED else None
    ended = float(row.ended or row.started or row.submitted) if state in ENDED else None
    pauses = tuple((float(start), float(stop) or None) for start, stop in row.pauses or ())
    try:
        uid = _uid(row.user)
    except KeyError:
        uid = NOBODY
    asked = re.match(r"R=(\d+),", row.message)
    total = sum(map(len, cpus.values())) or (int(asked[1]) if asked else 1)
    nodes = max(1, len(cpus))
    output = posixpath.join(row.directory, row.stdout.replace("%jobid%", str(row.id)))
    job = Job(
        key=0,
        id=str(row.id),
        labels=(str(row.id),),
        name=row.name or row.command.partition("\n")[0][:60] or row.type.lower(),
        user=row.user,
        uid=uid,
        queue=row.queue,
        state=state,
        scheduler_state=row.state,
        reason=_reason(row, state),
        submitted=float(row.submitted),
        ask=Ask(nodes=nodes, cpus=-(-total // nodes), time=row.walltime, interactive=row.type != "PASSIVE"),
        cpus=total,
        command=row.command[:SHOWN_COMMAND],
        directory=row.directory,
        output=output if row.stdout and row.type == "PASSIVE" and len(output) <= MAX_PATH else None,
        shares=tuple(Share(node, tuple(sorted(held))) for node, held in cpus.items()),
        started=started,
        ended=ended,
        pauses=pauses_until(pauses, ended) if ended else pauses,
        exit_status=_exit_status(row.exit_code),
    )
    return Sighting(job, contained=row.contained)


def _exit_status(status: int | None) -> int | None:
    return None if status is None else 128 + (status & 127) if status & 127 else status >> 8


def _reason(row: _Row, state: JobState) -> str:
    if state in ENDED and row.ending in _ENDINGS:
        return _ENDINGS[row.ending]
    if state is JobState.ERROR:
        return row.ending or row.message or "error"
    if state is JobState.WAITING and row.message:
        return row.message
    resubmitted = f", a resubmission of {row.resubmission_of}" if row.resubmission_of else ""
    return ("held" if state is JobState.HOLD else state.lower()) + resubmitted


def by_node(resources: Iterable[Resource]) -> dict[str, list[Resource]]:
    nodes = defaultdict(list)
    for resource in resources:
        nodes[resource.node].append(resource)
    return nodes


def report(name: str, resources: list[Resource]) -> NodeReport:
    """A node is as good as its best resource; the others are listed as CPUs that are out."""
    states = Counter(NodeState(resource.state) for resource in resources)
    best = next(state for state in NodeState if state in states)
    standby = best is NodeState.ABSENT and all(resource.wakeable for resource in resources)
    drained = [resource for resource in resources if resource.drained]
    notes = [f"{count} {state}" for state, count in states.items() if state is not best]
    notes += ["standby"] * standby
    if drained:
        notes.append("drain" if len(drained) == len(resources) else f"{len(drained)} drained")

    def cpus(state: NodeState) -> tuple[int, ...]:
        return tuple(
            sorted({cpu for each in resources if each.state == state for cpu in cpus_of(each.cpuset)})
        )

    return NodeReport(
        name=name,
        word=f"{best} ({', '.join(notes)})" if notes else best.value,
        state=best,
        drained=len(drained) == len(resources),
        partly_drained=0 < len(drained) < len(resources),
        since=max((each.since for each in resources if each.since), default=None),
        drained_since=max((each.drained_since for each in drained if each.drained_since), default=None),
        cpus=max(len(resources), len({cpu for each in resources for cpu in cpus_of(each.cpuset)})),
        cpus_out=tuple((state, cpus(state)) for state in states if state is not best and cpus(state)),
        cpus_in_state=cpus(best) if len(states) > 1 else (),
        booting=standby,
        own_doing=best is NodeState.SUSPECTED,
    )
