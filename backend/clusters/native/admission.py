"""Turns a submission into a job, or says why it can never run."""

import os
import re
import time
from collections.abc import Iterator
from itertools import islice
from shlex import join

from msgspec.structs import replace

from backend.api.jobs import Submit
from backend.clusters.native.occupancy import Occupancy
from backend.clusters.targets import known_nodes, listed_jobs, named_queue
from backend.config.schema import Config, Settings
from backend.model.addresses import check_address
from backend.model.callers import Caller
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import MAX_PATH, SHOWN_COMMAND, Ask, Control, Job, JobState, Launch, Share
from backend.model.nodes import Hardware, Node
from backend.model.nodesets import MAX_NODES, fold, names_in, natural_key
from backend.model.placement import pick_devices
from backend.model.units import MAX_CPU, MAX_DURATION, MAX_SIZE, count_of, format_duration, format_size
from backend.store.change import Change
from backend.store.ledger import Ledger

MAX_NAME = 256
MAX_DEVICES = 256
MAX_UNFINISHED = 200_000  # past which only admins may add one
MIN_MEMORY = 1 << 20
USERS_RESERVE_AHEAD = 7 * 86400
CLOCK_SLACK = 60  # a reservation this little in the past means now


def needs(ask: Ask) -> str:
    parts = [count_of(ask.cpus, "CPU"), *([format_size(ask.mem)] if ask.mem else []), *ask.devices]
    what = " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)
    where = "a node" if ask.nodes == 1 else f"each of {ask.nodes:,} nodes"
    if ask.on:
        is_one = ask.nodes == 1 and "[" not in ask.on and "," not in ask.on  # it is stored folded
        where = ask.on if is_one else f"{where} of {ask.on[:80]}"
    return f"{what} on {where}"


def waiting_reason(ask: Ask) -> str:
    return "reserved: waits for its start time" if ask.at else f"waits for {needs(ask)}"


def allowed_nodes(config: Config, queue: str, ask: Ask) -> list[str]:
    """The node sets, each of which a node must be in."""
    of_queue = next((each.nodes for each in config.queues if each.name == queue), None)
    return [nodeset for nodeset in (of_queue, ask.on) if nodeset]


def runs_as(hardware: Hardware, uid: int, ask: Ask) -> bool:
    return hardware.agent_uid == 0 or (hardware.agent_uid == uid and not ask.temp_user)


def obstacle(hardware: Hardware, uid: int, ask: Ask) -> str | None:
    """Why even an empty node could not take the job."""
    if len(hardware.cpus) < ask.cpus:
        return f"only {count_of(len(hardware.cpus), 'CPU')}"
    if hardware.memory < (ask.mem or 0):
        return f"only {format_size(hardware.memory)} of memory"
    if ask.devices and pick_devices(hardware.devices, ask.devices) is None:
        return "only " + ", ".join(d.name for d in hardware.devices) if hardware.devices else "no devices"
    if not runs_as(hardware, uid, ask):
        return f"an agent that is not root, and so runs jobs only as uid {hardware.agent_uid}"
    return None


def must_have_room(ledger: Ledger, caller: Caller) -> None:
    if not caller.admin and len(ledger.jobs) >= MAX_UNFINISHED:
        raise CorralError(f"the cluster already has {MAX_UNFINISHED:,} unfinished jobs: try again later")


def check_limits(mem: int | None, vmem: int | None, time: float | None) -> None:
    for option, size in (("--mem", mem), ("--vmem", vmem)):
        if size is not None and not MIN_MEMORY <= size <= MAX_SIZE:
            raise UsageError(f"{option} must be from {format_size(MIN_MEMORY)} to {format_size(MAX_SIZE)}")
    if time is not None and not 0 < time <= MAX_DURATION:
        raise UsageError("--time must be more than zero, and at most 100 years")


def check_launch(launch: Launch, *, needs_command: bool = True) -> None:
    if needs_command and not (launch.command and launch.command[0]):
        raise UsageError("no command was given: put it after --")
    if any(b"\0" in word for word in (*launch.command, *launch.environment)) or "\0" in launch.directory:
        raise UsageError("a command, its directory and its environment cannot hold NUL")
    if (
        not launch.directory.startswith("/")
        or len(launch.directory) > MAX_PATH
        or not 0 <= launch.umask <= 0o777
    ):
        raise UsageError("the directory must be an absolute path, and the umask at most 777")


def output_path(id: str, directory: str, template: str | None, ask: Ask) -> str | None:
    if ask.interactive or ask.type == "noop":
        return None
    return os.path.join(directory, template or f"corral-{id}.out")


