"""Placement on a large cluster, against the real ledger and scheduler. No node is contacted."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from backend.api.jobs import Submit
from backend.clusters.native import node_index
from backend.clusters.native.admission import Admission
from backend.clusters.native.node_control import follow_configuration
from backend.clusters.native.node_index import NodeIndex, Places
from backend.clusters.native.occupancy import SPARE_NODE_SETS, Occupancy
from backend.clusters.native.scheduler import Scheduler
from backend.config import schema
from backend.model.errors import CorralError
from backend.model.jobs import Ask, JobState
from backend.model.nodes import Drain
from backend.model.nodesets import fold, names_in
from tests.native.test_invariants import ADMIN, HARDWARE
from tests.support.driver import launch
from tests.support.ledgers import running_ledger
from tests.support.waiting import eventually

NODES = 10_000


@pytest.fixture
async def site(database):
    """Only the last node has a GPU, and the one before it is drained."""
    settings = schema.Settings(schema.Config(cluster=schema.Cluster(nodes=(f"n[1-{NODES}]",))))
    async with running_ledger(database) as ledger:

        def set_up(change):
            follow_configuration(change, ledger, settings.config)
            for node in list(change.nodes.values()):
                change.put_node(node, hardware=replace(HARDWARE, devices=()))
            change.put_node(change.node(f"n{NODES}"), hardware=HARDWARE)
            change.put_node(change.node(f"n{NODES - 1}"), drain=Drain(reason="fan", actor="root", since=0))

        await ledger.commit(set_up)
        occupancy = Occupancy(settings, ledger)
        links = SimpleNamespace(ready=lambda node: True, on_ready=lambda wake: None)
        admission = Admission(settings, ledger, occupancy)
        scheduler = Scheduler(settings, ledger, occupancy, links)

        async def place(*asks):
            """Submits them all, and returns the nodes that the last one gets."""
            for ask in asks:
                job = await admission.submit(ADMIN, Submit(launch=launch("true", "/"), ask=ask))
            scheduling = asyncio.create_task(scheduler.run())
            try:
                await eventually(lambda: ledger.jobs[job.key].state is JobState.LAUNCHING)
            finally:
                scheduling.cancel()
            return ledger.jobs[job.key].nodes

        yield place


async def test_jobs_that_wait_for_a_rare_device_hold_up_no_other(site):
    assert await site(*(Ask(devices=("gpu",), time=60 + n) for n in range(30)), Ask()) == ["n1"]


async def test_jobs_that_wait_for_a_drained_node_hold_up_no_other(site):
    assert await site(*(Ask(nodes=NODES, mem=(1 << 30) + n) for n in range(30)), Ask()) == ["n1"]


async def test_only_the_node_sets_of_unfinished_jobs_are_remembered_for_long(site, monkeypatch):
    read = []
    monkeypatch.setattr(node_index, "names_in", lambda text: read.append(text) or names_in(text))
    assert await site(Ask(on="n7")) == ["n7"]
    for number in [*range(100, 110 + SPARE_NODE_SETS), 100]:
        with pytest.raises(CorralError, match="can never run"):
            await site(Ask(on=f"n{number}", nodes=2))
    await site(Ask(on="n7"))
    assert (read.count("n7"), read.count("n100")) == (1, 2)


async def test_nodes_that_are_kept_for_a_large_job_are_not_searched_for_each_later_one(site):
    first_half = f"n[1-{NODES // 2}]"
    busy, large = Ask(cpus=4), Ask(on=first_half, nodes=NODES // 2)
    behind = (Ask(on=first_half, time=60 + n) for n in range(60))
    assert await site(busy, large, *behind, Ask()) == [f"n{NODES // 2 + 1}"]


sizes = st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 2))


@given(st.lists(st.none() | sizes, max_size=100), st.data())
def test_the_index_finds_what_a_walk_over_all_nodes_would(nodes, data):
    size_of = {f"n{number}": size for number, size in enumerate(nodes)}
    index = NodeIndex(Places(reversed(size_of)), size_of.get)
    names = st.integers(0, len(nodes)).map("n{}".format)
    for _ in range(5):
        cpus, mem, devices = data.draw(sizes)
        sets = data.draw(st.lists(st.frozensets(names, min_size=1), max_size=2))
        assert list(index.find(Ask(cpus=cpus, mem=mem, devices=("gpu",) * devices), map(fold, sets))) == [
            name
            for name, size in size_of.items()
            if size and size[0] >= cpus and size[1] >= mem and size[2] >= devices
            if all(name in each for each in sets)
        ]
        if (changed := data.draw(names)) in size_of:
            size_of[changed] = data.draw(st.none() | sizes)
            index.touch(changed)


def test_the_index_measures_only_the_nodes_that_have_changed():
    measured = []
    index = NodeIndex(Places(f"n{n}" for n in range(NODES)), lambda name: measured.append(name) or (1, 1, 0))
    assert next(index.find(Ask(), ())) == "n0"
    measured.clear()
    index.touch("n77")
    assert not any(any(index.find(Ask(mem=mem), ())) for mem in range(2, 200))
    assert measured == ["n77"]
