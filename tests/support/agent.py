"""A real local agent and a blocking client for it. Standard library only, so it runs on Python 3.9.

with LocalAgent(tmp_path, {"jobs": {...}}) as agent:
    agent.answer["jobs"]
    agent.call("freeze", job="7")
    agent.next_report("job")
"""

import itertools
import json
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

from backend.agent.bootstrap import LOG, ROOT_RUNTIME, agent_name, resident_pid
from backend.agent.package import Package
from backend.agent.syscalls import libc

PIDFD_OPEN = 434  # not every Python wraps it
TIMEOUT = 90


class Refused(Exception):
    def __init__(self, message, event):
        super().__init__(message)
        self.message = message
        self.event = event


class Request:
    """Iterating gives the chunks; `result()` waits for the end and leaves unread ones in `chunks`."""

    def __init__(self, agent, number):
        self._agent = agent
        self._number = number
        self._last = None
        self.frames = queue.Queue()
        self.chunks = []

    def __iter__(self):
        return self

    def __next__(self):
        if self._last is None:
            frame, size = self.frames.get(timeout=TIMEOUT)
            if "chunk" in frame:
                self._agent.write({"id": self._number, "taken": size})
                return frame["chunk"]
            self._last = frame
        if "lost" in self._last:
            raise ConnectionError(f"the agent went away; its log:\n{self._agent.log()}")
        if "error" in self._last:
            raise Refused(self._last["error"], self._last.get("event"))
        raise StopIteration

    def result(self):
        self.chunks.extend(self)
        return self._last["result"]

    def input(self, value):
        self._agent.write({"id": self._number, "input": value})

    def cancel(self):
        self._agent.write({"id": self._number, "cancel": True})


class LocalAgent:
    """`popen` goes to the launcher (`user=`, say), and `prefix` before its command (`unshare`, say)."""

    def __init__(
        self,
        home,
        settings=None,
        *,
        node="n1",
        cluster=None,
        python=sys.executable,
        package=None,
        systemd=False,
        patience=30.0,
        prefix=(),
        **popen,
    ):
        self.node = node
        self.cluster = cluster or f"t{os.urandom(4).hex()}"
        self.settings = settings or {}
        self.package = package or Package()
        self.folder = os.path.join(str(home or ROOT_RUNTIME), agent_name(self.cluster, node))
        self.answer = None
        self.acknowledging = True
        self._command = [*prefix, python]
        self._options = {"folder": home and str(home), "systemd": systemd, "patience": patience}
        self._popen = popen
        self._socket = None
        self._numbers = itertools.count(1)
        self._write_lock = threading.Lock()
        self._pushes = defaultdict(queue.Queue)
        self._reports = defaultdict(queue.Queue)

    def __enter__(self):
        try:
            self.connect()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return resident_pid(self.folder)

    def connect(self):
        """Starts the agent if there is none, as a server does. Returns the answer to `hello`."""
        self.disconnect()
        self._socket, theirs = socket.socketpair()
        order = self.package.order(self.cluster, self.node, **self._options)
        with theirs:
            command = [*self._command, *self.package.arguments]
            launcher = subprocess.Popen(command, stdin=theirs, stdout=theirs, **self._popen)
        self._socket.sendall(self.package.opening(order))
        lines = self._socket.makefile("rb")
        words = (line.decode() for line in lines if order["marker"].encode() in line)
        while (said := next(words, "nothing")).split()[1:] == ["code"]:
            self._socket.sendall(self.package.archive)
        if order["folder"]:
            launcher.wait(TIMEOUT)
        else:  # as over SSH, it stays for as long as the link
            threading.Thread(target=launcher.wait, daemon=True).start()
        assert said.split()[1:] == ["ready"], f"the launcher said {said}\n{self.log()}"
        self._requests = {}
        self._reader = threading.Thread(target=self._read, args=(lines, self._requests), daemon=True)
        self._reader.start()
        self.hello()
        self.call("reports")
        return self.answer

    def hello(self, settings=None):
        self.settings = self.settings if settings is None else settings
        self.answer = self.call("hello", settings=self.settings)
        return self.answer

    def disconnect(self):
        """The server goes away; the agent stays."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._socket = None

    def kill(self):
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            _wait_for_exit(pid)
        self.disconnect()

    def restart(self):
        self.kill()
        return self.connect()

    def stop(self):
        """Shuts the agent down for good, first starting one if a killed one left things behind."""
        if not os.path.exists(self.folder):
            return
        try:
            if not (self._socket and self.pid and self._reader.is_alive()):
                self.connect()
            pid = self.pid
            self.call("shutdown")
            _wait_for_exit(pid)
        finally:
            self.kill()

    def request(self, op, /, **args):
        number = next(self._numbers)
        request = self._requests[number] = Request(self, number)
        self.write({"id": number, "op": op, "args": args})
        return request

    def call(self, op, /, **args):
        return self.request(op, **args).result()

    def next_push(self, kind, where=lambda body: True, timeout=TIMEOUT):
        return self._next(self._pushes[kind], where, timeout)

    def next_report(self, kind, where=lambda body: True, timeout=TIMEOUT):
        """The body of the next such report; those that `where` rejects are dropped."""
        return self._next(self._reports[kind], where, timeout)

    def log(self):
        with suppress(OSError), open(os.path.join(self.folder, LOG), errors="replace") as file:
            return file.read()
        return ""

    def write(self, frame):
        with self._write_lock:
            if not self._socket:
                raise ConnectionError("not connected")
            self._socket.sendall(json.dumps(frame).encode() + b"\n")

    def _next(self, bodies, where, timeout):
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while True:
                body = bodies.get(timeout=max(deadline - time.monotonic(), 0))
                if where(body):
                    return body
        raise TimeoutError(f"nothing of the kind came; the agent's log:\n{self.log()}")

    def _read(self, lines, requests):
        with suppress(OSError), lines:
            for line in lines:
                frame = json.loads(line) if line.strip() and line.endswith(b"\n") else {}
                if "id" in frame:
                    requests[frame["id"]].frames.put((frame, len(line)))
                elif "push" in frame:
                    self._pushes[frame["push"]].put(frame["body"])
                elif "report" in frame:
                    if self.acknowledging:
                        self.write({"ack": frame["report"], "seq": frame["seq"]})
                    self._reports[frame["report"]].put(frame["body"])
        for request in list(requests.values()):
            request.frames.put(({"lost": True}, 0))


def _wait_for_exit(pid):
    with suppress(ProcessLookupError):
        handle = libc("syscall", PIDFD_OPEN, pid, 0)
        select.select([handle], [], [], TIMEOUT)
        os.close(handle)
