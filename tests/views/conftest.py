import pytest

from tests.support.stage import open_stage


@pytest.fixture
async def stage(database):
    async with open_stage(database) as stage:
        await stage.add_nodes(["n1", "n2", "n10"])
        yield stage
