"""The console on a real server with real jobs."""

import asyncio
import os
import random
import re
import signal
import sys
from contextlib import suppress

import pytest
from textual import events
from textual.geometry import Size

from backend.api.aclient import AsyncClient
from backend.api.jobs import ActOnJobs, JobAction, ListJobs, Submit
from backend.model.errors import CorralError
from backend.model.jobs import Launch
from console.actions import ACTIONS
from console.desk import Desk
from tests.console.crowd import add_held_jobs
from tests.support.console import open_console
from tests.support.corral import Corral

HOG = "import time; held = b'x' * (%d << 20); time.sleep(600)"


@pytest.fixture(scope="module")
def cluster():
    with Corral() as corral:
        corral.configure(
            f"""
            [cluster]
            jobs_per_cpu = 32
            [[health.checks]]
            name = "scratch"
            nodes = "local1"
            command = "test ! -e {corral.work}/broken || {{ echo scratch is gone; exit 1; }}"
            [[healing.steps]]
            name = "remount"
            on = "node"
            command = "echo remounting; rm {corral.work}/broken"
            """
        )
        yield corral.up("--local-nodes", "2")


def row(*cells):
    return re.compile(".*".join(map(re.escape, cells)))


async def only(console, text, *cells):
    """Filters the active table down to one row."""
    await console.press("/", "ctrl+u")
    await console.type(text)
    await console.press("enter")
    await console.see(f"  1  /{text}", row(*cells))
    await console.see_selection()


async def test_finding_the_job_that_eats_a_nodes_memory_and_suspending_it(cluster):
    small = cluster.start("--name", "modest", "--on", "local2", "--", sys.executable, "-c", HOG % 1)
    large = cluster.start("--name", "greedy", "--on", "local2", "--", sys.executable, "-c", HOG % 60)
    async with open_console(cluster.home, (80, 24)) as console:
        await console.press("3")
        await console.see("local2")
        await console.press("j")
        await console.see_selection()
        await console.press("enter")
        await console.see("Node local2", re.compile(r"greedy.* [67]\d(\.\d)? MiB.*\n.*modest"))
        await console.press("g", "s")
        await console.see(row("greedy", "‖ Suspended"), f"✓ Suspend job {large}")
    assert (cluster.job(large)["state"], cluster.job(small)["state"]) == ("Suspended", "Running")
    cluster.cli("kill", small, large)


async def test_seeing_why_a_job_died(cluster):
    job = cluster.run(
        "--name", "doomed", "--mem", "24M", "--", sys.executable, "-uc", f"print('starting'); {HOG % 80}"
    )
    cluster.wait(job)
    async with open_console(cluster.home, (80, 24)) as console:
        await console.press("a")
        await only(console, "doomed", "doomed", "✗ Error")
        await console.press("enter")
        await console.see(f"Job {job}", re.compile("Why .*24 MiB"), "status 137 (SIGKILL)", "starting")


async def test_finding_why_a_node_is_out_healing_it_and_returning_it_to_service(cluster):
    (cluster.work / "broken").touch()
    cluster.cli("node", "check", "local1", status=1)
    cluster.cli("node", "drain", "local1", "--reason", "looking into it")
    async with open_console(cluster.home, (100, 30)) as console:
        await console.see(re.compile("suspected.*go there"))
        await console.press("!")
        await console.see("Out of service", row("local1", "? Suspected"))
        await console.see_selection()
        await console.press("enter")
        await console.see(re.compile("Why .*scratch is gone"), "H heals it")
        await console.press("D")
        await console.see(row("Results", "Dry run"), "remount")
        assert (cluster.work / "broken").exists()
        await console.press("H", "y")
        await console.see("remounting", row("Heal local1", "1 done"))
        await console.press("escape")
        await console.see("u undrains it")
        await console.press("u")
        await console.see("Node local1  ● Alive ─")
        await console.click("Timeline")
        await console.press("z")
        await console.see("looking into it", "scratch is gone", without=["runs on"])
        await console.press("3")
        await console.see("local2", without=["/suspected"])
    assert (cluster.node("local1")["state"], cluster.node("local1")["drained"]) == ("Alive", False)


async def test_running_changing_entering_and_signalling_a_job(cluster, monkeypatch):
    monkeypatch.chdir(cluster.work)
    async with open_console(cluster.home, (160, 50)) as console:
        await console.press("R")
        await console.type("trap 'echo got it' USR1; echo ready; while :; do sleep 0.1; done")
        await console.press("tab", *"typed", "enter")
        await only(console, "typed", "typed", "● Running")
        await console.press("enter")
        await console.see("│ ready", row("S", "└ sleep"))
        await console.press("e", *"200M", "enter")
        await console.see("limit 200 MiB")
        await console.press("K", *"usr1", "enter", "y")
        await console.see("│ got it")
        await console.press("X")
        await console.type("echo $((6 * 7)); exit 3")
        await console.press("enter")
        await console.see(".0  42", ".0  exit 3")
        await console.press("X", *"yes", "enter")
        await console.see("stopped after 256 KiB of output")
        await console.press("escape", "x", "y")
        await console.see("✗ Error")


