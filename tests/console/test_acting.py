"""What a key hits, and who gets which keys."""

import re

import pytest
from msgspec.structs import replace

from backend.api.jobs import ActOnJobs, JobAction
from backend.api.nodes import ActOnNodes, NodeAction
from backend.api.request import Outcome
from console.actions import ACTIONS, Keymap
from console.preferences import Preferences
from tests.console.fixed import JOBS, FixedServer, job
from tests.support.console import open_console
from tests.support.waiting import eventually


def without(*ids):
    return [row for row in JOBS if row.id not in ids]


@pytest.fixture
def server():
    return FixedServer()


async def test_the_cursor_stays_on_its_job_when_another_ends(server):
    async with open_console(server.connect) as console:
        await console.see("climate")
        await console.press("j")
        server.set_jobs(without("11"))
        await console.see("Jobs  4")
        await console.press("x")
        await console.see("Kill job 12?", "12  training  (ben, on n0001)")
        server.set_jobs(without("11", "12"))
        await console.see("Jobs  3")
        await console.press("y")
        assert await eventually(lambda: server.actions) == [
            ActOnJobs(action=JobAction(verb="kill"), ids=["12"])
        ]


async def test_nothing_is_hit_once_the_selected_job_has_gone(server):
    async with open_console(server.connect) as console:
        await console.see("climate")
        await console.press("j")
        server.set_jobs(without("12"))
        await console.see("job 12 has left this list")
        await console.press("s", "x", "y")
        await console.see("Nothing was done")
        await console.press("j", "s")
        assert [action.ids for action in await eventually(lambda: server.actions)] == [["13"]]


async def test_the_cursor_follows_its_job_far_out_of_the_window(server):
    crowd = [job(key, f"filler{key}", "ana") for key in range(100, 1100)]
    server.jobs = JOBS + crowd
    async with open_console(server.connect) as console:
        await console.see("climate")
        await console.press("o", *"name", "enter")
        await console.see("NAME↑", "filler100")
        await console.press("j")
        server.set_jobs(JOBS + [replace(row, name="zebra") if row.key == 100 else row for row in crowd])
        await console.see("zebra", "1,005/1,005")
        await console.press("x")
        await console.see("Kill job 100?")


async def test_marks_follow_their_jobs_and_even_a_mild_action_names_them(server):
    async with open_console(server.connect) as console:
        await console.see("climate")
        await console.press("j", "space", "space", "i")
        await console.see("ID↓", "2 marked")
        await console.press("s")
        await console.see("Suspend 2 jobs?", "12  training  (", "13  notebook  (")
        await console.press("enter", "n")
        await console.see("2 marked", without=["Suspend 2 jobs?"])
        assert not server.actions
        await console.press("s", "y")
        await console.see(without=["marked"])
        assert [action.ids for action in await eventually(lambda: server.actions)] == [["12", "13"]]


async def test_marking_all_keeps_to_the_filter_that_was_in_force(server):
    server.jobs = [job(key, f"j{key}", "ana", on=["n1" if key < 700 else "n2"], mem=1) for key in range(3000)]
    async with open_console(server.connect) as console:
        await console.press("/", *"node:n1", "enter")
        await console.see("Jobs  700")
        await console.press("*", "escape")
        await console.see("Jobs  3,000", " marked")
        assert sorted(console.app.cluster.jobs.marks) == list(range(700))


async def test_a_finished_row_is_never_acted_on_since_its_id_may_be_in_use_again(server):
    async with open_console(server.connect) as console:
        await console.press("a")
        await console.see("align")
        await console.press("x", "y")
        await console.see("job 16 ended already")
    assert not server.actions


async def test_an_array_says_how_many_tasks_it_stands_for(server):
    server.jobs = [replace(JOBS[4], id="70_[4-900%8]", array_size=897)]
    async with open_console(server.connect) as console:
        await console.see("70_[4-900%8]")
        await console.press("w")
        await console.see("Hold 897 jobs?", "897 tasks")


