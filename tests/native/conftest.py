import os

import pytest


@pytest.fixture
def site(module_site):
    """The module's server, left clean for the next test."""
    yield module_site
    for flag in module_site.work.glob("*.flag"):
        flag.unlink()
    module_site.reset()


@pytest.fixture
def cpus():
    """How many CPUs each local node offers."""
    count = len(os.sched_getaffinity(0))
    if count < 2:
        pytest.skip("needs two CPUs")
    return count
