import subprocess
import sys
import time

import pytest

from tests.faults import faults
from tests.faults.node_clock import STEPS
from tests.support import vm_guest
from tests.support.corral import ROOT
from tests.support.sshd import needs_sshd
from tests.support.vm import needs_vm, run_in_vm


@pytest.mark.lab
@pytest.mark.timeout(1200)
@needs_sshd
@pytest.mark.parametrize(("seed", "vm"), [(1, False), pytest.param(3, True, marks=needs_vm)])
def test_nothing_is_lost_run_twice_or_left_behind(seed, vm):
    each_once = len(faults.ALL) + len(STEPS) * vm
    command = [sys.executable, "-m", "tests.faults", f"--seed={seed}", f"--faults={each_once}"]
    command += ["--vm-node"] * vm
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and "are accounted for" in done.stdout, done.stdout
    assert all(f"'{fault.__name__}': 1" in done.stdout for fault in faults.ALL), done.stdout
    assert ("step_clock" in done.stdout) == vm


@pytest.mark.lab
@pytest.mark.timeout(1000)
@needs_vm
def test_a_step_of_the_servers_clock_kills_nothing_and_sampling_goes_on():
    assert "harmed nothing" in run_in_vm(sys.executable, "-m", "tests.faults.server_clock")


def test_nothing_of_the_guest_runs_outside_the_vm_lab(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "clock_settime", lambda *_: pytest.fail("it would have set the clock"))
    for attempt in (lambda: vm_guest.step_clock(0), lambda: vm_guest.Guest(tmp_path)):
        with pytest.raises(RuntimeError, match="only in the VM lab"):
            attempt()
