"""The contract of all drivers. `cgroup` is whichever version this machine has; the VM lab has v2."""

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager

import pytest

from tests.containment.node import Node


@contextmanager
def _node(driver, **options):
    folder = tempfile.mkdtemp(prefix="corral-test-", dir="/tmp")
    os.chmod(folder, 0o755)
    try:
        with Node(folder, driver, **options) as node:
            if driver == "cgroup" and node.driver == "processes":
                pytest.skip("needs a cgroup that this user can write to")
            yield node
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def _shared_nodes():
    nodes = {}
    with ExitStack() as stack:

        def get(driver):
            if driver not in nodes:
                nodes[driver] = stack.enter_context(_node(driver))
            return nodes[driver]

        yield get


def _lent(node):
    yield node
    node.configure()
    node.tidy()
    node.assert_nothing_left()


@pytest.fixture(params=["cgroup", "processes"])
def node(request, _shared_nodes):
    """Every test ends by checking that its jobs left nothing."""
    yield from _lent(_shared_nodes(request.param))


@pytest.fixture(params=["cgroup"])
def cgroup_node(request, _shared_nodes):
    yield from _lent(_shared_nodes(request.param))


@pytest.fixture
def new_node():
    with ExitStack() as stack:
        yield lambda driver="cgroup", **options: stack.enter_context(_node(driver, **options))


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root")
