"""Cleans a Finishing job off its nodes, and only then ends it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct, ValidationError, convert

from backend.clusters.native.consequences import ENDINGS, raise_event, resubmit
from backend.clusters.native.context import Context, places_of
from backend.clusters.native.hooks import HookFailure, run_hook
from backend.clusters.native.links import GRACE, Failures, describe, on_each
from backend.fleet.errors import AgentTimeout, Unreachable
from backend.model.errors import CorralError
from backend.model.jobs import Job, JobState, Task, Usage
from backend.model.nodesets import fold
from backend.store.change import Change

MAX_KEPT_TASKS = 1000
_NODE_FAILURES = ("CPUSET_CLEAN_ERROR", "EPILOGUE_ERROR")


class Tally(Struct):
    """A node's answer to `tally` or `end`."""

    usage: Usage = Usage()
    tasks: list[Task] = []
    exit_status: int | None = None
    failures: list[tuple[str, str]] = []


def read_tally(node: str, answer: dict[str, Any]) -> Tally:
    try:
        tasks = [task | {"node": node} for task in answer.get("tasks", ())]
        tally = convert(answer | {"tasks": tasks}, Tally, strict=False)
    except (ValidationError, TypeError, AttributeError) as error:
        raise CorralError(f"{node} gave an answer that cannot be read: {error}") from None
    if tally.exit_status is not None and not 0 <= tally.exit_status <= 255:
        tally.exit_status = None
    return tally


def tasks_in(tallies: Iterable[Tally]) -> tuple[Task, ...]:
    tasks = sorted(
        (task for tally in tallies for task in tally.tasks), key=lambda task: (task.step, task.task)
    )
    return tuple(tasks[:MAX_KEPT_TASKS])


def total_usage(usages: list[Usage]) -> Usage:
    def total(field: str) -> Any:
        known = [value for usage in usages if (value := getattr(usage, field)) is not None]
        return sum(known) if known else None

    return Usage(**{field: total(field) for field in Usage.__struct_fields__})


def raise_failures(change: Change, job: Job | None, tallies: Mapping[str, Tally]) -> list[str]:
    """Returns the nodes that are not clean."""
    by_event: dict[str, dict[str, str]] = {event: {} for event in _NODE_FAILURES}
    for node, tally in tallies.items():
        for event, message in tally.failures:
            by_event.get(event, by_event["CPUSET_CLEAN_ERROR"])[node] = message
    for event, messages in by_event.items():
        if messages:
            if event == "CPUSET_CLEAN_ERROR" and job and job.control.killed:
                raise_event(change, "EXTERMINATE_JOB", "it did not die when killed", job=job, nodes=messages)
            raise_event(change, event, describe(messages), job=job, nodes=messages)
    return list(by_event["CPUSET_CLEAN_ERROR"])


class Finisher:
    def __init__(self, context: Context, sampled_usage: Callable[[int], Usage | None]) -> None:
        self._context = context
        self._sampled_usage = sampled_usage

    @property
    def timeout(self) -> float:
        config = self._context.config
        return config.jobs.cleanup_timeout + (config.hooks.timeout if config.hooks.node_epilogue else 0)

    async def finish(self, job: Job) -> None:
        context, sampled = self._context, self._sampled_usage(job.key)
        note = job.reason if job.control.ending == ENDINGS[JobState.ERROR] and job.started else None

        async def end(node: str) -> Tally:
            gone = context.is_given_up(node)
            request = {"job": job.id, "note": note}
            try:
                answer = await context.links.ask(node, "end", request, self.timeout, 0 if gone else GRACE)
            except AgentTimeout as error:
                return Tally(failures=[("CPUSET_CLEAN_ERROR", f"its clean-up did not end: {error}")])
            return read_tally(node, answer)

        tallies, failures = await on_each(places_of(job), end)
        hooks = context.config.hooks
        epilogue = await run_hook("server epilogue", hooks.server_epilogue, hooks.timeout, job)
        await context.record(
            job,
            JobState.FINISHING,
            lambda change, job: self._conclude(change, job, tallies, failures, epilogue, sampled),
        )

    def _conclude(
        self,
        change: Change,
        job: Job,
        tallies: dict[str, Tally],
        failures: Failures,
        epilogue: HookFailure | None,
        sampled: Usage | None,
    ) -> None:
        silent = {node: error for node, error in failures.items() if isinstance(error, Unreachable)}
        for node in failures.keys() - silent.keys():
            tallies[node] = Tally(failures=[("CPUSET_CLEAN_ERROR", str(failures[node]))])
        first = tallies.get(job.shares[0].node, Tally())
        usage = total_usage([tally.usage for tally in tallies.values()])
        reason = job.reason + (f"; {fold(silent)} did not answer, and loses it on return" if silent else "")
        job = change.put_job(
            job,
            exit_status=first.exit_status if job.exit_status is None else job.exit_status,
            usage=sampled if sampled and (failures or usage.cpu_user is None) else usage,
            tasks=tasks_in(tallies.values()),
        )
        if epilogue:
            event = "SERVER_EPILOGUE_TIMEOUT" if epilogue.timed_out else "SERVER_EPILOGUE_EXIT_CODE_ERROR"
            raise_event(change, event, f"{reason}; {epilogue.message}", job=job, cleaned_up=True)
        else:
            raise_event(
                change, job.control.ending or ENDINGS[JobState.ERROR], reason, job=job, cleaned_up=True
            )
        if silent:
            raise_event(
                change, "PING_CHECKER_NODE_SUSPECTED_END_JOB", describe(silent), job=job, nodes=silent
            )
        unclean = (*silent, *raise_failures(change, job, tallies))
        job = change.put_job((change.job(job.key) or job).with_control(unclean=unclean, resize=None))
        # Where it may still be running, a second run could do its work twice.
        if job.control.requeue and job.resubmitted_as is None and not unclean:
            resubmit(change, job)

    async def forget(self, job: Job) -> None:
        """The result is stored, so the agents may drop theirs. One that misses this hears it on return."""
        links = self._context.links

        async def tell(node: str) -> None:
            await links.fleet.call(node, "forget", {"job": job.id}, timeout=self.timeout)

        await on_each(filter(links.ready, places_of(job)), tell)
