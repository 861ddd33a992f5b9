"""Runs in the virtual machine only, and does there what `vm.VmNode` asks."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.machine import Machine

BEAT = 0.5


def _refuse_outside_the_lab():
    if "vm_lab=1" not in Path("/proc/cmdline").read_text().split():
        raise RuntimeError("this steps the machine's clock or kills its sshd: it runs only in the VM lab")


def step_clock(seconds):
    _refuse_outside_the_lab()
    time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)


class Guest(Machine):
    """The whole machine is the node, so this cannot be made anywhere else."""

    def __init__(self, folder):
        _refuse_outside_the_lab()
        super().__init__(folder, {"": Path("/sys/fs/cgroup")})
        self._init = 1
        self._stalls = []

    def boot(self):
        """The homes are copied: later writes of the other nodes would show through here only in part."""
        lab = self.folder.parent
        self.run(f"""
            cp {lab}/etc/* /etc
            cp -a {lab}/home /homes
            mount --bind /homes {lab}/home
            mount -t tmpfs lib /var/lib
            mount -o remount,size=64m /run
            mkdir /run/sshd
            ip address add 10.0.2.15/24 dev eth0
            ip link set eth0 up""")
        self.start_sshd()
        for cpu in os.sched_getaffinity(0):
            threading.Thread(target=self._note_stalls, args=(cpu,), daemon=True).start()

    def _note_stalls(self, cpu):
        os.sched_setaffinity(0, {cpu})
        while True:
            due = time.monotonic() + BEAT
            time.sleep(BEAT)
            if (woke := time.monotonic()) > due + BEAT:
                self._stalls.append((due, woke))

    def stalls(self):
        """When one of its emulated CPUs did not run a thread that only sleeps: spans, in seconds from now."""
        now = time.monotonic()
        return [(start - now, end - now) for start, end in self._stalls]

    def pids(self, text):
        return [pid for pid in super().pids(text) if pid != os.getpid()]

    def cut(self):
        self.run("ip link set eth0 down")

    def restore(self):
        self.run("ip link set eth0 up")
        self.signal_sshd(signal.SIGCONT)

    step_clock = staticmethod(step_clock)


def serve(guest):
    (port,) = Path("/dev").glob("vport*p3")
    with Connection(os.open(port, os.O_RDWR)) as control, suppress(EOFError):
        while True:
            method, args, options = control.recv()
            try:
                answer = None, getattr(guest, method)(*args, **options)
            except Exception:
                answer = traceback.format_exc(), None
            control.send(answer)


if __name__ == "__main__":
    serve(Guest(Path(sys.argv[1])))
