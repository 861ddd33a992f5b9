import asyncio

from backend.tasks import as_finished
from tests.support.waiting import eventually


async def test_much_work_starts_over_several_turns_and_goes_on_once_its_reader_has_left():
    started = []

    async def work(number):
        started.append(number)

    results = as_finished(map(work, range(10_000)))
    await anext(results)
    await results.aclose()
    await asyncio.sleep(0)
    assert len(started) < 10_000
    await eventually(lambda: started == list(range(10_000)))
