import pytest

from backend.api.nodes import ListNodes, ListQueues, NodeRow, ShowNode, WatchNodeMap, WatchNodes
from backend.api.server import Doctor, WatchSummary
from backend.config.schema import Config, Settings
from backend.model.errors import CorralError, UsageError
from backend.model.jobs import Ask, Control, JobState, Share
from backend.model.nodes import Drain, Node, NodeState, Source
from backend.server.diagnosis import Diagnosis
from backend.server.prometheus import Prometheus
from backend.server.routes import Call
from backend.server.views import flagged
from tests.support.stage import ANA, G, make_job, until


def names(rows):
    return [row.name for row in getattr(rows, "rows", rows)]


async def suspect(stage, *nodes):
    def decide(change):
        for node in nodes:
            change.give_verdict(node, Source.CHECKER, NodeState.SUSPECTED, f"scratch is stuck on {node}")

    await stage.ledger.commit(decide)


async def test_nodes_are_listed_in_natural_order(stage):
    assert names(await stage.listed(ListNodes())) == ["n1", "n2", "n10"]
    assert names(await stage.listed(ListNodes(nodes="N[2,10]"))) == ["n2", "n10"]
    with pytest.raises(CorralError, match="there is no node n3"):
        await stage.listed(ListNodes(nodes="n[2-3]"))


async def test_only_jobs_that_are_on_a_node_take_its_cpus(stage):
    reserved = make_job(3, JobState.WAITING, shares=(Share("n1", (5,)),))
    async with stage.stream(WatchNodes(filter="n[1]")) as windows:
        await until(windows)
        await stage.put(
            make_job(1), make_job(9), make_job(2, shares=(Share("n1"),), ask=Ask(cpus=3)), reserved
        )
        (row,) = (await until(windows)).rows
        assert (row.jobs, row.cpus_taken) == (3, 4)
        assert (await stage.first(ShowNode(name="n1"))).holders == {1: ["1", "9"]}
        await stage.put(make_job(1, JobState.ERROR), make_job(2, JobState.ERROR))
        (row,) = (await until(windows)).rows
        assert (row.jobs, row.cpus_taken) == (1, 1)


async def test_a_node_without_an_agent_shows_the_schedulers_figures(stage):
    await stage.ledger.commit(
        lambda change: change.put_node(Node(name="far", offered_cpus=4, offered_memory=G))
    )
    stage.fleet.cut.add("far")
    row = (await stage.first(ShowNode(name="far"))).row
    assert (row.cpus, row.mem_total, row.stale, row.link_error) == (4, G, True, "no route to host")


async def test_filter_sort_and_anchor(stage):
    await suspect(stage, "n2")
    stage.sample("n10", {7: (2, G)})
    stage.sample("n2", {8: (1, G)})
    for text, expected in {"SUSPECTED": ["n2"], "scratch stuck": ["n2"], "n1,n2 -alive": ["n2"]}.items():
        assert names(await stage.first(WatchNodes(filter=text))) == expected
    assert names(await stage.first(WatchNodes(sort="cpu"))) == ["n2", "n10", "n1"]
    window = await stage.first(WatchNodes(sort="cpu", descending=True, limit=1, anchor="n2"))
    assert (names(window), window.anchor_at, window.total) == (["n2"], 1, 3)
    for field in NodeRow.__struct_fields__:
        assert (await stage.first(WatchNodes(sort=field))).total == 3
    with pytest.raises(UsageError):
        await stage.first(WatchNodes(filter="n[1-"))


async def test_the_map_groups_failing_nodes_by_reason(stage):
    await suspect(stage, "n1", "n2")
    drain = Drain(reason="swap fan", actor="root", since=1)
    await stage.ledger.commit(lambda change: change.put_node(change.node("n10"), drain=drain))
    stage.sample("n1", {7: (2, 32 * G)})
    node_map = await stage.first(WatchNodeMap())
    assert [(cell.cpu, cell.mem) for cell in node_map.cells] == [(25, 50), (None, None), (None, None)]
    assert [(trouble.nodes, trouble.state, trouble.reason) for trouble in node_map.troubles] == [
        ("n[1-2]", "Suspected", "scratch is stuck on NODE"),
        ("n10", "Drained", "swap fan"),
    ]


