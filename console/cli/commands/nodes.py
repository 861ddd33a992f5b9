"""Listing nodes and setting their state."""

import os
from collections import defaultdict

from backend.api.nodes import ActOnNodes, ListNodes, NodeAction, NodeRow, TrustNodes
from backend.api.request import Outcome
from backend.model.errors import CorralError
from backend.model.nodes import NodeState
from backend.model.nodesets import fold, natural_key
from backend.model.units import format_cpu_list, parse_cpu_list
from console import words
from console.cli.asking import report, stream
from console.cli.command import JSON, NODES, Argument, Options, command, flag
from console.cli.machine import show_json, show_json_pages
from console.cli.table import Column, show_table
from console.cli.terminal import complain, progress, say
from console.cli.values import one_of
lazy from backend.agent.topology import read_cpus

_REASON = Argument("--reason", metavar="TEXT", default="", help="shown beside the node, with your name")


def _cpus(node: NodeRow) -> str:
    return words.UNKNOWN if node.cpus is None else f"{node.cpus_taken}/{node.cpus}"


def _reason(node: NodeRow) -> str:
    return node.reason or node.link_error or ("stale" if node.stale else "")


@command(
    Argument("nodes", metavar="NODESET", nargs="*", help="by default, all"),
    JSON,
    examples=("corral nodes", "corral nodes 'n[01-16]' --json"),
)
def nodes(options: Options) -> None:
    """List nodes. CPUS is taken and in all; CPU is the cores in use."""
    found = [node for page in stream(ListNodes(nodes=",".join(options.nodes) or None)) for node in page]
    if options.json:
        return show_json_pages([found])
    show_table(
        Column("NAME", [node.name for node in found]),
        Column("STATE", [words.node_state(node) for node in found], coloured=True),
        Column("JOBS", [str(node.jobs) for node in found], right=True),
        Column("CPUS", [_cpus(node) for node in found], right=True),
        Column("CPU", [words.cores(node.cpu) for node in found], right=True),
        Column("MEM", [words.size(node.mem) for node in found], right=True),
        Column("TOTAL", [words.size(node.mem_total) for node in found], right=True, spare=True),
        Column("CONTAINMENT", [node.containment or words.UNKNOWN for node in found], spare=True),
        Column("REASON", [_reason(node) for node in found], least=30),
    )


def _act(action: NodeAction, options: Options) -> int:
    with progress(f"{action.verb}: waiting for the cluster"):
        outcomes = list(stream(ActOnNodes(action=action, nodes=options.nodes)))
    if not options.json:
        alike = defaultdict(list)
        for outcome in outcomes:
            alike[outcome.ok, outcome.message, outcome.needs_force].append(outcome.target)
        outcomes = [Outcome(fold(targets), *result) for result, targets in alike.items()]
    return report(outcomes, "node", options.json, force_with="--kill-jobs")


@command(
    NODES,
    Argument("state", metavar="STATE", read=one_of(NodeState), help="Alive, Suspected, Absent or Dead"),
    Argument("--cpus", metavar="LIST", read=parse_cpu_list, default=(), help="only these CPUs, such as 0-3"),
    _REASON,
    flag("--kill-jobs", help="let Absent and Dead kill the jobs there"),
    JSON,
    examples=("corral node state n07 dead --reason 'no power' --kill-jobs", "corral node state n07 alive"),
)
def state(options: Options) -> int:
    """Set the state of nodes. Absent and Dead are refused where jobs run, unless --kill-jobs is given."""
    action = NodeAction(
        verb="state", state=options.state, cpus=options.cpus, reason=options.reason, force=options.kill_jobs
    )
    return _act(action, options)


@command(NODES, _REASON, JSON, examples=("corral node drain 'n[01-04]' --reason 'swap fan'",))
def drain(options: Options) -> int:
    """Keep new jobs off nodes; those that run there go on. Only an admin lifts it."""
    return _act(NodeAction(verb="drain", reason=options.reason), options)


@command(NODES, JSON, examples=("corral node undrain 'n[01-04]'",))
def undrain(options: Options) -> int:
    """Let drained nodes take jobs again."""
    return _act(NodeAction(verb="undrain"), options)


@command(
    NODES,
    flag("--force", help="replace a key that has changed"),
    JSON,
    examples=("corral node trust 'n[01-16]'", "corral node trust n07 --force"),
)
def trust(options: Options) -> int:
    """Fetch and record the SSH host keys of nodes. Compare the fingerprints with the nodes' own."""
    with progress("fetching host keys"):
        keys = list(stream(TrustNodes(nodes=options.nodes, force=options.force)))
    if options.json:
        show_json(keys)
    for key in sorted(keys, key=lambda key: natural_key(key.node)):
        fingerprint = (
            f" ({key.fingerprint})" if key.fingerprint and key.fingerprint not in key.message else ""
        )
        if not key.trusted:
            complain(f"node {key.node}: {key.message}{fingerprint}")
        elif not options.json:
            say(f"node {key.node}: {key.message}{fingerprint}")
    return 0 if all(key.trusted for key in keys) else 1


@command(
    Argument("--sysroot", metavar="DIR", default="/", help="read a copy of another machine's /sys in DIR"),
    JSON,
    examples=("corral topology", "corral topology --sysroot dump/ --json"),
)
def topology(options: Options) -> None:
    """Show this machine's online CPUs as the agent reads them. MEMS are the memory nodes a job there gets."""
    if not os.path.isdir(os.path.join(options.sysroot, "sys/devices/system/cpu")):
        raise CorralError(f"{options.sysroot} has no sys/devices/system/cpu; name the folder that holds sys")
    try:
        cpus = read_cpus(options.sysroot)
    except ValueError as error:
        raise CorralError(
            f"{options.sysroot} holds a file that is not as the kernel writes it: {error}"
        ) from None
    if options.json:
        return show_json_pages([cpus])
    show_table(
        *(
            Column(name.upper(), [str(cpu[name]) for cpu in cpus], right=True)
            for name in ("cpu", "core", "socket", "numa")
        ),
        Column("MEMS", [format_cpu_list(cpu["mems"]) for cpu in cpus]),
    )
