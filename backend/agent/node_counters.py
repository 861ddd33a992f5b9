"""What the whole node uses."""

from __future__ import annotations

from .procfs import KeptFile, number_after
from .samples import LOADS, OFFLINE

_MOST_INTERFACES = 32
_PASSING_INTERFACES = (b"lo:", b"veth")


class NodeCounters:
    def __init__(self, proc: str = "/proc") -> None:
        self._stat, self._meminfo, self._net = (
            KeptFile(f"{proc}/{name}") for name in ("stat", "meminfo", "net/dev")
        )
        self._cpus: dict[bytes, tuple[int, int]] = {}
        self._traffic: dict[bytes, tuple[int, int]] = {}
        self._forks: int | None = None

    def cpu(self, elapsed: float) -> tuple[float | None, str, float | None]:
        """Cores in use, each CPU's load, and forks a second, since the last call."""
        stat = self._stat.read() or b""
        before, self._cpus = self._cpus, {}
        loads, cores = "", None
        for line in stat[: stat.find(b"\nintr")].split(b"\n")[1:]:
            name, user, nice, system, idle, iowait, irq, softirq, rest = line.split(None, 8)
            busy = int(user) + int(nice) + int(system) + int(irq) + int(softirq)
            total = busy + int(idle) + int(iowait) + int(rest.split(None, 1)[0])  # with stolen time
            self._cpus[name] = busy, total
            was = before.get(name)
            if was and total > was[1] and busy >= was[0]:
                load = min(1.0, (busy - was[0]) / (total - was[1]))
                cores = (cores or 0) + load
                loads = loads.ljust(int(name[3:]), OFFLINE) + LOADS[round(load * 50)]
        forks, self._forks = self._forks, number_after(stat, b"\nprocesses ")
        return cores, loads, rate(forks, self._forks, elapsed)

    def memory(self) -> tuple[int, int, int, int]:
        """The total, anonymous and shared memory, cache, and swap in use."""
        text = self._meminfo.read() or b""
        total, buffers, cached, swap, swap_free, anonymous, shared = [
            (number_after(text, key) or 0) << 10
            for key in (
                b"MemTotal:",
                b"\nBuffers:",
                b"\nCached:",
                b"\nSwapTotal:",
                b"\nSwapFree:",
                b"\nAnonPages:",
                b"\nShmem:",
            )
        ]
        return total, anonymous + shared, max(0, buffers + cached - shared), swap - swap_free

    def network(self, elapsed: float) -> dict[str, float]:
        """Bytes a second since the last call, of each interface that has ever carried any."""
        before, self._traffic = self._traffic, {}
        rates = {}
        for line in (self._net.read() or b"").splitlines()[2:]:
            line = line.lstrip()
            if line.startswith(_PASSING_INTERFACES) or len(self._traffic) == _MOST_INTERFACES:
                continue
            name, _, rest = line.partition(b":")
            fields = rest.split(None, 9)
            received, sent = int(fields[0]), int(fields[8])
            if received or sent:
                self._traffic[name] = received, sent
                was = before.get(name)
                if was and received >= was[0] and sent >= was[1]:
                    interface = name.decode(errors="replace")
                    rates[f"net.{interface}.rx"] = (received - was[0]) / elapsed
                    rates[f"net.{interface}.tx"] = (sent - was[1]) / elapsed
        return rates


def rate(before: float | None, now: float | None, elapsed: float) -> float | None:
    """None where either count is missing, or the counter has gone backwards."""
    return None if before is None or now is None or now < before else (now - before) / elapsed
