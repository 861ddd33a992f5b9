from hypothesis import given
from hypothesis import strategies as st

from backend.model.nodes import Cpu, Device, Hardware
from backend.model.placement import pick_cpus, pick_devices, pick_mems

GIB = 1 << 30
BANKS = dict.fromkeys((0, 2, 5, 7), 8 * GIB)  # sparse ids
# Four NUMA nodes of four cores; a core's threads are N and N+16.
MACHINE = Hardware(
    cpus=tuple(Cpu(n, n % 16, n % 16 // 8, bank := list(BANKS)[n % 16 // 4], (bank,)) for n in range(32)),
    memory=32 * GIB,
    numa_memory=BANKS,
)
ALL = set(range(32))


def domains(cpus):
    return {MACHINE.cpus[cpu].numa for cpu in cpus}


def test_siblings_stay_together():
    assert pick_cpus(MACHINE, ALL, 4, 0, BANKS) == (0, 1, 16, 17)


def test_a_single_cpu_fills_a_broken_core_and_a_pair_leaves_it():
    assert pick_cpus(MACHINE, ALL - {0}, 1, 0, BANKS) == (16,)
    assert pick_cpus(MACHINE, ALL - {0}, 2, 0, BANKS) == (1, 17)


def test_a_job_goes_where_its_memory_is_free():
    cpus = pick_cpus(MACHINE, ALL, 2, 6 * GIB, BANKS | {0: GIB, 2: GIB})
    assert domains(cpus) == {5}


def test_memory_nodes_are_added_only_as_memory_needs_them():
    assert pick_mems(MACHINE, [4], 8 * GIB, BANKS) == (2,)
    assert pick_mems(MACHINE, [4], 9 * GIB, BANKS | {250: 64 * GIB}) == (0, 2)


@given(st.sets(st.sampled_from(sorted(ALL)), min_size=1), st.data())
def test_the_cpus_are_free_and_in_the_fewest_numa_nodes(free, data):
    count = data.draw(st.integers(1, len(free)))
    cpus = pick_cpus(MACHINE, free, count, 0, BANKS)
    assert len(set(cpus)) == count and set(cpus) <= free
    sizes = sorted((sum(domains([cpu]) == {bank} for cpu in free) for bank in BANKS), reverse=True)
    assert sum(sizes[: len(domains(cpus)) - 1]) < count


def test_devices_by_name_kind_and_count():
    free = [Device("gpu0", "gpu"), Device("gpu1", "gpu"), Device("card", "fpga")]
    assert pick_devices(free, ["gpu", "gpu0"]) == ("gpu0", "gpu1")
    assert pick_devices(free, ["gpu:2", "fpga"]) == ("gpu0", "gpu1", "card")
    assert pick_devices(free, ["gpu:3"]) is None
    assert pick_devices(free, ["gpu0", "gpu0"]) is None
