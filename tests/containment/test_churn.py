import os

import pytest

from tests.containment.churn import churn
from tests.support.waiting import wait_until


def descriptors(node):
    return len(os.listdir(f"/proc/{node.agent.pid}/fd"))


@pytest.mark.parametrize("count", [30, pytest.param(500, marks=pytest.mark.lab)])
def test_jobs_come_and_go_and_leave_nothing(node, count):
    before = descriptors(node)
    churn(node, count, seed=count)
    wait_until(lambda: descriptors(node) <= before + 2)
