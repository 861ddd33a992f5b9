import os

from backend.agent.topology import read_cpus, read_numa_memory


def machine(root, online, cpus, nodes=None):
    """`cpus` and `nodes` give each one's files."""
    files = {"cpu/online": online}
    files |= {f"cpu/cpu{n}/topology/{name}": text for n, own in cpus.items() for name, text in own.items()}
    files |= {f"node/node{n}/{name}": text for n, own in (nodes or {}).items() for name, text in own.items()}
    for name, text in files.items():
        path = root / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return str(root)


def node(cpus, kilobytes, **more):
    return {"cpulist": cpus, "meminfo": f"\nNode 0 MemTotal:   {kilobytes} kB\nNode 0 MemFree: 0 kB", **more}


def column(root, name):
    return [cpu[name] for cpu in read_cpus(root)]


def test_an_offline_cpu_is_left_out(tmp_path):
    root = machine(tmp_path, "0-1,3", {n: {"thread_siblings_list": n} for n in (0, 1, 3)})
    (tmp_path / "sys/devices/system/cpu/cpu2").mkdir()
    assert (column(root, "cpu"), column(root, "core")) == ([0, 1, 3], [0, 1, 2])


def test_core_ids_that_repeat_across_sockets_are_different_cores(tmp_path):
    ids = {n: {"core_id": n % 2, "physical_package_id": n % 4 // 2} for n in range(8)}
    siblings = {n: {**own, "thread_siblings_list": f"{n % 4},{n % 4 + 4}"} for n, own in ids.items()}
    for name, cpus in (("ids", ids), ("siblings", siblings)):
        root = machine(tmp_path / name, "0-7", cpus, {0: node("0-7", 8)})
        assert column(root, "core") == [0, 1, 2, 3] * 2
        assert column(root, "socket") == [0, 0, 1, 1] * 2
        assert column(root, "mems") == [[0]] * 8


def test_cpus_without_memory_take_it_from_a_node_with_cpus(tmp_path):
    root = machine(tmp_path, "0-1", {}, {0: node("0", 0), 1: node("1", 8), 2: node("", 4)})
    assert (column(root, "numa"), column(root, "mems")) == ([0, 1], [[1], [1]])
    assert read_numa_memory(root) == {1: 8192, 2: 4096}


def test_distances_follow_sparse_node_ids(tmp_path):
    nodes = {0: node("0", 0, distance="10 32 12"), 8: node("1", 8), 45: node("2", 8)}
    assert column(machine(tmp_path, "0-2", {}, nodes), "mems") == [[45], [8], [45]]


def test_a_cpu_of_an_offline_node_gets_online_memory(tmp_path):
    root = machine(tmp_path, "4-5", {4: {"core_id": 0}, 5: {"core_id": 1}}, {1: node("1,3,5", 8)})
    (tmp_path / "sys/devices/system/cpu/cpu4/node0").symlink_to("../../node/node0")
    assert (column(root, "numa"), column(root, "mems")) == ([0, 1], [[1], [1]])


def test_without_numa_or_package_ids(tmp_path):
    cpus = {n: {"physical_package_id": -1, "core_siblings_list": ("0-1", "2")[n // 2]} for n in range(3)}
    root = machine(tmp_path, "0-2", cpus)
    assert (column(root, "socket"), column(root, "mems"), read_numa_memory(root)) == (
        [0, 0, 1],
        [[0]] * 3,
        {},
    )


def test_this_machine():
    assert os.sched_getaffinity(0) <= set(column("/", "cpu"))
