"""A job on this node: its containment, its clock and its limits. `running` and `ending` do the rest."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import procfs
from ..containment.base import wait_until
from ..counters.base import Counters, Usage
from ..protocol import Change, Prepare
from ..runtime import Refusal
from . import belongings
from .host import Host
from .limits import Breach, Limiter
from .record import MOST_TALLIES, Record
from .steps import ExecStep, Step, spare_cpus
from .streams import Terminal
from .tasks import greatest

_NOTE_SECONDS = 1.0  # the output file may be on a mount that hangs
_LAUNCH_SLACK = 1.0
_SUMMED = ("cpu_user", "cpu_system", "major_faults", "read_bytes", "written_bytes")


class Job:
    counters: Counters  # these two exist once it is prepared
    limiter: Limiter

    def __init__(self, host: Host, job_id: str, record: Record) -> None:
        self.host = host
        self.id = job_id
        self.record = record
        self.group = host.driver.job(job_id, record.uid)
        self.group.cpus, self.group.mems = record.cpus, record.mems
        self.steps: dict[int, Step] = {}
        self.steps_seen: set[int] = set()
        self.output: int | None = None
        self.terminal: Terminal | None = None
        self.ending: str | None = None  # the server's note, from the moment it asks for the end
        self.lock = threading.RLock()  # never held while waiting for anything that a user can delay
        self.phase = threading.RLock()  # one of preparing and ending at a time
        self.starting = threading.Lock()
        self.interrupt_prologue: Callable[[], None] | None = None
        self.watched = False
        self._drifted: set[str] = set()

    @property
    def exit_status(self) -> int | None:
        main = self.steps.get(0)
        return main.tasks[0].exit_status if main and not self.record.refusal else None

    @property
    def command_has_exited(self) -> bool:
        return 0 in self.steps and self.steps[0].has_exited

    def prepare(self, spec: Prepare) -> None:
        """After a Refusal the caller undoes it."""
        host, record = self.host, self.record
        try:
            record.create()
        except OSError as error:
            message = f"cannot record the job in {host.agent.folder}: {error.strerror}"
            raise Refusal(message, "CANNOT_WRITE_PID_FILE") from error
        denied = host.devices_denied_to(spec["devices"])
        if missing := set(record.cpus) - host.driver.cpus():
            raise Refusal(f"CPU {min(missing)} is offline or not the agent's to give", "CPUSET_ERROR")
        try:
            self.group.create()
            self.group.restrict(host.settings["max_processes"], denied)
            self.watch(already=False)
        except OSError as error:
            raise Refusal(f"cannot contain the job: {error}", "CPUSET_ERROR") from error
        belongings.provide(host, record, spec)
        problem = belongings.run_prologue(host, record, self._prologue_started)
        if self.ending is not None:
            raise Refusal(f"job {self.id} has ended on {host.node}")
        if problem:
            raise Refusal(problem, "PROLOGUE_ERROR")
        with self.lock:
            record.prepared = True
            self.run_clock()
            record.save()
        host.sampler.track(self.id, self.counters)

    def watch(self, already: bool) -> None:
        self.counters = self.group.counters()
        record = self.record
        self.limiter = Limiter(
            self.host.loop, self.group, self.counters, record.on_limit, self._ran, self.over
        )
        self.limiter.ignored.update(record.warned)
        self.watched = True
        self.limiter.impose(record.limits, already)

    def run_clock(self) -> None:
        """Starts or stops the job's clock, and all that goes by it, to match the record."""
        record = self.record
        record.run_clock(not record.frozen and (record.started or not record.first))
        steps = [step.limiter for step in self.steps.values() if isinstance(step, ExecStep)]
        for limiter in filter(None, [self.limiter, *steps]):
            limiter.run(not record.frozen)

    def require_live(self) -> None:
        if self.is_doomed():
            raise Refusal(f"job {self.id} is ending on {self.host.node}", "JOB_ENDING")
        if not self.record.prepared:
            raise Refusal(f"job {self.id} is still being prepared on {self.host.node}")

    def is_doomed(self) -> bool:
        return self.ending is not None or self.record.verdict is not None

    def freeze(self) -> None:
        with self.lock:
            self.require_live()
            timeout = self.host.settings["freeze_timeout"]
            self._set_frozen(True)  # first, so that the next agent finishes what this one began
            try:
                stuck = self.group.freeze(timeout, self.is_doomed)
            except OSError as error:
                stuck = [str(error)]
            if stuck is not None:
                self._set_frozen(False)
                self.require_live()
                raise Refusal(f"it did not freeze within {timeout:g} s, held up by {', '.join(stuck)}")

    def thaw(self) -> None:
        with self.lock:
            if self.record.frozen and self.ending is None:
                self.group.thaw()
                self._set_frozen(False)

    def signal(self, number: int) -> None:
        with self.lock:
            self.require_live()
            if number == signal.SIGKILL:
                self.group.kill(0)
            elif not (self.record.frozen and number == signal.SIGCONT):  # which would thaw a process tree
                self.group.signal(number)

    def change(self, change: Change) -> None:
        with self.lock:
            self.require_live()
            record, cpus, mems = self.record, change["cpus"], change["mems"]
            if not cpus or not set(cpus) <= self.host.driver.cpus():
                raise Refusal(f"those CPUs are offline or not the agent's to give on {self.host.node}")
            self.limiter.impose(change["limits"])
            if (cpus, mems) != (record.cpus, record.mems):
                try:
                    self._place(cpus, mems)
                except OSError as error:
                    with suppress(OSError, Refusal):
                        self._place(record.cpus, record.mems)
                        self.limiter.impose(record.limits)
                    raise Refusal(f"cannot change its CPUs: {error}") from error
            old, new = dict(record.limits), dict(change["limits"])
            record.warned = [kind for kind in record.warned if old[kind] == new[kind]]
            record.limits, self.limiter.ignored = change["limits"], set(record.warned)
            self.run_clock()
            record.save()

    def over(self, breach: Breach) -> None:
        """Carries out `--on-limit`."""
        record, message = self.record, breach.describe(self.host.node)
        with self.lock:
            if (
                self.is_doomed()
                or breach.kind in record.warned
                or dict(record.limits)[breach.kind] != breach.limit
                or (breach.kind == "time" and self.command_has_exited)
            ):
                return
            if breach.kind == "time" and not record.first:
                return self._await_first_node(message)
            if record.on_limit == "warn":
                record.warned.append(breach.kind)
                self.limiter.ignored.add(breach.kind)
                self.host.report(self.id, "notice", "LIMIT_WARNING", message)
                record.save()
                note = f"warning: {message}"
            elif record.on_limit == "suspend" and breach.kind == "mem":
                if record.frozen or not self._pause(message):
                    return
                note = f"job suspended: {message}"
            else:
                record.verdict = breach.event, message
                record.save()
                note = None
        if note:
            self.note(note)
        else:
            self.execute_verdict(announce=True)

    def execute_verdict(self, announce: bool) -> None:
        assert self.record.verdict
        event, message = self.record.verdict
        settings = self.host.settings
        self.limiter.run(False)
        if event != "WALLTIME":
            self.group.kill(0)
        if announce:
            self.note(f"job killed: {message}")
        if event == "WALLTIME":
            # The report has the server end the job everywhere, so it waits for the grace that the job is due.
            self.group.signal(signal.SIGTERM)
            self.group.signal(signal.SIGCONT)
            wait_until(self._needs_no_more_grace, settings["kill_grace"])
            self.group.kill(0)
        if main := self.steps.get(0):
            wait_until(lambda: main.tasks[0].exited, 0.03)
        if self.ending is None:
            self.host.report(self.id, "killed", event, message, self.exit_status)
            self.group.kill(settings["cleanup_timeout"])

    def explain_death(self) -> str:
        """Why corral is killing the job, if it is."""
        if (
            not self.is_doomed()
            and self.record.on_limit == "kill"
            and (breach := self.limiter.kernel_breach())
        ):
            self.over(breach)
        return self.record.verdict[1] if self.record.verdict else self.ending or ""

    def note(self, text: str) -> None:
        """Adds a line to the job's output, through the descriptor that its own user opened."""
        with self.lock:
            if self.output is None:
                return
            fd = os.dup(self.output)
        done = threading.Event()

        def write() -> None:
            with suppress(OSError), open(fd, "wb") as output:
                output.write(f"corral: {text}\n".encode(errors="replace"))
            done.set()

        self.host.loop.in_thread(write)
        done.wait(_NOTE_SECONDS)

    def tally(self, sampled: Usage) -> tuple[Usage, list[dict[str, Any]]]:
        """The job's usage, given the sampler's count of it, and that of each task."""
        alone = self.record.command_is_alone
        with self.lock:
            steps, finished = list(self.steps.values()), self.record.tallies()
        tasks = finished + [task for step in steps for task in step.tallies(sampled if alone else None)]
        usages: list[Usage] = [task["usage"] for task in tasks]
        reaped: Usage = {key: sum(usage.get(key) or 0 for usage in usages) for key in _SUMMED}
        for key in ("vmem_peak", "mem_peak") if self.watched and self.counters.walks else ("vmem_peak",):
            reaped[key] = max((usage.get(key) or 0 for usage in usages), default=0) or None
        total = greatest(sampled, reaped)
        for usage in usages:  # a task's own high-water mark may include cache that has gone since
            usage["mem_peak"] = min(usage.get("mem_peak") or 0, total.get("mem_peak") or 0) or None
        return total, tasks[max(0, len(finished) - MOST_TALLIES) :]

    def check_drift(self) -> None:
        """Reports, once, each thing that someone else has changed."""
        with self.lock:
            if self.is_doomed() or not self.record.prepared:
                return
            found = self.group.drift()
            for task in [task for step in self.steps.values() for task in step.tasks.values()]:
                if task.keeper and task.running and not task.group.contains(task.keeper.state.task):
                    process = procfs.read_process(task.keeper.state.task)
                    found += (
                        [f"process {process.pid} ({process.name}) was moved out of it"] if process else []
                    )
            if self.record.frozen and not self.group.is_frozen():
                found.append("it was thawed while suspended")
                with suppress(Refusal):
                    self.freeze()
            news = [change for change in found if change not in self._drifted]
            self._drifted = set(found)
        if news:
            message = f"the job's containment was changed on {self.host.node}: {'; '.join(news)}"
            self.host.report(self.id, "notice", "CONTAINMENT_DRIFT", message)

    def _place(self, cpus: list[int], mems: list[int]) -> None:
        narrower: dict[str, list[int]] = {}
        for step in self.steps.values():
            if own := step.saved["cpus"]:
                fits = set(own) <= set(cpus)
                narrower[step.group.name] = own if fits else spare_cpus(len(own), cpus, [*narrower.values()])
        self.group.place(cpus, mems, narrower)
        self.record.cpus, self.record.mems = cpus, mems
        for step in self.steps.values():
            step.saved["cpus"] = narrower.get(step.group.name)

    def _pause(self, message: str) -> bool:
        self.record.paused = True
        try:
            self.freeze()
        except Refusal:
            return False  # the next poll tries again
        self.host.report(self.id, "paused", "MEMORY_LIMIT", message)
        return True

    def _await_first_node(self, message: str) -> None:
        """Unknown to this node, the command may have ended in time, or have been paused."""
        if self.record.on_limit == "warn" or self.record.frozen:
            return
        self.record.overdue = True
        try:
            self.freeze()
        except Refusal:
            self.limiter.ignored.add("time")  # so that `expire` gets its turn at the lock
            self.record.overdue = True
        self.host.report(self.id, "overdue", "WALLTIME", message)

    def _set_frozen(self, frozen: bool) -> None:
        self.record.frozen = frozen
        self.record.paused &= frozen
        self.record.overdue &= frozen
        self.run_clock()
        self.record.save()

    def _ran(self) -> float:
        """The other nodes count from before the command started, and must not end the job too soon."""
        settings = self.host.settings
        slack = _LAUNCH_SLACK + (settings["hook_timeout"] if settings["prologue"] else 0)
        return self.record.elapsed() - (0 if self.record.first else slack)

    def _needs_no_more_grace(self) -> bool:
        return self.ending is not None or (self.record.first and not self.group.pids())

    def _prologue_started(self, kill: Callable[[], None]) -> None:
        self.interrupt_prologue = kill
        if self.ending is not None:
            kill()
