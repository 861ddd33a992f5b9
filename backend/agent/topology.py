"""The machine's CPUs and NUMA nodes, from sysfs. Cores and sockets are numbered as lscpu numbers them."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

from .bootstrap import boot_id
from .procfs import read_meminfo
from .units import parse_cpu_list

_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
_FAR = 256  # beyond any distance that firmware can state


def read_hardware() -> dict[str, Any]:
    """The fields of the model's Hardware that do not depend on how jobs are contained."""
    return {
        "cpus": read_cpus(),
        "memory": read_meminfo(b"MemTotal:"),
        "numa_memory": read_numa_memory(),
        "agent_uid": os.geteuid(),
        "boot_id": boot_id(),
    }


def online_cpus(sysroot: str = "/") -> list[int]:
    folder = os.path.join(sysroot, _CPUS)
    return parse_cpu_list(_read(folder, "online")) or [
        cpu for cpu in _numbered(folder, "cpu") if _read(folder, f"cpu{cpu}/online") != "0"
    ]


def read_cpus(sysroot: str = "/") -> list[dict[str, Any]]:
    """Each online CPU with its core, socket, NUMA node, and the memory nodes that a job on it gets."""
    nodes = os.path.join(sysroot, _NODES)
    node_of = {cpu: node for node in _numbered(nodes, "node") for cpu in _cpus_of(nodes, node)}
    with_memory = _nodes_with_memory(sysroot)
    with_cpus = set(node_of.values())
    cores: dict[Hashable, int] = {}
    sockets: dict[Hashable, int] = {}
    cpus = []
    for cpu in online_cpus(sysroot):
        folder = os.path.join(sysroot, _CPUS, f"cpu{cpu}")
        topology = os.path.join(folder, "topology")
        # Siblings come first: ids repeat across sockets and dies, and some machines give -1 for all.
        socket = _read(topology, "package_cpus_list", "core_siblings_list", "core_siblings")
        socket = socket or _read(topology, "physical_package_id")
        siblings = _read(topology, "core_cpus_list", "thread_siblings_list", "thread_siblings")
        core = siblings or (socket, _read(topology, "core_id") or cpu)
        # An offline node has no folder, but its CPUs still link to it.
        numa = node_of[cpu] if cpu in node_of else min(_numbered(folder, "node"), default=0)
        cpus.append(
            {
                "cpu": cpu,
                "core": cores.setdefault(core, len(cores)),
                "socket": sockets.setdefault(socket, len(sockets)),
                "numa": numa,
                "mems": [numa] if numa in with_memory else _nearest(nodes, numa, with_memory, with_cpus),
            }
        )
    return cpus


def read_numa_memory(sysroot: str = "/") -> dict[int, int]:
    """Bytes in each NUMA node that has any; nothing on a kernel without NUMA."""
    nodes = os.path.join(sysroot, _NODES)
    sizes = {}
    for node in _numbered(nodes, "node"):
        words = _read(nodes, f"node{node}/meminfo").split()
        if "MemTotal:" in words:
            sizes[node] = int(words[words.index("MemTotal:") + 1]) * 1024
    return {node: size for node, size in sizes.items() if size}


def _nodes_with_memory(sysroot: str) -> list[int]:
    nodes = os.path.join(sysroot, _NODES)
    return (
        list(read_numa_memory(sysroot))
        or parse_cpu_list(_read(nodes, "has_memory"))
        or _numbered(nodes, "node")
        or [0]
    )


def _nearest(nodes: str, node: int, with_memory: list[int], with_cpus: set[int]) -> list[int]:
    distances = dict(zip(_numbered(nodes, "node"), map(int, _read(nodes, f"node{node}/distance").split())))
    # Memory without CPUs is a GPU's or a slow tier's, so it loses a tie.
    cost = {other: (distances.get(other, _FAR), other not in with_cpus) for other in with_memory}
    return [other for other in with_memory if cost[other] == min(cost.values())]


def _cpus_of(nodes: str, node: int) -> list[int]:
    mask = int(_read(nodes, f"node{node}/cpumap").replace(",", "") or "0", 16)
    listed = parse_cpu_list(_read(nodes, f"node{node}/cpulist"))
    return listed or [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1]


def _numbered(folder: str, prefix: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    suffixes = (name[len(prefix) :] for name in names if name.startswith(prefix))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdigit())


def _read(folder: str, *names: str) -> str:
    """The first of these files that can be read, or nothing."""
    for name in names:
        try:
            with open(os.path.join(folder, name)) as file:
                return file.read().strip("\0\n ")
        except OSError:
            continue
    return ""
