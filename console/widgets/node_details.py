"""The facts, cores, checks and healing runs of one node."""

from collections import defaultdict

from backend.api.health import NodeHealth
from backend.api.nodes import NodeDetail
from backend.model.nodes import Cpu, NodeState
from backend.model.units import count_of, format_cpu_list
from console import words
from console.desk import Desk
from console.operations.nodes import heal_note
from console.spans import Line, Span, clean, fit, hanging, joined, length, level
from console.theme import heat, series
from console.widgets.columns import gauge, share
from console.widgets.facts import fact, listed
from console.widgets.nodes import node_state
from console.widgets.pane import TextPane

CHECK_SIGNS = {"failed": ("✗", "bad"), "warning": ("!", "warn"), "ok": ("✓", "good")}


class NodeFacts(TextPane):
    def __init__(self, desk: Desk, name: str) -> None:
        super().__init__(desk, f"Node {name}")
        self.detail: NodeDetail | None = None

    def caption(self) -> Line:
        return node_state(self.detail.row) if self.detail else ()

    def _next_steps(self, detail: NodeDetail) -> str:
        if detail.row.healing:
            return ""
        steps = []
        if detail.row.state is not NodeState.ALIVE:
            steps += [("node-heal", "heals it"), ("node-check", "checks it again")]
        if detail.verdicts:
            steps.append(("node-alive", "returns it to service"))
        elif detail.drain:
            steps.append(("node-undrain", "undrains it"))
        return self.desk.hints(*steps)

    def text(self, width: int) -> list[Line]:
        if self.detail is None:
            return []
        detail, node = self.detail, self.detail.row
        lines: list[Line] = []
        for verdict in detail.verdicts:
            part = f"CPUs {format_cpu_list(verdict.cpus)} " * bool(verdict.cpus)
            said = f"{part}{verdict.state} by {verdict.actor} at {words.moment(verdict.since)}"
            lines += fact("Why", f"{verdict.reason} ({said})", width, "bad")
        if drain := detail.drain:
            lines += fact(
                "Drained", f"{drain.reason} (by {drain.actor} at {words.moment(drain.since)})", width, "warn"
            )
        if node.link_error and node.link_error not in node.reason:
            lines += fact("Link", node.link_error, width, "bad")
        lines += fact("Next", self._next_steps(detail), width, "accent")
        if node.cpus:
            busy = share(node.cpu, node.cpus)
            used = f"  {words.cores(node.cpu)} of {node.cpus} in use, {node.cpus_taken} taken"
            lines.append((("CPU      ", "dim"), *gauge(busy, 17, "cpu", alarming=False), (used, "")))
        if node.mem_total:
            full = share(node.mem, node.mem_total)
            used = f"  {words.size(node.mem)} of {words.size(node.mem_total)}"
            lines.append((("Memory   ", "dim"), *gauge(full, 17, "mem"), (used, "")))
        contains = node.containment and f"containment: {node.containment}"
        devices = [device.name for device in detail.hardware.devices] if detail.hardware else []
        return [
            *lines,
            *fact("Agent", listed(node.stale and "not answering", contains), width),
            *fact("Lacks", listed(*node.lacks), width),
            *fact("Devices", listed(*devices), width),
        ]


