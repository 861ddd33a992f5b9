"""Shell commands on a node or on the server, and `corral node exec`."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any

from backend.agent.commands import run_command
from backend.api.health import CommandResult, ExecOnNodes
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes
from backend.fleet.fleet import AgentTimeout, Fleet
from backend.model.errors import CorralError, UsageError
from backend.model.units import format_size
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger
from backend.tasks import Background, in_own_thread

SLACK_SECONDS = 15.0
MAX_TIMEOUT = 7 * 86400
MAX_COMMAND = 100_000  # the kernel takes no argument over 128 KiB
OUTPUT_A_NODE = 4 << 20
OUTPUT_IN_ALL = 128 << 20


async def run_on_node(
    fleet: Fleet,
    node: str,
    command: str,
    timeout: float,
    on_output: Callable[[bytes], object],
    environment: Mapping[str, str] | None = None,
) -> int | None:
    """The exit status, or None if it ran out of time."""
    args = {"command": command, "timeout": float(timeout), "environment": environment}
    try:
        async with (
            asyncio.timeout(timeout + SLACK_SECONDS),
            fleet.stream(node, "run", args, type=bytes) as run,
        ):
            async for chunk in run:
                on_output(chunk)
    except TimeoutError:
        raise AgentTimeout(f"{node} did not answer in {timeout:g} s") from None
    status: int | None = run.result["exit_status"]
    return status


async def run_on_server(
    command: str, timeout: float, on_output: Callable[[bytes], object], **options: Any
) -> int | None:
    """As `run_on_node`. Cancelling it kills the command."""
    loop = asyncio.get_running_loop()
    kills: list[Callable[[], None]] = []

    async def take(data: bytes) -> None:
        on_output(data)

    def relay(data: bytes) -> None:
        # Waits for the loop, so that a flood of output cannot pile up in front of it.
        asyncio.run_coroutine_threadsafe(take(data), loop).result()

    try:
        finished = await in_own_thread(
            lambda: run_command(command, timeout, on_output=relay, on_start=kills.append, **options)
        )
    except (OSError, ValueError) as error:
        raise CorralError(f"cannot run the command: {error}") from None
    finally:
        for kill in kills:
            kill()
    return finished.exit_status


def _program_of(command: str) -> str:
    """Everyone may read events, and arguments and variables may be secret."""
    with suppress(ValueError):  # an open quote
        for word in shlex.split(command):
            if "=" not in word:
                return word
    return "a command"


class NodeExec:
    def __init__(self, ledger: Ledger, fleet: Fleet, cluster: Cluster) -> None:
        self._ledger = ledger
        self._fleet = fleet
        self._cluster = cluster

    def routes(self) -> Routes:
        return {ExecOnNodes: self._exec}

    async def _exec(self, call: Call, request: ExecOnNodes) -> AsyncIterator[CommandResult]:
        self._cluster.must_allow(call.caller, "node-exec")
        nodes, command = known_nodes(self._ledger, request.nodes), " ".join(request.command)
        if not command.strip() or len(command) > MAX_COMMAND:
            raise UsageError(f"give a command of at most {MAX_COMMAND:,} characters after --")
        if not 0 < request.timeout <= MAX_TIMEOUT:
            raise UsageError("the time-out must be above 0 and at most 7 days")
        said = f"ran {_program_of(command)}"
        with suppress(CorralError):  # repairs must work without the database
            await self._ledger.commit(
                lambda change: change.event("NODE_EXEC", said, nodes=nodes, actor=call.caller.name)
            )
        room = min(OUTPUT_A_NODE, OUTPUT_IN_ALL // max(1, len(nodes)))
        running = Background()
        try:
            tasks = [running.spawn(self._on(node, command, request.timeout, room)) for node in nodes]
            for task in asyncio.as_completed(tasks):
                yield await task
        finally:
            await running.cancel()

    async def _on(self, node: str, command: str, timeout: float, room: int) -> CommandResult:
        output = bytearray()

        def keep(data: bytes) -> None:
            output.extend(data[: room + 1 - len(output)])

        try:
            status = await run_on_node(self._fleet, node, command, timeout, keep)
            note = f"killed after {timeout:g} s; raise --timeout" if status is None else ""
        except CorralError as error:
            status, note = None, str(error).replace(f"cannot reach {node}", "unreachable")
        if len(output) > room:
            output[room:] = f"\n[output cut at {format_size(room)}]\n".encode()
        if note and output and not output.endswith(b"\n"):
            note = "\n" + note
        return CommandResult(node=node, exit_status=status, output=bytes(output) + note.encode())
