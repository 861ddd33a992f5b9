"""The same contract on cgroup v2, with swap and two NUMA nodes."""

import pytest

from tests.support.vm import needs_vm, pytest_in_vm


@pytest.mark.lab
@needs_vm
@pytest.mark.timeout(1000)
def test_the_contract_holds_on_cgroup_v2():
    printed = pytest_in_vm(
        "tests/containment",
        "tests/containment",
        "-k",
        "not processes and not test_accounts and not through_a_mapping",
        "-rs",
    )
    assert " passed" in printed
    assert "SKIPPED" not in printed, printed