class CoreMap(TextPane):
    """A tile for each core: its CPUs, how busy each of its threads is, and the job that holds it."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Cores")
        self._wordy = True
        self.detail: NodeDetail | None = None

    def nothing(self) -> list[str]:
        return ["Its cores are known once its agent has answered."] if self.detail else super().nothing()

    def text(self, width: int) -> list[Line]:
        detail = self.detail
        if detail is None or detail.hardware is None:
            return []
        domains: dict[tuple[int, int], dict[int, list[Cpu]]] = defaultdict(lambda: defaultdict(list))
        for cpu in detail.hardware.cpus:
            domains[cpu.socket, cpu.numa][cpu.core].append(cpu)
        inks = {
            job.id: series(index) for index, job in enumerate(sorted(detail.jobs, key=lambda job: job.key))
        }
        for wordy in (True, False):
            tiles = {
                place: [self._tile(detail, core, inks, wordy) for core in cores.values()]
                for place, cores in sorted(domains.items())
            }
            everything = [tile for group in tiles.values() for tile in group]
            sizes = [max(map(length, parts)) for parts in zip(*everything, strict=True)]
            across = max(1, (width + 2) // (sum(sizes) + len(sizes) + 1))
            lines: list[Line] = []
            for (socket, numa), group in tiles.items():
                memory = detail.hardware.numa_memory.get(numa)
                about = listed(count_of(len(group), "core"), memory and words.size(memory))
                lines.append(((f"Socket {socket} · NUMA {numa}", "bold"), (f"  {about}", "dim")))
                even = [joined(map(fit, tile, sizes, strict=True), (" ", "")) for tile in group]
                lines += [joined(even[at : at + across], ("  ", "")) for at in range(0, len(even), across)]
            if len(lines) <= self.inner.height:
                break
        self._wordy = wordy
        return lines

    def _tile(self, detail: NodeDetail, core: list[Cpu], inks: dict[str, str], wordy: bool) -> list[Line]:
        numbers = format_cpu_list(cpu.cpu for cpu in core)
        holder, roles = self._holder(detail, core, inks)
        if not wordy:
            return [
                ((numbers, "dim"),),
                tuple(self._load(detail, cpu) for cpu in core),
                ((holder[:14], roles),),
            ]
        loads = [detail.loads[cpu.cpu] for cpu in core if cpu.cpu in detail.loads]
        busy = sum(loads) / len(loads) if loads else None
        name = next((f"job {job.id} {clean(job.name)}" for job in detail.jobs if job.id == holder), holder)
        return [((f"CPU {numbers}", "dim"),), gauge(busy, 11, heat(busy or 0), False), ((name[:22], roles),)]

    @staticmethod
    def _load(detail: NodeDetail, cpu: Cpu) -> Span:
        load = detail.loads.get(cpu.cpu)
        return ("·", "dim") if load is None else (level(load), f"{heat(load)} band")

    @staticmethod
    def _holder(detail: NodeDetail, core: list[Cpu], inks: dict[str, str]) -> Span:
        jobs = list(dict.fromkeys(job for cpu in core for job in detail.holders.get(cpu.cpu, ())))
        if jobs:
            return ",".join(jobs[:3]) + f"+{len(jobs) - 3}" * (len(jobs) > 3), f"{inks.get(jobs[0], '')} bold"
        out = any(cpu.cpu in verdict.cpus for cpu in core for verdict in detail.verdicts)
        return ("out", "bad") if out else ("free", "dim")

    def footnote(self) -> Line:
        return () if self._wordy else (("each core: its CPUs, their load, its job", "dim"),)


class ChecksPane(TextPane):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Checks")
        self.health: NodeHealth | None = None

    def nothing(self) -> list[str]:
        return (
            ["Not checked yet.", self.desk.hint("node-check", "checks it")]
            if self.health
            else super().nothing()
        )

    def text(self, width: int) -> list[Line]:
        results = self.health.checks.results if self.health and self.health.checks else []
        longest = min(20, max((len(result.name) for result in results), default=0))
        lines = []
        for result in sorted(results, key=lambda result: list(CHECK_SIGNS).index(result.status)):
            sign, roles = CHECK_SIGNS[result.status]
            head = ((f"{sign} {result.name:<{longest}}  ", roles),)
            lines += hanging(head, result.message, "dim" if result.status == "ok" else "", width)
        return lines

    def position(self) -> Line:
        checks = self.health and self.health.checks
        return ((f"at {words.moment(checks.time)}", "dim"),) if checks else ()


class HealingPane(TextPane):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk, "Healing")
        self.health: NodeHealth | None = None

    def nothing(self) -> list[str]:
        hints = self.desk.hints(("node-heal", "heals it"), ("node-heal-plan", "shows the steps"))
        return ["No healing runs.", hints] if self.health else super().nothing()

    def text(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for run in self.health.runs if self.health else ():
            result = {
                True: ("✓ healed", "good"),
                False: ("✗ not healed", "bad"),
                None: ("◔ healing", "accent"),
            }
            took = f", {words.duration(run.ended - run.started)}" if run.ended else ""
            lines.append((result[run.healed], (f"  {words.moment(run.started)} by {run.actor}{took}", "dim")))
            for note in map(heal_note, run.lines[-200:]):
                lines += hanging((("  ", ""),), note.text, note.roles, width)
        return lines
