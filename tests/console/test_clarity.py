"""What a screen must say, and must not, to someone who has never seen it."""

import asyncio

import pytest
from msgspec.structs import replace

from backend.api.jobs import ReadOutput, ShowJob
from backend.model.jobs import JobState
from console import words
from tests.console.fixed import JOBS, FixedServer, job_detail
from tests.support.console import open_console

SMALL = (80, 24)


@pytest.mark.parametrize(
    ("cpus", "flags", "shown"),
    [(1, ("underused",), ""), (2, ("underused",), "underused"), (1, ("idle", "underused"), "idle")],
)
def test_only_a_job_that_could_ask_for_less_is_called_underused(cpus, flags, shown):
    assert words.flags(replace(JOBS[0], cpus=cpus, flags=flags)) == shown


async def test_the_cpus_of_a_very_wide_job_are_not_cut():
    server = FixedServer()
    server.jobs = [replace(JOBS[0], cpu=31250.0, cpus=32000)]
    async with open_console(server.connect, SMALL) as console:
        await console.see("31250/32000")


async def test_the_way_to_the_fullest_node_and_back_is_on_a_small_screen():
    async with open_console(FixedServer().connect, SMALL) as console:
        await console.press("3")
        await console.see("M sorts by memory", without=["esc back"])
        await console.see_selection()
        await console.press("enter")
        await console.see("use on n0001", "s suspend", "esc back")


async def test_the_palette_says_why_it_lacks_an_action():
    async with open_console(FixedServer().connect, SMALL) as console:
        await console.press(":", *"drain")
        await console.see("Select a job, node or queue to get its actions.")


async def test_a_folder_in_ones_home_is_shortened(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ben")
    async with open_console(FixedServer().connect, (160, 50)) as console:
        await console.see_selection()
        await console.press("enter")
        await console.see("Folder   ~ ", "~/train.out")


class Requeueing(FixedServer):
    """As Slurm does: the first job's run ends and is renamed, and its id goes to the next run."""

    def __init__(self):
        super().__init__()
        self.requeued = asyncio.Event()
        self.first_run = replace(JOBS[0], id=f"{JOBS[0].id}~1", state=JobState.ERROR)
        self.output_of = None

    async def stream(self, request):
        if isinstance(request, ReadOutput):
            self.output_of = request.id
        if isinstance(request, ShowJob) and request.id == JOBS[0].id:
            yield job_detail(JOBS[0])
            await self.requeued.wait()
            self.jobs.append(self.first_run)
            yield job_detail(self.first_run)
        else:
            async for item in super().stream(request):
                yield item


async def test_the_screen_of_a_requeued_job_stays_with_the_run_that_it_showed():
    server = Requeueing()
    async with open_console(server.connect) as console:
        await console.see_selection()
        await console.press("enter")
        await console.see(f"Job {JOBS[0].id}  climate", "epoch 59")
        server.requeued.set()
        earlier = server.first_run.id
        await console.see(f"Job {earlier}  climate", f"job {earlier} climate", "epoch 59")
        assert server.output_of == earlier
        await console.press("escape")
        await console.see("Jobs  ", without=[f"Job {earlier}"])
