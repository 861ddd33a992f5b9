"""Finds what keeps the cluster from working, with or without a server."""

import os
import stat
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal
lazy import asyncio

from backend.api.server import Doctor, Finding
from backend.config.choices import Choices
from backend.config.home import Home
from backend.config.load import find, load
from backend.config.schema import Config
from backend.model.errors import CorralError
from backend.model.nodesets import expand, fold
from backend.model.text import printable
from backend.model.units import count_of
from console.cli.asking import stream
from console.cli.command import JSON, Options, command
from console.cli.lifecycle import status_of
from console.cli.machine import show_json
from console.cli.terminal import colour_of, columns, complain, paint, progress
lazy from backend.clusters.detect import detect
lazy from backend.fleet.probe import NOT_ROOT, probe
lazy from backend.store.binaries import choose_account, find_binaries
lazy from backend.store.database import Database
lazy from backend.store.migrate import applied, refuse_newer

SUBJECT_WIDTH = 16


@command(JSON, examples=("corral doctor",))
def doctor(options: Options) -> int:
    """Test the configuration, the database and each node. The exit status is 1 if anything fails.

    It also works while the server is stopped, to find out why that does not start.
    """
    with progress("testing the database and the nodes"):
        findings = list(_examine(Home.find(), options.config))
    if options.json:
        show_json(findings)
    else:
        _show(findings)
    if failures := sum(finding.status == "failed" for finding in findings):
        complain(f"{count_of(failures, 'test')} failed")
    return 1 if failures else 0


def _show(findings: list[Finding]) -> None:
    """Wrapped, never cut: the fix is at the end of a message."""
    for finding in findings:
        start = f"{printable(finding.subject):<{SUBJECT_WIDTH}} "
        message = printable("; ".join(finding.message.split("\n")))
        width = max(40, (columns() or 10_000) - 9)
        lines = textwrap.wrap(
            start + message,
            width,
            subsequent_indent=" " * (SUBJECT_WIDTH + 1),
            break_long_words=False,
            break_on_hyphens=False,
        )
        print(paint(f"{finding.status:<8}", colour_of(finding.status)), ("\n" + " " * 9).join(lines))


def _examine(home: Home, named_config: str | None) -> Iterator[Finding]:
    status = status_of(home)
    config = None
    if not home.path.exists() or os.access(home.path, os.W_OK):  # another user's file may be private
        path = find(home, named_config or (status.config if status else None))
        try:
            config = load(path, Choices.recall(home))
        except CorralError as error:
            yield Finding(subject="configuration", status="failed", message=str(error))
        else:
            if path and path.stat().st_mode & stat.S_IWOTH:
                message = f"anyone may write {path}, and so run commands on the nodes; run chmod o-w on it"
                yield Finding(subject="configuration", status="warning", message=message)
            else:
                yield Finding(
                    subject="configuration", status="ok", message=str(path or "none; the defaults hold")
                )
    if status:
        yield Finding(
            subject="server", status="ok", message=f"running in {status.home}, pid {status.server_pid}"
        )
        yield from stream(Doctor())
        return
    yield Finding(subject="server", status="warning", message="not running; start it with `corral up`")
    if config:
        yield asyncio.run(_examine_database(config, home))
        yield from asyncio.run(_examine_nodes(config, home))


async def _examine_database(config: Config, home: Home) -> Finding:
    try:
        if config.database.dsn is None and not home.database.exists():
            choose_account(config.database.user)
            binaries = find_binaries(None)
            message = (
                f"not made yet; `corral up` makes it with PostgreSQL {binaries.version} in {binaries.bin}"
            )
            return Finding(subject="database", status="ok", message=message)
        database = await Database.open(config.database, home)
        try:
            async with database.connection() as connection:
                refuse_newer(await applied(connection), "the database")
                version = connection.info.server_version // 10000
        finally:
            await database.close()
    except CorralError as error:
        return Finding(subject="database", status="failed", message=str(error))
    return Finding(subject="database", status="ok", message=f"PostgreSQL {version} answers")


async def _examine_nodes(config: Config, home: Home) -> list[Finding]:
    cluster = config.cluster
    if cluster.kind != "native":
        if detect() == cluster.kind:
            return [Finding(subject="scheduler", status="ok", message=f"{cluster.kind} is set up here")]
        message = f"found no configured {cluster.kind} on this machine; are its commands on PATH?"
        return [Finding(subject="scheduler", status="warning", message=message)]
    nodes = expand(",".join(cluster.nodes) or "local")
    if cluster.transport == "local" or not cluster.nodes:
        message = "on this machine; tested once the server runs"
        return [Finding(subject=fold(nodes), status="ok", message=message)]
    alike = defaultdict(list)
    for node, trouble in (await probe(config, home, nodes)).items():
        alike[trouble].append(node)
    statuses: dict[str | None, Literal["ok", "warning", "failed"]] = {None: "ok", NOT_ROOT: "warning"}
    return [
        Finding(
            subject=fold(names),
            status=statuses.get(trouble, "failed"),
            message=trouble or "SSH and Python work",
        )
        for trouble, names in alike.items()
    ]