class Admission:
    def __init__(self, settings: Settings, ledger: Ledger, occupancy: Occupancy) -> None:
        self._settings = settings
        self._ledger = ledger
        self._occupancy = occupancy

    async def submit(self, caller: Caller, request: Submit) -> Job:
        queue = self._queue(request.queue)
        ask = self._checked(caller, request, queue)
        self._must_fit(caller, queue, ask)
        if ask.at is None:
            return await self._ledger.commit(lambda change: self._create(change, caller, request, queue, ask))
        async with self._occupancy.lock:
            return await self._ledger.commit(lambda change: self._create(change, caller, request, queue, ask))

    def _queue(self, name: str | None) -> str:
        names = [queue.name for queue in self._settings.config.queues]
        return names[0] if name is None else named_queue(name, names)

    def _checked(self, caller: Caller, request: Submit, queue: str) -> Ask:
        ask, config = request.ask, self._settings.config
        check_launch(request.launch, needs_command=ask.type != "noop")
        check_limits(ask.mem, ask.vmem, ask.time)
        if ask.cpus < 1 or ask.nodes < 1:
            raise UsageError("--cpus and --nodes must be at least 1")
        if ask.cpus > MAX_CPU + 1 or ask.nodes > MAX_NODES:
            raise UsageError(f"--cpus is at most {MAX_CPU + 1:,}, and --nodes {MAX_NODES:,}")
        if len(request.name or "") > MAX_NAME or len(request.output or "") > MAX_PATH:
            raise UsageError(f"a name has at most {MAX_NAME} characters, and a path {MAX_PATH}")
        if "\0" in (request.name or "") + (request.output or ""):
            raise UsageError("a name or path cannot hold NUL")
        if len(ask.devices) > MAX_DEVICES or not all(
            re.fullmatch(r"[^:\s]{1,64}(:[1-9]\d{0,3})?", wish) for wish in ask.devices
        ):
            raise UsageError(
                "--device takes a device's name, a kind such as gpu, or a kind and a count: gpu:2"
            )
        if ask.interactive and (ask.type == "noop" or request.output):
            raise UsageError("an interactive job has a terminal: leave out --output and --type noop")
        if ask.borrow:
            caller.must_be_admin("use --borrow")
        if ask.on_limit == "warn":
            caller.must_be_admin("use --on-limit warn")
        if ask.at and (not ask.time or ask.at > time.time() + USERS_RESERVE_AHEAD):
            caller.must_be_admin(
                f"reserve without --time, or over {format_duration(USERS_RESERVE_AHEAD)} ahead"
            )
        if ask.borrow and ask.at:
            raise UsageError("--borrow is for a job that must run now: leave out --at")
        if ask.temp_user and not config.jobs.temp_uids:
            raise CorralError(
                "--temp-user needs a range of uids: set temp_uids under [jobs] in the configuration"
            )
        must_have_room(self._ledger, caller)
        longest = next(each.max_time for each in config.queues if each.name == queue)
        if longest and ask.time and ask.time > longest:
            raise CorralError(f"queue {queue} allows at most --time {format_duration(longest)}")
        return replace(
            ask,
            on=None if ask.on is None else fold(known_nodes(self._ledger, ask.on)),
            time=ask.time or (float(longest) if longest else None),
            notify=ask.notify and check_address(ask.notify, caller),
        )

    def _candidates(self, queue: str, ask: Ask) -> Iterator[Node]:
        names = self._occupancy.able_nodes(ask, allowed_nodes(self._settings.config, queue, ask))
        return filter(None, map(self._ledger.node, names))

    def _must_fit(self, caller: Caller, queue: str, ask: Ask) -> None:
        """A node that has never answered gets the benefit of the doubt."""

        def why_not(node: Node) -> str | None:
            return obstacle(node.hardware, caller.uid, ask) if node.hardware else None

        able = 0
        for node in self._candidates(queue, ask):
            if not why_not(node) and (able := able + 1) == ask.nodes:
                return
        allowed = map(names_in, allowed_nodes(self._settings.config, queue, ask))
        unable: dict[str, list[str]] = {}
        for name in sorted(set(self._ledger.nodes).intersection(*allowed), key=natural_key):
            if (known := self._ledger.node(name)) and (why := why_not(known)):
                unable.setdefault(why, []).append(name)
        causes = [
            f"{fold(names)} {'has' if len(names) == 1 else 'have'} {why}" for why, names in unable.items()
        ] or [f"{count_of(able, 'node')} can be used" + ("" if able else f" from queue {queue}")]
        raise CorralError(f"this job can never run: it needs {needs(ask)}, but {'; '.join(causes[:3])}")

    def _create(self, change: Change, caller: Caller, request: Submit, queue: str, ask: Ask) -> Job:
        launch = request.launch
        words = [word.decode(errors="replace") for word in launch.command]
        key = change.new_job_key()
        job = Job(
            key=key,
            id=str(key),
            name=request.name or (os.path.basename(words[0])[:MAX_NAME] if words else "noop"),
            user=caller.name,
            uid=caller.uid,
            queue=queue,
            state=JobState.HOLD if request.hold else JobState.WAITING,
            reason=f"held by {caller.name}" if request.hold else waiting_reason(ask),
            submitted=change.now,
            ask=ask,
            command=join(words)[:SHOWN_COMMAND],
            directory=launch.directory,
            output=output_path(str(key), launch.directory, request.output, ask),
            shares=() if ask.at is None else self._reserve(caller, queue, ask, ask.at, change.now),
            control=Control(gid=caller.gid, output_template=request.output),
        )
        change.launches[key] = launch
        change.event("JOB_SUBMITTED", f"asks for {needs(ask)}", job=job, actor=caller.name)
        return change.put_job(job)

    def _reserve(self, caller: Caller, queue: str, ask: Ask, at: float, now: float) -> tuple[Share, ...]:
        if not now - CLOCK_SLACK <= at <= now + MAX_DURATION:
            raise CorralError("--at must be a time in the future")
        blockers: dict[str, None] = {}

        def shares() -> Iterator[Share]:
            for node in self._candidates(queue, ask):
                if node.in_service and node.hardware and runs_as(node.hardware, caller.uid, ask):
                    others = self._occupancy.in_the_way(node.name, at, ask.time, now)
                    room = self._occupancy.room_beside(node, node.hardware, others)
                    if room.holds(ask):
                        yield room.share(ask)
                    else:
                        blockers.update((job.id, None) for job, _ in others)

        found = tuple(islice(shares(), ask.nodes))
        if len(found) < ask.nodes:
            cause = (
                f"{listed_jobs(list(blockers))} may be there then" if blockers else "too few are in service"
            )
            raise CorralError(f"cannot reserve {needs(ask)}: {cause}")
        return found
