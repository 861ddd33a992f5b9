"""Checking and healing nodes, and running commands on them."""

import sys
from collections import defaultdict

from backend.api.health import CheckNodes, CommandResult, ExecOnNodes, HealLine, HealNodes
from backend.model.nodesets import fold, natural_key
from backend.model.units import count_of
from console import words
from console.cli.asking import stream
from console.cli.command import JSON, NODES, Argument, Options, command, flag
from console.cli.machine import show_json, show_json_pages
from console.cli.relaying import Sink, readable
from console.cli.table import Column, show_table
from console.cli.terminal import BOLD, GREEN, RED, complain, progress, say
from console.cli.values import seconds

_HEAL_COLOURS = {"step": BOLD, "healed": GREEN, "failed": RED}


@command(NODES, JSON, examples=("corral node check 'n[01-16]'",))
def check(options: Options) -> int:
    """Run the health checks now. The exit status is 1 if a node fails. Equal results share a row."""
    reports = []
    with progress("checking") as shown:
        for checked in stream(CheckNodes(nodes=options.nodes)):
            reports.append(checked)
            shown.text = f"checked {count_of(len(reports), 'node')}"
    reports.sort(key=lambda checked: natural_key(checked.node))
    if options.json:
        show_json(reports)
    else:
        alike = defaultdict(list)
        for checked in reports:
            for result in checked.results:
                # Passing nodes differ in their figures, which would give each a row of its own.
                message = result.message if result.status != "ok" or len(reports) == 1 else ""
                alike[result.name, result.status, message].append(checked.node)
        rows = sorted(alike, key=lambda row: ("ok", "warning", "failed").index(row[1]))
        show_table(
            Column("NODES", [fold(alike[row]) for row in rows]),
            Column("CHECK", [name for name, _, _ in rows]),
            Column("RESULT", [status for _, status, _ in rows], coloured=True),
            Column("DETAIL", [message for _, _, message in rows]),
        )
    if failing := fold(checked.node for checked in reports if not checked.passed):
        complain(f"checks fail on {failing}; `corral node heal {failing}` runs the healing steps")
    return 1 if failing else 0


@command(
    NODES,
    flag("--dry-run", help="show the plan and change nothing"),
    JSON,
    examples=("corral node heal n07 --dry-run", "corral node heal 'n[07,09]'"),
)
def heal(options: Options) -> int:
    """Run the healing steps in order until the checks pass. Healing goes on if you leave."""
    lines = []
    for line in stream(HealNodes(nodes=options.nodes, dry_run=options.dry_run)):
        if options.json or line.kind == "failed":
            lines.append(line)
        if not options.json:
            _show_heal_line(line)
    if options.json:
        show_json_pages([lines])
    if failed := fold(line.node for line in lines if line.kind == "failed"):
        complain(f"{failed} was not healed; `corral node check {failed}` shows what fails")
    return 1 if failed else 0


def _show_heal_line(line: HealLine) -> None:
    indent = "    " if line.kind == "output" else ""
    for text in readable(line.text).removesuffix("\n").split("\n"):
        say(f"{line.node}: {indent}{text.expandtabs()}", _HEAL_COLOURS.get(line.kind))


@command(
    NODES,
    Argument("--timeout", metavar="SECONDS", read=seconds, default=60, help="on each node (default 60)"),
    JSON,
    program=True,
    examples=("corral node exec 'n[01-16]' -- uname -r", "corral node exec n07 -- 'dmesg | tail'"),
)
def exec_on_nodes(options: Options) -> int:
    """Run a shell command on nodes, all at once, and group identical output.

    The exit status is 1 unless it succeeded everywhere.
    """
    results = []
    with progress("running") as shown:
        for result in stream(
            ExecOnNodes(nodes=options.nodes, command=options.program, timeout=options.timeout)
        ):
            results.append(result)
            shown.text = f"{count_of(len(results), 'node')} answered"
    results.sort(key=lambda result: natural_key(result.node))
    if options.json:
        show_json_pages([results])
    else:
        _show_grouped(results)
    return 0 if all(result.exit_status == 0 for result in results) else 1


def _show_grouped(results: list[CommandResult]) -> None:
    alike = defaultdict(list)
    for result in results:
        alike[result.exit_status, result.output].append(result.node)
    sink = Sink(sys.stdout)
    for (status, output), nodes in sorted(alike.items(), key=lambda group: -len(group[1])):
        if status is None:
            complain(f"{fold(nodes)}: {output.decode(errors='replace').strip()}")
            continue
        ending = f", exit status {words.exit_status(status)}" if status else ""
        say(f"--- {fold(nodes)} ({count_of(len(nodes), 'node')}{ending}) ---", RED if status else BOLD)
        sink.write(output + b"\n" if output and not output.endswith(b"\n") else output, last=True)
