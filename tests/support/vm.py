"""The virtual machine lab: cgroup v2, two NUMA nodes and swap. Mark its tests `lab` and `needs_vm`."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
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
ANSWER_SECONDS = 300
AS_AN_AGENT = ("nice", "-n", "-10")  # or on a busy machine the guest's agent falls silent

needs_vm = pytest.mark.skipif(bool(_MISSING), reason=f"the VM lab needs {', '.join(_MISSING)}")


def _environment(**options):
    return os.environ | {f"VM_LAB_{name.upper()}": str(value) for name, value in options.items()}


def run_in_vm(*command, timeout=900, **options):
    """Returns what the command printed, and fails if it does. `init="systemd"` sets VM_LAB_INIT."""
    done = subprocess.run(
        [LAB, *map(str, command)],
        cwd=PROJECT,
        env=_environment(timeout=timeout, **options),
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


class VmNode:
    """The guest as one of `SshNodes`, on a loopback port. Calls go to `vm_guest.Guest`, not over the link."""

    address = "127.0.0.1"

    def __init__(self, folder):
        folder.mkdir()
        self.name, self.folder = folder.name, folder
        with socket.create_server((self.address, 0)) as free:
            self._port = free.getsockname()[1]
        self.known_as = f"[{self.address}]:{self._port}"
        self.ssh_options = {"HostName": self.address, "Port": self._port, "BindAddress": self.address}
        self._lab = self._control = None

    def power_on(self):
        control = str(self.folder / "control")
        with socket.create_server(control, family=socket.AF_UNIX) as listener:
            self._lab = subprocess.Popen(
                [*AS_AN_AGENT, LAB, sys.executable, "-m", "tests.support.vm_guest", self.folder],
                cwd=PROJECT,
                env=_environment(timeout=0, ssh_port=self._port, control=control),
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            listener.settimeout(ANSWER_SECONDS)
            self._control = Connection(listener.accept()[0].detach())
        self._call("boot")

    def power_off(self):
        """The guest stops once the control socket closes, so it goes even if the test is killed."""
        if self._control:
            self._control.close()
        if self._lab:
            with suppress(subprocess.TimeoutExpired):
                self._lab.wait(20)
            self._lab.terminate()
            self._lab.wait()

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *args, **options):
        self._control.send((method, args, options))
        assert self._control.poll(ANSWER_SECONDS), f"the guest does not answer {method}"
        failure, result = self._control.recv()
        assert not failure, failure
        return result
