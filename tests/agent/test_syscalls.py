"""Each call works on a Python that was built without its wrapper."""

import os
import signal
import subprocess

import pytest

from backend.agent import syscalls


@pytest.fixture(autouse=True)
def without_wrappers(monkeypatch):
    for module, name in [(os, "eventfd"), (os, "memfd_create"), (signal, "pidfd_send_signal")]:
        monkeypatch.delattr(module, name, raising=False)


def test_a_memory_file_holds_bytes_and_is_not_inherited():
    with open(syscalls.memory_file("order"), "wb", buffering=0) as file:
        file.write(b"secret")
        assert os.pread(file.fileno(), 100, 0) == b"secret"
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:order")
        assert not os.get_inheritable(file.fileno())


def test_an_eventfd_counts_and_never_blocks():
    with open(syscalls.eventfd(), "r+b", buffering=0) as counter:
        assert counter.read(8) is None
        counter.write(b"\1" * 8)
        assert counter.read(8) == b"\1" * 8


def test_a_handle_signals_its_process_while_that_lives():
    with subprocess.Popen(["sleep", "60"]) as process:
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY)
        syscalls.signal_handle(handle, signal.SIGUSR1)
    assert process.returncode == -signal.SIGUSR1
    with pytest.raises(ProcessLookupError):
        syscalls.signal_handle(handle, signal.SIGUSR1)
    os.close(handle)
