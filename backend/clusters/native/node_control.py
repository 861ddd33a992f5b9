"""An admin's decisions about nodes and queues, and the nodes and queues that the configuration names."""

from msgspec.structs import replace

from backend.api.nodes import NodeAction
from backend.api.request import Outcome
from backend.clusters.native.consequences import kill
from backend.clusters.native.context import Context, places_of
from backend.clusters.targets import listed_jobs
from backend.config.schema import Config
from backend.model.callers import SYSTEM, Caller
from backend.model.errors import UsageError
from backend.model.jobs import ON_NODES, Job, JobState
from backend.model.nodes import GIVEN_UP, Drain, Node, NodeState, Queue, Source, Verdict
from backend.model.nodesets import names_in
from backend.model.units import format_cpu_list
from backend.store.change import Change
from backend.store.ledger import Ledger

REMOVED = "no longer in the configuration"


def follow_configuration(change: Change, ledger: Ledger, config: Config) -> None:
    """A node or queue that was taken out stays, closed, for as long as it has jobs."""
    names = {name for nodeset in config.cluster.nodes for name in names_in(nodeset)} or {"local"}
    for name in names | ledger.nodes.keys():
        node = change.node(name) or Node(name=name)
        if name in names:
            change.put_node(node, drain=None if node.drain and node.drain.reason == REMOVED else node.drain)
        elif ledger.jobs_on(name):
            change.put_node(node, drain=node.drain or Drain(reason=REMOVED, actor=SYSTEM, since=change.now))
        else:
            change.nodes[name] = None
    priorities = {queue.name: queue.priority for queue in config.queues}
    in_use = {job.queue for job in ledger.jobs.values()}
    for name in priorities.keys() | ledger.queues.keys():
        queue = change.queue(name) or Queue(name=name)
        if name in priorities:
            change.put_queue(
                Queue(name=name) if queue.reason == REMOVED else queue, priority=priorities[name]
            )
        elif name in in_use:
            change.put_queue(queue, started=False, reason=REMOVED)
        else:
            change.queues[name] = None


def set_queue(change: Change, caller: Caller, queue: Queue, started: bool) -> Outcome:
    word = "started" if started else "stopped"
    if queue.started != started:
        change.put_queue(queue, started=started, reason="" if started else f"stopped by {caller.name}")
        change.event(f"QUEUE_{word.upper()}", f"queue {queue.name} {word}", actor=caller.name)
        if not started:
            change.notify("Queues stopped", f"queue {queue.name} was stopped by {caller.name}")
    return Outcome(queue.name, True, word)


class NodeControl:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def act(self, caller: Caller, names: list[str], action: NodeAction) -> list[Outcome]:
        """All the nodes are changed in one commit, which is one event."""
        ledger = self._context.ledger
        if action.verb != "state":
            return await ledger.commit(lambda change: self._drain(change, caller, names, action))
        if (state := action.state) is None:
            raise UsageError("give a state: Alive, Suspected, Absent or Dead")
        async with self._context.occupancy.lock:
            outcomes, killed = await ledger.commit(
                lambda change: self._judge(change, caller, names, state, action)
            )
        for key in killed:
            await ledger.wait_for(key, lambda _: False)
        return outcomes

    def _drain(self, change: Change, caller: Caller, names: list[str], action: NodeAction) -> list[Outcome]:
        draining = action.verb == "drain"
        reason = action.reason or f"{action.verb}ed by {caller.name}"
        outcomes, changed = [], []
        for node in filter(None, map(change.node, names)):
            # A second drain without a reason keeps the first one's.
            if bool(node.drain) != draining or (draining and action.reason):
                drain = Drain(reason=reason, actor=caller.name, since=change.now) if draining else None
                node = change.put_node(node, drain=drain)
                changed.append(node.name)
            still = "" if draining or node.in_service else f", but is {node.state}: {node.reason}"
            outcomes.append(Outcome(node.name, True, f"{action.verb}ed{still}"))
        if changed:
            change.event(f"NODE_{action.verb.upper()}ED", reason, nodes=changed, actor=caller.name)
            change.notify("Node state changes", f"{action.verb}ed by {caller.name}: {reason}", nodes=changed)
        return outcomes

    def _victims(self, change: Change, name: str, cpus: tuple[int, ...]) -> list[Job]:
        jobs = (
            change.job(job.key)
            for job, share in self._context.occupancy.holdings(name)
            if places_of(job) and (not cpus or set(cpus) & set(share.cpus))
        )
        return [job for job in jobs if job and job.state in ON_NODES - {JobState.FINISHING}]

    def _judge(
        self, change: Change, caller: Caller, names: list[str], state: NodeState, action: NodeAction
    ) -> tuple[list[Outcome], list[int]]:
        what = f"{state} on CPUs {format_cpu_list(action.cpus)}" if action.cpus else str(state)
        reason = action.reason or f"set {what} by {caller.name}"
        verdict = Verdict(
            source=Source.ADMIN,
            state=state,
            reason=reason,
            actor=caller.name,
            since=change.now,
            cpus=action.cpus,
        )
        outcomes, changed, killed = [], [], []
        for node in filter(None, map(change.node, names)):
            victims = self._victims(change, node.name, action.cpus) if state in GIVEN_UP else []
            listed = listed_jobs([job.id for job in victims])
            known = (
                {cpu.cpu for cpu in node.hardware.cpus} | node.cpus_out if node.hardware else set(action.cpus)
            )
            if missing := set(action.cpus) - known:
                outcomes.append(Outcome(node.name, False, f"has no CPU {format_cpu_list(missing)}"))
            elif victims and not action.force:
                message = f"{what} would kill {listed}: add --kill-jobs, or drain the node instead"
                outcomes.append(Outcome(node.name, False, message, needs_force=True))
            else:
                node = change.put_node(node, verdicts=_with(node.verdicts, verdict))
                changed.append(node.name)
                for job in victims:
                    kill(change, job, f"killed: {node.name} was set {what} by {caller.name}", caller.name)
                    killed.append(job.key)
                if not action.cpus and state is NodeState.ALIVE and node.state is not state:
                    outcomes.append(Outcome(node.name, False, f"stays {node.state}: {node.reason}"))
                else:
                    outcomes.append(
                        Outcome(node.name, True, f"is {what}" + (f"; killed {listed}" * bool(victims)))
                    )
        if changed:
            message = f"set {what} by {caller.name}" + (f": {action.reason}" if action.reason else "")
            change.event("NODE_STATE_CHANGED", message, nodes=changed, actor=caller.name)
            change.notify("Node state changes", message, nodes=changed)
        return outcomes, killed


def _with(verdicts: tuple[Verdict, ...], new: Verdict) -> tuple[Verdict, ...]:
    """Alive lifts every verdict on the node or those CPUs; but nobody can declare a silent node alive."""
    alive = new.state is NodeState.ALIVE
    if new.cpus:
        rest = ((old, tuple(cpu for cpu in old.cpus if cpu not in new.cpus)) for old in verdicts)
        kept = [replace(old, cpus=cpus) for old, cpus in rest if cpus or not old.cpus]
    elif alive:
        kept = [old for old in verdicts if old.source is Source.HEARTBEAT]
    else:
        kept = [old for old in verdicts if old.cpus or old.source is not Source.ADMIN]
    return (*kept,) if alive else (*kept, new)
