import os
import signal

import pytest
from hypothesis import settings

from tests.support.corral import Corral
from tests.support.postgres import database, dsn  # noqa: F401
from tests.support.users import installed  # noqa: F401

settings.register_profile("corral", derandomize=True, deadline=None, database=None)
settings.load_profile("corral")

for name in [name for name in os.environ if name.startswith("CORRAL_")]:
    del os.environ[name]  # a test must never reach the cluster of whoever runs it

# A run in the background or under nohup ignores these, and so would every program that a test starts.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def corral():
    """An empty home. Call `.up()`, or `.configure(...)` first."""
    with Corral() as instance:
        yield instance


@pytest.fixture(scope="module")
def cluster():
    """A running server with the nodes local1 and local2, shared by a module's tests."""
    with Corral() as instance:
        instance.configure("[cluster]\njobs_per_cpu = 8\n")
        yield instance.up("--local-nodes", "2")