async def test_holding_and_releasing_a_waiting_job(cluster):
    cluster.cli("queue", "stop", "default")
    job = cluster.run("--name", "patient", "--", "sleep", "600")
    async with open_console(cluster.home) as console:
        await only(console, "patient", "patient", "○ Waiting")
        await console.press("w")
        await console.see(row("patient", "◇ Hold"))
        await asyncio.to_thread(cluster.cli, "queue", "start", "default")
        assert cluster.job(job)["state"] == "Hold"
        await console.press("r")
        await console.see(row("patient", "● Running"))
    cluster.cli("kill", job)


async def test_posting_an_event_asks_first_and_its_rule_takes_the_node_out(cluster):
    async with open_console(cluster.home, (160, 50)) as console:
        await console.press("6", "ctrl+e", *"prologue_error", "tab", "tab", *"local2", "tab", *"fan", "enter")
        await console.see("may end its job", row("│   local2"))
        assert cluster.node("local2")["state"] == "Alive"
        await console.press("y")
        await console.see(row("PROLOGUE_ERROR", "local2", "fan"), "local2 suspected")
    cluster.cli("node", "state", "local2", "alive")


async def test_node_and_queue_actions(cluster):
    async with open_console(cluster.home, (160, 50)) as console:
        await console.press("3")
        await console.see("local2")
        await console.press("*")
        await console.see("2 marked")
        await console.press("C", *"expr", "space", "6", "space", "+", "space", "1", "enter")
        await console.see("local[1-2]", "expr 6 + 1")
        await console.press("y")
        await console.see("local1  7", "local2  7", "2 done")
        await console.press("escape", "G", "E", *"absent", "tab", *"rack", "enter", "y")
        await console.see(row("local2", "○ Absent", "rack"))
        await console.press("U")
        await console.see("Return local2 to service?", "Absent: rack")
        await console.press("y")
        await console.see(row("local2", "● Alive"))
        await console.press("5")
        await console.see("● Started")
        await console.press("s", "y")
        await console.see("■ Stopped")
        await console.press("r")
        await console.see("● Started")


async def test_a_half_typed_filter_is_explained_and_keeps_the_rows(cluster):
    job = cluster.run("--name", "kept", "--hold", "--", "true")
    async with open_console(cluster.home) as console:
        await only(console, "kept", "kept", "◇ Hold")
        await console.press("/", *"mem>", "4", "x")
        await console.see(re.compile("╰─ .*4x"), row("kept", "◇ Hold"))
        await console.press("escape")
        await console.see_selection()
        await console.press("x", "y")
        await console.see("No job matches kept")
    assert cluster.job(job)["state"] == "Error"


async def test_a_huge_log_opens_at_its_end_and_is_browsed_searched_and_followed(cluster):
    path = cluster.work / "huge.out"
    job = cluster.start("--name", "huge", "--output", path, "--", "sleep", "600")
    with path.open("r+b") as log:
        log.write(b"".join(b"early line %d\n" % number for number in range(20_000)))
        log.seek(2 << 30)
        log.write(b"\na Needle here\n" + b"".join(b"late line %d\n" % number for number in range(20_000)))
        log.write(b"ok \xe2\x96 x\r50%\x1b[2J\n")
    async with open_console(cluster.home, (80, 24)) as console:
        await only(console, "huge", "huge")
        await console.press("L")
        await console.see("late line 19999", "50%\ufffd x", "end of 2 GiB")
        await console.press("k")
        await console.see("late line 19999", without=["50%\ufffd x"])
        await console.press("f", "/", *"needle", "enter")
        await console.see("a Needle here", "late line 0")
        await console.press("g")
        await console.see("early line 0 ")
        for page in range(1, 4):  # on past the stretch that was read first
            await console.press(*["pagedown"] * 100)
            await console.see(f"early line {page * 1700} ")
        await console.press("G")
        with path.open("ab") as log:
            log.write(b"just written\n")
        await console.see("just written")
        path.write_bytes(b"begun again\n")
        await console.see("begun again", without=["late line"])
    cluster.cli("kill", job)


