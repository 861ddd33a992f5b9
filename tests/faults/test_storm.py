import subprocess
import sys

import pytest

from tests.support.corral import ROOT
from tests.support.sshd import needs_sshd
from tests.support.vm import needs_vm, run_in_vm


@pytest.mark.lab
@pytest.mark.timeout(900)
@needs_sshd
@pytest.mark.parametrize("seed", [1, 2])
def test_nothing_is_lost_run_twice_or_left_behind(seed):
    command = [sys.executable, "-m", "tests.faults", "--seed", str(seed), "--faults", "12"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "are accounted for" in done.stdout, done.stdout


@pytest.mark.lab
@pytest.mark.timeout(1000)
@needs_vm
def test_a_stepped_clock_kills_nothing_and_sampling_goes_on():
    assert "harmed nothing" in run_in_vm(sys.executable, "-m", "tests.faults.stepped_clock")
