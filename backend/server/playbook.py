"""One run of the healing steps on one node."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from backend.api.health import LineKind, NodeChecks
from backend.clusters.base import Cluster
from backend.config.health import SUSPECTED, UNREACHABLE, Step
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet, Unreachable
from backend.model.errors import CorralError
from backend.model.nodes import Node, NodeState, Source
from backend.model.units import format_duration
from backend.server.commands import run_on_node, run_on_server
from backend.server.health import Checker, describe_failures, failing
from backend.store.change import Change
from backend.store.ledger import Ledger

POLL_SECONDS = 0.25
RECONNECT_SECONDS = 3.0
BOOT_GRACE_SECONDS = 120.0  # sshd is often up before the mounts and services that the checks want
BOOT_ROUNDS = 12
MAX_LINE = 1000
NO_STEPS = "no healing step is configured for it: add [[healing.steps]] to the configuration"


@dataclass(frozen=True)
class Workshop:
    settings: Settings
    ledger: Ledger
    fleet: Fleet
    cluster: Cluster
    checker: Checker
    server_slots: asyncio.Semaphore


class Playbook:
    """`objection()` says why no further step may be taken, if there is a reason."""

    def __init__(
        self,
        workshop: Workshop,
        node: str,
        say: Callable[[LineKind, str], None],
        objection: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.steps_run: list[str] = []
        self.name = node
        self._shop = workshop
        self._say = say
        self._objection = objection
        self._config = workshop.settings.config.healing
        self._steps = [step for step in self._config.steps if step.applies_to(node)]
        self._hold: float | None = None
        self._partial_line = b""

    @property
    def node(self) -> Node:
        return self._shop.ledger.node(self.name) or Node(name=self.name)

    def plan(self) -> Iterator[str]:
        checks = self._shop.checker.latest.get(self.name)
        state = f"{self.node.state}: {self.node.reason}" if self.node.reason else self.node.state
        yield f"now {state}"
        yield "run the checks; " + ("go on even if they pass" if self._suspected() else "stop if they pass")
        for number, step in enumerate(self._steps, 1):
            notes = [f"on the {step.on}", f"at most {format_duration(step.timeout)}"]
            notes += [f"only for {', '.join(step.when)}"] * bool(step.when)
            notes += [f"once idle (jobs now: {', '.join(self._jobs()) or 'none'})"] * step.needs_idle
            notes += [f"then wait up to {format_duration(step.patience)} for a reboot"] * step.reboots
            if checks and not checks.passed and (reason := self._reason_to_skip(step, checks)):
                notes.append(f"skipped as things stand: {reason}")
            yield f"{number}. {step.name} ({'; '.join(notes)}): {step.command}"
        yield "check after each step, and stop at the first pass" if self._steps else NO_STEPS

    def take_out(self, change: Change) -> None:
        """Keeps jobs off the node until it passes, even if its other verdicts lift meanwhile."""
        node = change.node(self.name)
        if node and not node.verdict_of(Source.CHECKER):
            change.give_verdict(
                self.name, Source.CHECKER, NodeState.SUSPECTED, "held until it passes its checks"
            )
        node = change.node(self.name)
        verdict = node and node.verdict_of(Source.CHECKER)
        self._hold = verdict.since if verdict else None

    async def run(self) -> None:
        """Returns once the node passes its checks, or raises CorralError."""
        checks = await self._check()
        for step in self._steps:
            if self._is_well(checks):
                return
            if step.needs_idle and not self._reason_to_skip(step, checks):
                checks = await self._wait_until_idle(step)
                if self._is_well(checks):
                    return
            if reason := self._reason_to_skip(step, checks):
                self._say("step", f"{step.name}: skipped, as {reason}")
                continue
            boot_id = self._shop.checker.boot_ids.get(self.name)
            await self._take(step, boot_id)
            checks = await self._check()
            if step.reboots and self._shop.checker.boot_ids.get(self.name) != boot_id:
                checks = await self._let_it_settle(step, checks)
        if not checks.passed:
            ending = "no step is left" if self._steps else NO_STEPS
            raise CorralError(f"still fails ({describe_failures(checks)}), and {ending}")

    def _suspected(self) -> bool:
        """Out for a reason that passing checks do not answer."""
        return any(
            not v.cpus and v.source not in (Source.CHECKER, Source.HEARTBEAT) for v in self.node.verdicts
        )

    def _is_well(self, checks: NodeChecks) -> bool:
        return checks.passed and (bool(self.steps_run) or not self._suspected())

    def _reason_to_skip(self, step: Step, checks: NodeChecks) -> str | None:
        troubles = {*failing(checks), *[SUSPECTED] * self._suspected()}
        if step.when and troubles.isdisjoint(step.when):
            return f"it is only for {', '.join(step.when)}"
        if step.on == "node" and UNREACHABLE in troubles:
            return "the node cannot be reached"
        return None

    async def _check(self) -> NodeChecks:
        checks = await self._shop.checker.check(self.name)
        self._say(
            "check", "the checks pass" if checks.passed else f"failed check {describe_failures(checks)}"
        )
        return checks

    def _must_go_on(self) -> None:
        verdict = self.node.verdict_of(Source.CHECKER)
        if verdict is None or verdict.since != self._hold:
            raise CorralError("stopped, as an admin returned the node to service")
        if objection := self._objection():
            raise CorralError(f"stopped, as {objection}")

    def _jobs(self) -> list[str]:
        return [job.id for job in self._shop.ledger.jobs_on(self.name) if job.ask.type != "noop"]

    async def _wait_until_idle(self, step: Step) -> NodeChecks:
        """Ends early if the node recovers. Either way it is checked afresh."""
        cluster = self._shop.cluster
        await cluster.drain_for_health(self.name, f"healing: {step.name}")
        if jobs := self._jobs():
            self._say("step", f"{step.name}: waiting for jobs to end: {', '.join(jobs)}")
        deadline = time.monotonic() + self._config.idle_timeout
        while self._jobs() and self._closed_to_jobs() and time.monotonic() < deadline:
            self._must_go_on()
            if self._is_well(self._shop.checker.latest[self.name]):
                break
            await asyncio.sleep(POLL_SECONDS)
        return await self._check()

    def _closed_to_jobs(self) -> bool:
        """An attached scheduler does not see corral's verdicts."""
        node = self.node
        return self._shop.cluster.kind == "native" or bool(node.drain or node.verdict_of(Source.SCHEDULER))

    def _must_be_idle(self, step: Step) -> None:
        cluster, needs = self._shop.cluster, f"{step.name} needs an idle node"
        if not self._closed_to_jobs():
            raise CorralError(f"{needs}, and {cluster.kind} may start jobs on it: drain it first")
        if cluster.stale:
            raise CorralError(f"{needs}, and its jobs are not known: {cluster.stale}")
        if jobs := self._jobs():
            raise CorralError(f"{needs}, and these jobs have not ended: {', '.join(jobs)}")

    def _begin(self, step: Step) -> None:
        self._must_go_on()
        if step.needs_idle:
            self._must_be_idle(step)
        self.steps_run.append(step.name)
        self._say("step", f"{step.name}: running on the {step.on}")

    async def _take(self, step: Step, boot_id: str | None) -> None:
        shop = self._shop
        environment = {
            "CORRAL_NODE": self.name,
            "CORRAL_REASON": self.node.reason.replace("\0", ""),
            "CORRAL_FAILED_CHECKS": " ".join(failing(shop.checker.latest[self.name])),
        }
        if step.on == "server":
            lines = "".join(f"{id} {self.name}\n" for id in shop.cluster.resource_ids(self.name))
            async with shop.server_slots:
                self._begin(step)
                status = await run_on_server(
                    step.command, step.timeout, self._hear, stdin=lines.encode(), environment=environment
                )
            outcome, under_way = _ending(step, status), status == 0
        else:
            self._begin(step)
            try:
                status = await run_on_node(
                    shop.fleet, self.name, step.command, step.timeout, self._hear, environment
                )
                # A shutdown kills the command that asked for it.
                outcome, under_way = _ending(step, status), status in (0, None, 129, 137, 143)
            except CorralError as error:
                outcome, under_way = str(error), isinstance(error, Unreachable) and error.sent
        if self._partial_line:
            self._hear(b"\n")
        self._say("step", f"{step.name}: {outcome}")
        if step.reboots and under_way:
            await self._wait_for_reboot(step, boot_id)
        elif under_way and not shop.fleet.connected(self.name):
            self._say("step", f"{step.name}: waiting for the node to answer")
            await self._wait_for_agent(step, other_than=None)

    def _hear(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > MAX_LINE:
            lines.append(self._partial_line)
            self._partial_line = b""
        for line in lines:
            self._say("output", line[:MAX_LINE].decode(errors="replace").replace("\0", ""))

    async def _wait_for_reboot(self, step: Step, boot_id: str | None) -> None:
        self._say("step", f"{step.name}: waiting for the node to reboot")
        if await self._wait_for_agent(step, other_than=boot_id):
            self._say("step", f"{step.name}: the node has rebooted")
        elif self._shop.fleet.connected(self.name):
            # It may yet go down, so checks that pass now must not put jobs on it.
            raise CorralError(f"{step.name} did not reboot the node in {format_duration(step.patience)}")

    async def _wait_for_agent(self, step: Step, other_than: str | None) -> bool:
        fleet = self._shop.fleet
        deadline, next_try = time.monotonic() + step.patience, 0.0
        while (now := time.monotonic()) < deadline:
            if fleet.connected(self.name):
                with suppress(CorralError):
                    if await fleet.call(self.name, "boot_id", timeout=10, type=str) != other_than:
                        return True
            elif now >= next_try:
                fleet.retry_now([self.name])
                next_try = now + RECONNECT_SECONDS
            await asyncio.sleep(POLL_SECONDS)
        self._say("step", f"{step.name}: the node is not back after {format_duration(step.patience)}")
        return False

    async def _let_it_settle(self, step: Step, checks: NodeChecks) -> NodeChecks:
        grace = min(BOOT_GRACE_SECONDS, step.patience)
        for _ in range(BOOT_ROUNDS):
            if checks.passed:
                break
            await asyncio.sleep(grace / BOOT_ROUNDS)
            checks = await self._check()
        return checks


def _ending(step: Step, status: int | None) -> str:
    if status is None:
        return f"killed after {format_duration(step.timeout)}"
    return f"exit status {status}" if status else "done"
