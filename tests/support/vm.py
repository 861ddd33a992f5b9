"""The virtual machine lab: cgroup v2, two NUMA nodes and swap. Mark its tests `lab` and `needs_vm`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
LAB = PROJECT / "tests" / "labs" / "vm-lab.sh"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_MISSING = [
    name
    for name in ("qemu-system-x86_64", "busybox", "cpio", "depmod", "apt-get")
    if not shutil.which(name, path=_PATH)
]

needs_vm = pytest.mark.skipif(bool(_MISSING), reason=f"the VM lab needs {', '.join(_MISSING)}")


def run_in_vm(*command, timeout=900, **options):
    """Returns what the command printed, and fails if it does. `init="systemd"` sets VM_LAB_INIT."""
    settings = {
        f"VM_LAB_{name.upper()}": str(value) for name, value in {"timeout": timeout, **options}.items()
    }
    done = subprocess.run(
        [LAB, *map(str, command)],
        cwd=PROJECT,
        env={**os.environ, **settings},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-20000:]
    return done.stdout


def pytest_in_vm(folder, *arguments, **options):
    """Runs tests there without plugins or the conftest.py above `folder`, which take long to import."""
    quick = [
        "-pno:cacheprovider",
        "-ptimeout",
        "--timeout=0",
        "--assert=plain",
        "-W",
        "ignore::pytest.PytestConfigWarning",
    ]
    pytest_command = [sys.executable, "-m", "pytest", "-q", *quick, f"--confcutdir={folder}", *arguments]
    return run_in_vm("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *pytest_command, **options)
