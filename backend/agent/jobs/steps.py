"""A step: tasks that share a part of a job's CPUs, and limits of their own. Step 0 is the job's command."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..containment.base import Group, wait_until
from ..counters.base import Counters, Usage
from ..loop import Timer
from ..runtime import Refusal
from .host import Host
from .limits import Breach, Limiter
from .record import Record, StepRecord
from .streams import Bell, relay
from .tasks import Task, greatest

if TYPE_CHECKING:
    from .become import Order

Send = Callable[[dict[str, object]], object]


def spare_cpus(count: int, among: list[int], taken: list[list[int]]) -> list[int]:
    """Those that the fewest other steps use."""
    return sorted(sorted(among, key=lambda cpu: sum(cpu in cpus for cpus in taken))[:count])


class Step:
    def __init__(
        self, host: Host, record: Record, job: Group, number: int, on_exit: Callable[[], object]
    ) -> None:
        self.number = number
        self.saved: StepRecord = record.steps[str(number)]
        self.group = job.child(f"step_{number}")
        self.group.cpus = self.saved["cpus"] or job.cpus
        self.tasks = {
            rank: Task(host, self.group.child(f"task_{rank}"), record.keeper_address(number, rank), on_exit)
            for rank in self.saved["tasks"]
        }
        self.reason = ""  # why corral killed it
        self.next_survey: Timer | None = None
        self._host = host

    @property
    def has_exited(self) -> bool:
        """By its keepers' word, which a new agent has before it handles the exits."""
        return all(
            task.exited or (task.keeper and task.keeper.state.exit_status is not None)
            for task in self.tasks.values()
        )

    def clear_out(self, timeout: float) -> bool:
        return self.group.kill(timeout) and self.reap(timeout)

    def reap(self, timeout: float) -> bool:
        """Waits until its keepers have reaped everything, killing what was moved out of its group."""
        return wait_until(lambda: all(map(Task.kill_strays, self.tasks.values())), timeout)

    def vouch_for_peak(self, counters: Counters) -> None:
        for task in self.tasks.values():
            task.vouch_for_peak(counters)

    def tallies(self, known: Usage | None = None) -> list[dict[str, Any]]:
        """`known` is the usage of its only task, where the job has had no other."""
        found: list[dict[str, Any]] = []
        for rank, task in self.tasks.items():
            if known is None:
                task.survey()
            task.usage = greatest(task.usage, known or {}, task.reaped_usage())
            identity = {"step": self.number, "task": rank, "name": self.saved["name"]}
            outcome = {"exit_status": task.exit_status, "reason": self.reason or task.reason}
            found.append({**identity, **outcome, "usage": task.usage})
        return found

    def close(self) -> None:
        if self.next_survey:
            self.next_survey.cancel()
        for task in self.tasks.values():
            task.dismiss()


class ExecStep(Step):
    """A step of `corral exec`, whose output is streamed. One thread takes it from `launch` to `follow`."""

    def __init__(
        self, host: Host, record: Record, job: Group, number: int, on_limit: Callable[[str], object]
    ) -> None:
        self._bell = Bell()
        super().__init__(host, record, job, number, self._bell.ring)
        self._record, self._on_limit = record, on_limit
        self._pipes: dict[int, tuple[int, str]] = {}  # rank and stream, by descriptor
        self._verdict = threading.Lock()
        self.limiter: Limiter | None = None

    def launch(self, order: Order) -> None:
        self.group.create()
        self._impose_limits(already=False)
        for rank, task in self.tasks.items():
            task.group.create()
            task.survey()
            (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
            self._take_pipes(rank, [stdout, stderr])
            environment = {**order["environment"], b"CORRAL_TASK_ID": b"%d" % rank}
            try:
                with open(os.devnull) as nothing:
                    stdio = [nothing.fileno(), to_stdout, to_stderr]
                    task.launch({**order, "environment": environment}, [stdout, stderr], stdio)
            finally:
                os.close(to_stdout)
                os.close(to_stderr)

    def await_execution(self, polled: bool) -> None:
        """A task that cannot be run ends with the status that a shell would give, and the reason."""
        for task in self.tasks.values():
            with suppress(Refusal):
                if task.keeper:
                    task.await_execution()
            task.listen(polled)

    def adopt(self, polled: bool) -> None:
        for rank, task in self.tasks.items():
            self._take_pipes(rank, task.adopt())
            task.listen(polled)
        with suppress(OSError):  # the earlier agent was just making or removing it
            self._impose_limits(already=True)

    def follow(self, send: Send, explain: Callable[[], str]) -> None:
        """Streams until every task has ended. `explain` gives the reason if the whole job was killed."""
        running = dict(self.tasks)
        while running:
            for rank in [rank for rank, task in running.items() if task.exited]:
                task = running.pop(rank)
                for fd in [fd for fd, (owner, _) in self._pipes.items() if owner == rank]:
                    self._relay(fd, send, drain=True)
                reason = explain() or self._own_reason() or task.reason
                status = 128 + signal.SIGKILL if task.exit_status is None else task.exit_status
                send({"task": rank, "exit_status": status, "reason": reason})
            for fd in self._bell.wait(self._pipes) if running else ():
                self._relay(fd, send)

    def kill(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.group.kill(0)
        self._host.loop.in_thread(self.clear_out, self._host.settings["cleanup_timeout"])

    def close(self) -> None:
        if self.limiter:
            self.limiter.close()
        super().close()
        self._bell.ring()

    def close_pipes(self) -> None:
        while self._pipes:
            os.close(self._pipes.popitem()[0])

    def _take_pipes(self, rank: int, fds: list[int]) -> None:
        for fd, stream in zip(fds, ("stdout", "stderr")):
            os.set_blocking(fd, False)
            self._pipes[fd] = rank, stream

    def _relay(self, fd: int, send: Send, drain: bool = False) -> None:
        rank, stream = self._pipes[fd]
        if not relay(fd, partial(_send_output, send, rank, stream), drain):
            del self._pipes[fd]
            os.close(fd)

    def _impose_limits(self, already: bool) -> None:
        limits = self.saved["limits"]
        if any(limit is not None for limit in limits.values()):
            counters = self.group.counters()
            self.limiter = Limiter(self._host.loop, self.group, counters, "kill", self._ran, self._over)
            self.limiter.impose(limits, already)

    def _ran(self) -> float:
        return self._record.elapsed() - self.saved["began"]

    def _own_reason(self) -> str:
        if self.limiter and (breach := self.limiter.kernel_breach()):
            self._over(breach)
        return self.reason

    def _over(self, breach: Breach) -> None:
        with self._verdict:
            if self.reason or (breach.kind == "time" and self.has_exited):
                return
            self.reason = f"step {self.number} killed: {breach.describe(self._host.node)}"
        if breach.kind == "time":
            self.group.signal(signal.SIGTERM)
            self._host.loop.call_later(
                self._host.settings["kill_grace"], self._host.loop.in_thread, self.kill, ""
            )
        else:
            self.kill("")
        self._on_limit(self.reason)


def _send_output(send: Send, rank: int, stream: str, data: str) -> None:
    send({"task": rank, stream: data})
