import sys

import pytest

from tests.support.vm import needs_vm, run_in_vm

SCRIPT = """
echo +memory +pids +io > /sys/fs/cgroup/cgroup.subtree_control
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$0" -m pytest --noconftest -q -p no:cacheprovider --assert=plain \
    -k cgroup2 tests/sampling/test_counters.py
"""


@pytest.mark.lab
@pytest.mark.timeout(900)
@needs_vm
def test_the_counters_on_cgroup_v2():
    assert "5 passed" in run_in_vm("sh", "-ec", SCRIPT, sys.executable)
