"""Which of a node's CPUs, memory nodes and devices a job gets."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, combinations

from backend.model.nodes import Cpu, Device, Hardware

_MOST_DOMAINS_TO_SEARCH = 10


def _grouped(cpus: Iterable[Cpu], field: str) -> dict[int, list[Cpu]]:
    groups: dict[int, list[Cpu]] = defaultdict(list)
    for cpu in cpus:
        groups[getattr(cpu, field)].append(cpu)
    return groups


def pick_cpus(
    hardware: Hardware, free: Collection[int], count: int, mem: int, free_memory: Mapping[int, int]
) -> tuple[int, ...]:
    """`count` of the free CPUs, in the fewest NUMA nodes that hold them and `mem`, siblings together."""
    domains = _grouped((cpu for cpu in hardware.cpus if cpu.cpu in free), "numa")
    chosen = _fewest_domains(list(domains.values()), count, mem, free_memory)
    threads = {core: len(cpus) for core, cpus in _grouped(hardware.cpus, "core").items()}
    cores = [core for domain in chosen for core in _grouped(domain, "core").values()]
    whole = [core for core in cores if len(core) == threads[core[0].core]]
    broken = [core for core in cores if len(core) < threads[core[0].core]]
    picked: list[Cpu] = []
    spare = []
    for core in whole:
        if len(core) <= count - len(picked):
            picked += core
        else:
            spare.append(core)
    # The rest is less than a core: use one that is already broken before breaking another.
    missing = count - len(picked)
    leftovers = sorted(broken + spare, key=lambda core: len(core) < missing)
    picked += list(chain.from_iterable(leftovers))[:missing]
    return tuple(sorted(cpu.cpu for cpu in picked))


def _fewest_domains(
    domains: list[list[Cpu]], count: int, mem: int, free_memory: Mapping[int, int]
) -> Sequence[list[Cpu]]:
    def has_memory(group: Sequence[list[Cpu]]) -> bool:
        return (
            sum(free_memory.get(bank, 0) for bank in {b for domain in group for b in domain[0].mems}) >= mem
        )

    def size(group: Sequence[list[Cpu]]) -> int:
        return sum(map(len, group))

    largest_first = sorted(domains, key=len, reverse=True)
    fallback = None
    for number in range(1, len(domains) + 1):
        groups: Iterable[Sequence[list[Cpu]]] = [largest_first[:number]]
        if number == 1 or len(domains) <= _MOST_DOMAINS_TO_SEARCH:
            groups = combinations(domains, number)
        large_enough = [group for group in groups if size(group) >= count]
        # One socket before two, then the tightest fit, which leaves whole domains for larger jobs.
        large_enough.sort(key=lambda group: (len({domain[0].socket for domain in group}), size(group)))
        if best := next(filter(has_memory, large_enough), None):
            return best
        fallback = fallback or next(iter(large_enough), None)
    return fallback or domains


def pick_mems(
    hardware: Hardware, cpus: Collection[int], mem: int, free_memory: Mapping[int, int]
) -> tuple[int, ...]:
    """The memory nodes of these CPUs, and as many more as `mem` needs."""
    banks = {bank for cpu in hardware.cpus if cpu.cpu in cpus for bank in cpu.mems}
    beside_cpus = {bank for cpu in hardware.cpus for bank in cpu.mems}  # not a GPU's own memory, say
    for bank in sorted(free_memory.keys() - banks, key=lambda b: (b not in beside_cpus, -free_memory[b], b)):
        if sum(free_memory.get(taken, 0) for taken in banks) >= mem:
            break
        banks.add(bank)
    return tuple(sorted(banks))


def pick_devices(free: Sequence[Device], wanted: Iterable[str]) -> tuple[str, ...] | None:
    """Each wish is a name, a kind, or KIND:COUNT. None if they cannot all be met."""
    left = {device.name: device.kind for device in free}
    picked: list[str] = []
    for wish in sorted(wanted, key=lambda wish: wish not in left):
        kind, _, count = wish.partition(":")
        number = int(count or 1)
        names = [wish] if wish in left else [name for name in left if left[name] == kind][:number]
        if len(names) < number:
            return None
        picked += names
        left = {name: kind for name, kind in left.items() if name not in names}
    return tuple(picked)
