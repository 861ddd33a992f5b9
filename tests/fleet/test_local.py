"""The fleet's promises to the rest of the server, against real local agents."""

import asyncio
import os
import signal

import pytest

from backend.agent.procfs import is_running
from backend.fleet.fleet import AgentRefusal, AgentTimeout, Unreachable
from backend.model.errors import CorralError
from tests.fleet.harness import NotingFleet
from tests.fleet.parts import other_version
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return other_version(tmp_path_factory.mktemp("puppet"))


@pytest.fixture
def fleet(tmp_path, puppet):
    return NotingFleet(tmp_path, ["a"], package=puppet)


async def test_calls_fail_in_ways_that_can_be_told_apart(fleet):
    async with fleet.running():
        with pytest.raises(AgentRefusal, match="no room") as refusal:
            await fleet.call("a", "refuse")
        assert refusal.value.event == "CPUSET_ERROR"
        with pytest.raises(AgentRefusal, match="cannot be read"):
            await fleet.call("a", "seen", type=int)
        with pytest.raises(AgentTimeout):
            await fleet.call("a", "echo", timeout=0.1)
        with pytest.raises(Unreachable) as unknown:
            await fleet.call("b", "seen")
        assert not unknown.value.sent
        with pytest.raises(Unreachable) as cut:
            await fleet.call("a", "run", {"command": "kill -9 $PPID"})
        assert cut.value.sent


async def test_a_stream_takes_inputs_and_is_cancelled_when_left(fleet):
    async def inputs(*values):
        for value in values:
            yield value

    async def cancelled():
        return (await fleet.call("a", "seen"))["cancelled"] == 1

    async with fleet.running():
        stream = fleet.stream("a", "echo", inputs=inputs("one", "two", None))
        assert [chunk async for chunk in stream] == ["one", "two"] and stream.result == "over"
        async for _ in fleet.stream("a", "echo", inputs=inputs("one")):
            break
        await eventually(cancelled)


async def test_a_long_output_arrives_whole(fleet):
    async with fleet.running():
        assert (await fleet.shell("a", "seq 500000")).split() == [str(n) for n in range(1, 500001)]


async def test_a_killed_agent_is_restarted(fleet):
    async with fleet.running():
        await fleet.all_connected()
        os.kill(old := fleet.agent_pids["a"], signal.SIGKILL)
        await eventually(lambda: len(fleet.greetings) == 2)
        assert fleet.agent_pids["a"] != old


async def test_agents_outlive_the_server_until_they_are_stopped(fleet, tmp_path, puppet):
    async with fleet.running(stop_agents=False):
        await fleet.all_connected()
        pids = fleet.agent_pids
    async with NotingFleet(tmp_path, ["a"], package=puppet, cluster_id=fleet.cluster_id).running() as second:
        await second.all_connected()
        assert second.agent_pids == pids
        assert await second.stop_agents() == {}
    await eventually(lambda: not is_running(pids["a"]))
    assert not [path for path in tmp_path.rglob("*") if fleet.cluster_id in path.name]
    assert not fleet.losses and not second.losses


async def test_reports_wait_for_listeners_and_come_in_order_once(fleet):
    stored, failures, greeted = [], iter([True, True]), asyncio.Event()

    async def slow_greeting(node, answer):
        if not greeted.is_set():
            await fleet.call(node, "report", {"bodies": [0]})
            greeted.set()
            raise CorralError("the database is away")
        stored.append("greeted")

    async def store(node, report):
        if report.body == 5 and next(failures, False):
            raise CorralError("the database is away")
        stored.append(report.body)

    fleet.on_connect(slow_greeting)
    fleet.on_report("note", int, store)
    async with fleet.running():
        await greeted.wait()
        await fleet.call("a", "report", {"bodies": [*range(1, 100), "unreadable", *range(100, 300)]})
        await eventually(lambda: 5 in stored)
        os.kill(fleet.agent_pids["a"], signal.SIGKILL)
        await eventually(lambda: 299 in stored)
    assert stored[0] == "greeted"
    assert [body for body in stored if body != "greeted"] == list(range(300))


async def test_a_bad_push_or_listener_costs_only_that_push(fleet):
    heard = []
    fleet.on_push("note", int, lambda node, body: heard.append(10 // body))
    async with fleet.running():
        await fleet.call("a", "push", {"bodies": [1, "text", 0, 2]})
        assert heard == [10, 5] and not fleet.losses


async def test_settings_are_sent_again_and_a_refusal_is_the_nodes_error(fleet):
    settings = {"a": "bad"}
    fleet.provide("puppet", settings.get)
    async with fleet.running():
        assert await fleet.failure("a") == "these settings will not do"
        settings["a"] = "first"
        await eventually(lambda: fleet.greetings)
        settings["a"] = "second"
        await fleet.greet_again()
        assert [answer["puppet"] for _, answer in fleet.greetings] == ["first", "second"]
        assert len(fleet.losses) == 1 and fleet.clock_offset("a") == 0


async def test_an_agent_that_refuses_its_settings_can_still_be_stopped(fleet, tmp_path):
    fleet.provide("puppet", lambda node: "bad")
    async with fleet.running(stop_agents=False):
        await fleet.failure("a")
        assert await fleet.stop_agents() == {}
    assert not list(tmp_path.rglob("agent.lock"))


async def test_a_step_of_the_nodes_clock_is_measured_at_once(fleet):
    async with fleet.running():
        await fleet.call("a", "step_clock", {"seconds": -3600})
        await eventually(lambda: -3601 < fleet.clock_offset("a") < -3590)
        assert not fleet.losses