async def test_the_summary_counts_and_says_what_needs_attention(stage):
    async with stage.stream(WatchSummary()) as summaries:
        quiet = await until(summaries)
        assert (quiet.jobs, quiet.alerts, quiet.cpus, quiet.cpu, quiet.banner) == ({}, [], 24, None, None)
        paused = make_job(2, JobState.SUSPENDED, control=Control(at_limit=True))
        await stage.put(make_job(1, ask=Ask(mem=G)), paused, make_job(3, JobState.WAITING))
        await suspect(stage, "n2")
        await stage.ledger.commit(lambda change: change.put_queue(change.queue("default"), started=False))
        stage.sample("n1", {1: (1, G - 1)})
        stage.cluster.stale = "Slurm does not answer"
        stage.tick()
        summary = await until(summaries)
        assert summary.jobs == {"Waiting": 1, "Running": 1, "Suspended": 1}
        assert (summary.nodes, summary.cpus_taken, summary.cpu) == ({"Alive": 2, "Suspected": 1}, 2, 1)
        assert summary.banner == "Slurm does not answer"
        assert [(alert.text, alert.filter) for alert in summary.alerts] == [
            ("n2 suspected", "suspected"),
            ("job 2 paused at the memory limit", "at-limit"),
            ("job 1 near the memory limit", "near-limit"),
            ("queue default stopped", ""),
        ]
        await stage.move(2, JobState.ERROR)
        assert len((await until(summaries)).alerts) == 3
    (queue,) = await stage.listed(ListQueues())
    assert (queue.started, queue.waiting, queue.running) == (False, 1, 1)


async def test_a_large_clusters_flags_are_all_counted(stage, monkeypatch):
    monkeypatch.setattr(flagged, "FEWEST", 3)
    await stage.put(*(make_job(key, control=Control(at_limit=True)) for key in range(1, 11)))
    await stage.first(WatchSummary(), where=lambda summary: summary.alerts[0].text.startswith("10 jobs"))


async def test_hidden_jobs_are_in_no_count(stage):
    await stage.put(make_job(1), make_job(2, user="bob", control=Control(at_limit=True)))
    stage.cluster.private = True
    assert (await stage.first(WatchSummary())).jobs == {"Running": 2}
    summary, detail = await stage.first(WatchSummary(), ANA), await stage.first(ShowNode(name="n1"), ANA)
    assert (summary.jobs, summary.alerts) == ({"Running": 1}, [])
    assert (detail.row.jobs, detail.holders, len(detail.jobs)) == (1, {1: ["1"]}, 1)
    assert (await stage.listed(ListNodes(), ANA))[0].jobs == 1
    assert (await stage.first(WatchNodes(), ANA)).rows[0].jobs == 1
    assert (await stage.listed(ListQueues(), ANA))[0].running == 1


async def test_a_scheduler_may_hide_its_nodes_and_queues(stage, monkeypatch):
    monkeypatch.setattr(stage.cluster, "refusals", lambda caller: {"see-nodes": "no", "see-queues": "no"})
    for request in (ListNodes(), WatchNodes(), WatchNodeMap(), ShowNode(name="n1"), ListQueues()):
        with pytest.raises(CorralError, match=r"^no$"):
            await stage.first(request, ANA)
    assert (await stage.first(WatchSummary(), ANA)).nodes == {}


async def test_hidden_nodes_are_named_neither_by_the_doctor_nor_to_prometheus(stage, monkeypatch):
    async def told():
        findings = Diagnosis(stage.ledger, stage.fleet, stage.cluster).routes()[Doctor](Call(ANA), Doctor())
        metrics = await Prometheus(Settings(Config()), stage.ledger, stage.cluster, stage.telemetry).render()
        return [str([finding async for finding in findings]), metrics.decode()]

    await stage.add_nodes(["vault"])
    assert all("vault" in text for text in await told())
    monkeypatch.setattr(stage.cluster, "refusals", lambda caller: {"see-nodes": "no"})
    assert not any("vault" in text for text in await told())