async def test_a_refusal_that_force_would_lift_asks_again(server):
    def answer(request, usual=server.answer):
        reply = usual(request)
        refused = isinstance(request, ActOnNodes) and not request.action.force
        return Outcome("n0001", False, "it would kill job 11", needs_force=True) if refused else reply

    server.answer = answer
    async with open_console(server.connect) as console:
        await console.press("3")
        await console.see("n0001")
        await console.press("E", *"dead", "enter", "y")
        await console.see("by force?", "n0001: it would kill job 11")
        await console.press("y")
        await eventually(lambda: len(server.actions) == 2)
        forced = NodeAction(verb="state", state="Dead", force=True)
        assert server.actions[1] == ActOnNodes(action=forced, nodes="n0001")


async def test_a_form_keeps_a_bad_value_and_says_what_is_wrong(server):
    async with open_console(server.connect) as console:
        await console.see("climate")
        await console.press("e", *"4000", "enter")
        await console.see("Memory: '4000' has no unit")
        await console.press("space", "m", "enter")
        assert (await eventually(lambda: server.actions))[0].action == JobAction(verb="set", mem=4000 << 20)


async def test_an_action_on_a_group_of_failing_nodes_names_them_all(server):
    async with open_console(server.connect) as console:
        await console.press("4")
        await console.see("swap fan")
        await console.press("tab", "H")
        await console.see("Heal 3 nodes?", "n[0003,0517-0518]")


@pytest.mark.parametrize("tab", "12345")
async def test_a_read_only_console_offers_and_sends_no_change(server, tab):
    changing = [action for action in ACTIONS.values() if action.needs]
    async with open_console(server.connect, (250, 200), read_only=True) as console:
        await console.press(tab)
        await console.see("read-only", without=["Loading…"])
        assert not {action.id for action in changing} & set(console.app.offered())
        for action in changing:
            await console.press(action.keys.split()[0], "y")
        await console.press("?")
        await console.see("next-pane", without=[re.compile(rf"{action.id} [│┃]") for action in changing])
    assert not server.actions


async def test_a_user_sees_only_the_actions_that_they_have():
    server = FixedServer(refusals={"suspend": "only an admin may suspend a job"})
    async with open_console(server.connect) as console:
        await console.see("x kill", without=["s suspend"])
        await console.press("s")
        await console.see("only an admin may suspend a job")
    assert not server.actions


async def test_a_rebound_key_works_and_is_the_one_shown(server):
    preferences = Preferences(keymap=Keymap({"job-kill": ["ctrl+k"]}))
    async with open_console(server.connect, preferences=preferences) as console:
        await console.see("ctrl+k kill")
        await console.press("x", "y", "ctrl+k")
        await console.see("Kill job 11?")
    assert not server.actions


async def test_the_palette_and_the_mouse_reach_actions(server):
    async with open_console(server.connect) as console:
        await console.click("notebook")
        await console.press(":", *"resume", "enter")
        await console.click("s suspend")
        await eventually(lambda: len(server.actions) == 2)
        assert [(sent.action.verb, sent.ids) for sent in server.actions] == [
            ("resume", ["13"]),
            ("suspend", ["13"]),
        ]
        await console.click("x kill")
        await console.click("n no")
        await console.see(without=["Kill job"])
        await console.click("USER")
        await console.see("USER↑")
        await console.click("render", times=2)
        await console.see("Job 14")
        await console.click("5 Queues")
        await console.see("stopped by root")


@pytest.mark.parametrize(
    "name", ["run[/", "x[b", "x[/bold]y", "[@click=app.quit]q", "$accent", "a\x1b[2Jb\nc"]
)
async def test_a_name_is_shown_as_it_is_everywhere(server, name):
    shown = name.encode("unicode_escape").decode()
    server.jobs = [replace(JOBS[0], name=name, reason=name)]
    async with open_console(server.connect, (160, 40)) as console:
        await console.see(re.compile(rf"11 +{re.escape(shown)} +ana"), f"job 11 {shown}")
        await console.press("x")
        await console.see(f"11  {shown}  (ana")
        await console.press("n", "enter")
        screen = await console.see(f"Job 11  {shown}", f"Why      {shown}")
        assert "\x1b" not in screen


async def test_an_event_leads_to_the_graphs_at_its_moment(server):
    async with open_console(server.connect) as console:
        await console.press("6")
        await console.see("HOLD_RUNNING_JOB")
        await console.press("j", "enter")
        await console.see("Job 14", "┃ event at Nov 14 22:12", "5m to Nov 14 22:13")
        await console.press("0")
        await console.see("last 5m", without=["event at"])
