"""The product on a real Slurm on cgroup v2."""

import os
import sys

import pytest

from tests.support.schedulers import SlurmLab
from tests.support.vm import needs_vm, run_in_vm

pytestmark = [
    pytest.mark.lab,
    needs_vm,
    pytest.mark.skipif(bool(SlurmLab.missing()), reason="needs Slurm's lab"),
]


@pytest.mark.timeout(1000)
def test_slurm_on_cgroup2():
    build = f"LAB_SLURM={os.environ.get('LAB_SLURM', '')}"
    said = run_in_vm("env", build, sys.executable, "-m", "tests.attached.slurm_on_cgroup2")
    print(said)
    assert "sampled and controlled" in said