async def test_the_console_greys_out_without_its_server_and_comes_back(cluster, monkeypatch):
    def inks():
        return {part.style.color for strip in console.strips() for part in strip if "Running" in part.text}

    job = cluster.start("--name", "steady", "--", "sleep", "600")
    async with open_console(cluster.home) as console:
        await only(console, "steady", "steady", "● Running")
        live = inks()
        await asyncio.to_thread(cluster.down)
        await console.see("Server away", "steady")
        assert not inks() & live
        await console.press("s")
        await console.see("Not while the server is away")
        await asyncio.to_thread(cluster.up)
        await console.see(without=["Server away"])
        assert inks() == live

        server = cluster.json("status")["server_pid"]
        with monkeypatch.context() as patch:
            patch.setattr("console.link.PATIENCE_SECONDS", 0.5)
            os.kill(server, signal.SIGSTOP)
            try:
                await console.see("Server away, reconnecting: it does not answer")
            finally:
                os.kill(server, signal.SIGCONT)
        await asyncio.to_thread(cluster.cli, "suspend", job)
        await console.see(row("steady", "‖ Suspended"), without=["Server away"])
    cluster.cli("kill", job)


async def test_fifty_thousand_jobs_are_scrolled_sorted_and_filtered(corral):
    corral.up()
    await asyncio.to_thread(add_held_jobs, corral, 50_000)
    async with open_console(corral.home) as console:
        await console.see("Jobs  50,000")
        await console.press("G")
        await console.see("held50000", "50,000/50,000")
        await console.press(*["pageup"] * 50)
        await console.see(re.compile(r"held49[34]\d\d"), without=["│  …"])
        await console.press("i")
        await console.see("held50000", "1/50,000")
        await only(console, "name:held31337", "held31337")
        assert len(console.app.cluster.jobs.rows) < 200


async def churn(home, folder, chance):
    client = await AsyncClient.connect(home)
    names = ["run[/", "x[b", "模拟 " * 30, "'; --", "plain"]
    try:
        while True:
            script = f"seq 300; printf '\\377\\033[2J\\r'; sleep {chance.choice([0, 0.3, 2, 20])}".encode()
            launch = Launch(
                command=[b"sh", b"-c", script], directory=str(folder), environment=[b"PATH=/usr/bin:/bin"]
            )
            with suppress(CorralError):
                await client.call(
                    Submit(launch=launch, name=chance.choice(names), hold=chance.random() < 0.2)
                )
                jobs = [job.id async for page in client.stream(ListJobs()) for job in page]
                verb = "kill" if len(jobs) > 20 else chance.choice(["kill", "suspend", "resume"])
                await client.call(ActOnJobs(action=JobAction(verb=verb), ids=[chance.choice(jobs or ["1"])]))
            await asyncio.sleep(0.1)
    finally:
        client.close()


@pytest.mark.parametrize(
    ("seed", "steps"), [(1, 2000), *(pytest.param(n, 6000, marks=pytest.mark.lab) for n in (2, 3))]
)
async def test_random_keys_clicks_and_resizes_during_churn_never_crash(corral, monkeypatch, seed, steps):
    corral.configure("[cluster]\njobs_per_cpu = 8\n")
    corral.up("--local-nodes", "2")
    monkeypatch.chdir(corral.work)
    chance = random.Random(seed)
    # What is typed at random must never reach a shell, so the forms that take a command stay shut.
    shut = {"run", "job-exec", "node-exec", "quit"}
    monkeypatch.setattr(Desk, "refusal", lambda desk, action: "shut" if action.id in shut else None)
    keys = [key for action in ACTIONS.values() for key in action.keys.split()]
    keys += [*"y[]\\'\"(%模", "backspace", "delete", "ctrl+w"] + ["enter", "escape", "escape", "tab", "j"] * 4
    churning = asyncio.create_task(churn(corral.home, corral.work, random.Random(seed)))
    seen = set()
    async with open_console(corral.home) as console:
        app = console.app
        for _ in range(steps):
            draw = chance.random()
            if draw < 0.02:
                size = Size(chance.choice([1, 20, 80, 81, 133, 250]), chance.choice([1, 6, 24, 25, 40, 70]))
                app._driver._size = size
                app.post_message(events.Resize(size, size))
            elif draw < 0.08:
                kind = chance.choice([events.MouseDown, events.MouseScrollDown, events.MouseScrollUp])
                x, y = chance.randrange(app.size.width), chance.randrange(app.size.height)
                for event in (kind, events.MouseUp):
                    app.post_message(event(None, x, y, 0, 0, 1, False, False, False))
            else:
                await console.press(chance.choice(keys))
            seen.add(type(app.view).__name__)
            assert console.alive()
        assert not churning.done(), churning.exception()
        churning.cancel()
    assert seen == {"ClusterView", "JobView", "NodeView"}
    assert "Traceback" not in corral.log()
