"""Reads and searches jobs' output files. The agent never touches one itself: a reader does, as the user."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from .runtime import Agent, Call, Refusal

PATIENCE = 10.0
IDLE_SECONDS = 5.0
MAX_READERS = 16
MAX_STUCK = 4  # for one user
_SCRIPT = os.path.join(os.path.dirname(__file__), "output_reader.py")


class _Reader:
    def __init__(self, uid: int, gid: int | None) -> None:
        self.turn = threading.Lock()
        self.used = time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-Xutf8", _SCRIPT, str(uid), "" if gid is None else str(gid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={},
        )

    def ask(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """None if it dies or takes too long. Its user can signal it, so neither is far-fetched."""
        requests, answers = self.process.stdin, self.process.stdout
        assert requests and answers
        deadline = time.monotonic() + PATIENCE
        try:
            requests.write(json.dumps(request).encode() + b"\n")  # far less than a pipe holds
        except OSError:
            return None
        poll = select.poll()
        poll.register(answers, select.POLLIN)
        line = bytearray()
        while not line.endswith(b"\n"):
            chunk = poll.poll(max(0.0, deadline - time.monotonic()) * 1000) and answers.read(1 << 16)
            if not chunk:
                return None
            line += chunk
        self.used = time.monotonic()
        return dict(json.loads(line))

    def end(self) -> bool:
        """False if the kernel keeps it."""
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        return self.process.returncode is not None


class Outputs:
    def __init__(self, agent: Agent) -> None:
        self._loop = agent.loop
        self._lock = threading.Lock()
        self._readers: dict[tuple[int, int | None], _Reader] = {}
        self._stuck: dict[tuple[int, str], _Reader] = {}  # by user and path
        self._sweep_due = False
        agent.handle("output", self._serve)

    def _serve(self, call: Call, uid: int, gid: int | None, path: str, **request: Any) -> dict[str, Any]:
        """The rest of the arguments, and the result, are those of `output_reader.answer`."""
        if os.geteuid() not in (0, uid):
            raise Refusal(f"the agent is not root, so it cannot read the files of uid {uid}")
        if len(path) > 4096:
            raise Refusal("the path is too long")
        while True:
            reader = self._reader_for(uid, gid, path)
            if not reader.turn.acquire(timeout=PATIENCE + 1):
                raise Refusal("the node is busy reading this user's files; try again")
            try:
                if self._readers.get((uid, gid)) is not reader:  # it was ended while this request waited
                    continue
                found = reader.ask({"path": path, **request})
                if found is None:
                    self._give_up(reader, uid, gid, path)
                    raise Refusal(f"it did not answer within {PATIENCE:g} s; is its file system stuck?")
            finally:
                reader.turn.release()
            if "error" in found:
                raise Refusal(found["error"])
            return found

    def _reader_for(self, uid: int, gid: int | None, path: str) -> _Reader:
        with self._lock:
            self._stuck = {
                key: reader for key, reader in self._stuck.items() if reader.process.poll() is None
            }
            if (uid, path) in self._stuck or sum(owner == uid for owner, _ in self._stuck) >= MAX_STUCK:
                raise Refusal("an earlier read has still not returned; is its file system stuck?")
            if (uid, gid) not in self._readers:
                if len(self._readers) >= MAX_READERS:
                    raise Refusal(f"{MAX_READERS} other users are reading output there; try again")
                self._readers[uid, gid] = _Reader(uid, gid)
                self._plan_sweep()
            return self._readers[uid, gid]

    def _give_up(self, reader: _Reader, uid: int, gid: int | None, path: str) -> None:
        ended = reader.end()
        with self._lock:
            del self._readers[uid, gid]
            if not ended:
                self._stuck[uid, path] = reader

    def _plan_sweep(self) -> None:
        if self._readers and not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(IDLE_SECONDS, self._loop.in_thread, self._sweep)

    def _sweep(self) -> None:
        with self._lock:
            for owner, reader in list(self._readers.items()):
                if time.monotonic() - reader.used >= IDLE_SECONDS and reader.turn.acquire(blocking=False):
                    del self._readers[owner]
                    reader.end()
                    reader.turn.release()
            self._sweep_due = False
            self._plan_sweep()
