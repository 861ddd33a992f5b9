import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.lab
@pytest.mark.timeout(700)
@pytest.mark.skipif(not shutil.which("qemu-system-x86_64"), reason="needs qemu")
def test_the_counters_on_cgroup_v2():
    script = (
        f"cd {shlex.quote(str(ROOT))} &&"
        " echo +memory +pids +io > /sys/fs/cgroup/cgroup.subtree_control &&"
        f" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -m pytest --noconftest -q"
        " -p no:cacheprovider -k cgroup2 tests/sampling/test_counters.py"
    )
    done = subprocess.run([ROOT / "tests/labs/vm-lab.sh", "sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "4 passed" in done.stdout, done.stdout + done.stderr
