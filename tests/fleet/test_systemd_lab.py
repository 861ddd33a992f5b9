import sys

import pytest

from tests.support.vm import needs_vm, run_in_vm


@pytest.mark.lab
@needs_vm
@pytest.mark.timeout(900)
@pytest.mark.parametrize("who", ["root", "user"])
def test_neither_logout_nor_reload_nor_a_new_agent_disturbs_a_job(who):
    printed = run_in_vm(sys.executable, "-m", "tests.fleet.under_systemd", who, init="systemd")
    assert printed.count("undisturbed by") == 4 and "nothing is left" in printed
