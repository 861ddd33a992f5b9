"""Actions on nodes and queues."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from backend.api.health import CheckNodes, CommandResult, ExecOnNodes, HealLine, HealNodes, NodeChecks
from backend.api.nodes import ActOnNodes, HostKey, ListNodes, NodeAction, SetQueues, TrustNodes
from backend.model.errors import CorralError
from backend.model.nodes import NodeState
from backend.model.nodesets import fold
from backend.model.units import count_of, parse_cpu_list, parse_duration
from console import words
from console.activity import Note
from console.cli.values import one_of
from console.desk import Desk
from console.operations.targets import Operation, Selection, Target, act, confirm, proceed, result, send
from console.widgets.dialogs import Field, Form, Values
from console.widgets.log_text import shown_text

MOST_COMMAND_LINES = 500  # of each node


def node_target(name: str) -> Target:
    return Target(name, name)


def _named(selection: Selection) -> str:
    return selection.ids[0] if selection.count == 1 else count_of(selection.count, "node")


def _proceed(desk: Desk, selection: Selection, title: str, consequence: str, go: Callable[[], None]) -> None:
    proceed(desk, selection, title, consequence, [fold(selection.ids)], go)


def _apply(desk: Desk, selection: Selection, title: str, action: NodeAction, consequence: str) -> None:
    def build(names: Sequence[str], force: bool) -> list[ActOnNodes]:
        return [ActOnNodes(action=replace(action, force=force), nodes=fold(names))]

    _proceed(desk, selection, title, consequence, partial(act, desk, title, selection.ids, build))


def drain(desk: Desk, selection: Selection) -> None:
    title = f"Drain {_named(selection)}"

    def go(action: NodeAction) -> None:
        _apply(desk, selection, title, action, "Running jobs go on; no new job starts on:" * selection.broad)

    fields = [Field("Reason", "for whoever looks next; running jobs go on")]
    desk.show(Form(title, fields, lambda typed: NodeAction(verb="drain", reason=typed["Reason"])), go)


def undrain(desk: Desk, selection: Selection) -> None:
    consequence = "Jobs start again on:" * selection.broad
    _apply(desk, selection, f"Undrain {_named(selection)}", NodeAction(verb="undrain"), consequence)


def set_state(desk: Desk, selection: Selection) -> None:
    fields = [
        Field("State", ", ".join(NodeState)),
        Field("Reason"),
        Field("CPUs", "the whole node; or 0-3,8"),
    ]

    def build(typed: Values) -> NodeAction:
        state = typed.need("State", one_of(NodeState))
        cpus = typed.get_as("CPUs", parse_cpu_list) or ()
        return NodeAction(verb="state", state=state, reason=typed["Reason"], cpus=cpus)

    def go(action: NodeAction) -> None:
        consequence = "Jobs may start on:" if action.state is NodeState.ALIVE else "Taken out of service:"
        _apply(desk, selection, f"Set {_named(selection)} {action.state}", action, consequence)

    desk.show(Form(f"Set the state of {_named(selection)}", fields, build), go)


def return_to_service(desk: Desk, selection: Selection) -> None:
    """Asks first, with the reasons that it would overrule, as they stand on the server."""
    title = f"Return {_named(selection)} to service"

    async def prepare() -> None:
        try:
            pages = [page async for page in desk.link.client.stream(ListNodes(nodes=fold(selection.ids)))]
        except CorralError as error:
            desk.say(f"✗ {title}: {error}", "bad")
            return
        out = [
            node for page in pages for node in page if node.drained or node.reason or node.state != "Alive"
        ]
        steps = {
            NodeAction(verb="state", state=NodeState.ALIVE): {
                n.name for n in out if n.state != "Alive" or not n.drained
            },
            NodeAction(verb="undrain"): {node.name for node in out if node.drained},
        }

        def build(names: Sequence[str], force: bool) -> list[ActOnNodes]:
            hit = {action: needy.intersection(names) for action, needy in steps.items()}
            return [
                ActOnNodes(action=replace(a, force=force), nodes=fold(nodes))
                for a, nodes in hit.items()
                if nodes
            ]

        if out:
            consequence = "Jobs start here again, whether or not the cause is mended:"
            reasons = [f"{node.name}  {words.node_state(node)}: {node.reason}" for node in out]
            go = partial(act, desk, title, [node.name for node in out], build)
            proceed(desk, selection, title, consequence, reasons, go)
        else:
            desk.say(f"{fold(selection.ids)}: in service already.")

    desk.link.spawn(prepare())


def _check_notes(checks: NodeChecks) -> Iterator[Note]:
    for check in checks.results:
        if check.status != "ok":
            yield Note(
                checks.node, f"{check.name}: {check.message}", "bad" if check.status == "failed" else "warn"
            )
    passed = sum(check.status != "failed" for check in checks.results)
    yield result(checks.node, checks.passed, f"passed {passed} of {count_of(len(checks.results), 'check')}")


def check(desk: Desk, selection: Selection) -> None:
    title, request = f"Check {_named(selection)}", CheckNodes(nodes=fold(selection.ids))
    _proceed(desk, selection, title, "", partial(send, desk, title, [request], _check_notes, selection.count))


def heal_note(line: HealLine) -> Note:
    if line.kind in ("healed", "failed"):
        return Note(line.node, line.text, "good" if line.kind == "healed" else "bad", line.kind == "healed")
    if line.kind == "output":
        return Note(line.node, "  " + shown_text(line.text.encode(errors="replace")), "dim")
    return Note(line.node, line.text, "accent" if line.kind == "step" else "")


def _heal(desk: Desk, selection: Selection, title: str, request: HealNodes) -> None:
    send(desk, title, [request], lambda line: [heal_note(line)], selection.count, wordy=True)


def heal(desk: Desk, selection: Selection) -> None:
    title = f"Heal {_named(selection)}"
    key = desk.keymap.shown("node-heal-plan")
    plan = key and f"To see them first, answer no and press {key}."
    consequence = f"The healing steps run until the checks pass; a step may reboot the node. {plan}"
    request = HealNodes(nodes=fold(selection.ids))
    _proceed(desk, selection, title, consequence, partial(_heal, desk, selection, title, request))


def plan_healing(desk: Desk, selection: Selection) -> None:
    request = HealNodes(nodes=fold(selection.ids), dry_run=True)
    _heal(desk, selection, f"Dry run of healing {_named(selection)}", request)


def _command_notes(ran: CommandResult) -> Iterator[Note]:
    lines = ran.output.removesuffix(b"\n").split(b"\n") if ran.output else []
    if len(lines) > MOST_COMMAND_LINES:
        yield Note(ran.node, f"… its last {MOST_COMMAND_LINES} lines; `corral node exec` shows all", "dim")
    yield from (Note(ran.node, shown_text(line)) for line in lines[-MOST_COMMAND_LINES:])
    told = "could not run" if ran.exit_status is None else f"exit {words.exit_status(ran.exit_status)}"
    yield result(ran.node, ran.exit_status == 0, told)


def exec_on(desk: Desk, selection: Selection) -> None:
    title = f"Run on {_named(selection)}"
    fields = [Field("Command", "as you would type it in a shell"), Field("Time-out", "60s")]

    def build(typed: Values) -> ExecOnNodes:
        timeout = typed.get_as("Time-out", parse_duration) or 60
        return ExecOnNodes(nodes=fold(selection.ids), command=[typed.need("Command", str)], timeout=timeout)

    def ask(request: ExecOnNodes) -> None:
        go = partial(send, desk, title, [request], _command_notes, selection.count, wordy=True)
        _proceed(desk, selection, title, f"This runs with the agent's rights: {request.command[0]}", go)

    desk.show(Form(title, fields, build), ask)


def trust(desk: Desk, selection: Selection) -> None:
    title = f"Trust the host key of {_named(selection)}"
    changed: list[HostKey] = []

    def notes(key: HostKey) -> list[Note]:
        if key.fingerprint and not key.trusted:
            changed.append(key)
        return [result(key.node, key.trusted, f"{key.fingerprint or ''} {key.message}".strip())]

    def insist() -> None:
        if changed:
            request = TrustNodes(nodes=fold(key.node for key in changed), force=True)
            keys = [f"{key.node}  {key.fingerprint}" for key in changed]
            warning = "The key differs from the known one: a reinstalled node, or an impostor."
            confirm(
                desk,
                "Replace the known key",
                warning,
                keys,
                partial(send, desk, title, [request], notes, len(keys)),
            )

    first = TrustNodes(nodes=fold(selection.ids))
    go = partial(send, desk, title, [first], notes, selection.count, wordy=True, then=insist)
    _proceed(desk, selection, title, "The key that each node shows now is recorded as its own.", go)


def set_queues(started: bool, desk: Desk, selection: Selection) -> None:
    title = f"{'Start' if started else 'Stop'} {selection.named('queue')}"
    consequence = "" if started else "Running jobs go on; no waiting job starts in:"

    def build(names: Sequence[str], force: bool) -> list[SetQueues]:
        return [SetQueues(name=name, started=started) for name in names]

    proceed(
        desk, selection, title, consequence, selection.ids, partial(act, desk, title, selection.ids, build)
    )


NODE_OPERATIONS: dict[str, Operation] = {
    "node-drain": drain,
    "node-undrain": undrain,
    "node-alive": return_to_service,
    "node-state": set_state,
    "node-check": check,
    "node-heal": heal,
    "node-heal-plan": plan_healing,
    "node-exec": exec_on,
    "node-trust": trust,
}
QUEUE_OPERATIONS: dict[str, Operation] = {
    "queue-start": partial(set_queues, True),
    "queue-stop": partial(set_queues, False),
}
