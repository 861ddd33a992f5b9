"""What the agent's parts share: who they are, the loop, and the way to the server."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .bootstrap import boot_id
from .calls import Call, Refusal
from .link import HEARTBEAT_SECONDS, Link, encode
from .log import log, log_exception
from .loop import Loop, guarded
from .spool import Spool

__all__ = ["Agent", "Call", "Refusal"]

CLOCK_STEP = 0.25
PARTING_SECONDS = 3.0


class Agent:
    def __init__(self, cluster: str, node: str, folder: str, state: str, local: bool = False) -> None:
        self.cluster = cluster
        self.node = node
        self.folder = folder  # private; outlives the agent, and is emptied after a reboot
        self.state = state  # private; outlives reboots
        self.local = local  # started by the server on its own machine, without SSH
        self.delegated: str | None = None  # the cgroup of its own systemd unit, as in /proc/PID/cgroup
        self.warnings: list[str] = []  # for `corral doctor`
        self.stopped_for_good = False
        self.loop = Loop()
        self._link: Link | None = None
        self._greeted: Link | None = None
        self._reporting: Link | None = None
        self._calls: dict[tuple[Link, int], Call] = {}
        self._handlers: dict[str, tuple[Callable[..., object], bool]] = {}
        self._greeters: dict[str, Callable[[Any], object]] = {}
        self._closers: list[Callable[[], object]] = []
        self._hello_lock = threading.Lock()
        self._settings_file = os.path.join(folder, "settings.json")
        self._settings: dict[str, Any] = {}
        self._spool_folder = os.path.join(folder, "spool")
        self._spool_lock = threading.Lock()
        self._spools: dict[str, Spool] = {}
        with suppress(FileNotFoundError):
            self._spools = {kind: Spool(self._spool_folder, kind) for kind in os.listdir(self._spool_folder)}
        self._epoch = time.time() - time.monotonic()
        self._next_beat = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
        self.handle("hello", self._hello)
        self.handle("reports", self._send_reports, inline=True)
        self.handle("clock", lambda call: time.time(), inline=True)
        self.handle("shutdown", self._shut_down)

    def handle(self, op: str, handler: Callable[..., object], inline: bool = False) -> None:
        """`handler(call, **args)` gives the result. It has a thread to itself, unless it is inline."""
        self._handlers[op] = (handler, inline)

    def on_hello(self, part: str, greeter: Callable[[Any], object]) -> None:
        """`greeter(settings[part])` gives `answer[part]`. Parts are greeted in a thread, in this order."""
        self._greeters[part] = greeter

    def on_shutdown(self, closer: Callable[[], object]) -> None:
        """Runs in a thread, last added first, when the agent is stopped for good; not when it is replaced."""
        self._closers.append(closer)

    def push(self, kind: str, *bodies: object) -> None:
        """In one write. Dropped while the server is away or behind."""
        link = self._greeted
        if bodies and link and not link.congested:
            link.send(b"".join([encode({"push": kind, "body": body}) for body in bodies]))
        if self.loop.is_current and (link or not self._link):
            self._put_off_beat()

    def report(self, kind: str, body: object) -> None:
        """Kept until the server has stored it. A dict gets `age`: the seconds that it has waited."""
        with self._spool_lock:
            if kind not in self._spools:
                self._spools[kind] = Spool(self._spool_folder, kind)
                self._spools[kind].send_to(self._reporting)
        self._spools[kind].add(body)

    def attach(self, fds: tuple[int, int, int]) -> None:
        """The newest connection wins: the one before it may be a cut link that has not noticed yet."""
        if self._link:
            self._link.close()
        self._link = Link(self.loop, fds, self._receive, self._detach)

    def run(self) -> None:
        self._hello_lock.acquire()  # so that old settings cannot land after new ones
        self.loop.in_thread(self._replay_settings)
        self.loop.run()

    def retire(self) -> None:
        """Exits once the requests at hand are done, or soon in any case. Jobs go on."""
        if self._link:
            self._link.close()
        self._stop_when_quiet(time.monotonic() + PARTING_SECONDS)

    def _stop_when_quiet(self, deadline: float) -> None:
        if time.monotonic() > deadline or not (self._calls or (self._link and not self._link.flushed)):
            self.loop.stop()
        else:
            self.loop.call_later(0.005, self._stop_when_quiet, deadline)

    def _receive(self, link: Link, frame: dict[str, Any]) -> None:
        if "op" in frame:
            self._dispatch(Call(self.loop, link, frame["id"]), frame["op"], frame.get("args") or {})
        elif "ack" in frame:
            self._spools[frame["ack"]].acknowledge(frame["seq"])
        elif call := self._calls.get((link, frame["id"])):
            call.receive(frame)

    def _dispatch(self, call: Call, op: str, args: dict[str, Any]) -> None:
        if op not in self._handlers:
            call.link.send(encode({"id": call.number, "error": f"the agent has no operation {op!r}"}))
            return
        handler, inline = self._handlers[op]
        if inline:
            call.answer(op, handler, args)
            return
        self._calls[call.link, call.number] = call
        try:
            self.loop.in_thread(self._answer, call, op, handler, args)
        except RuntimeError as error:
            del self._calls[call.link, call.number]
            call.link.send(encode({"id": call.number, "error": f"the node is out of resources: {error}"}))

    def _answer(self, call: Call, op: str, handler: Callable[..., object], args: dict[str, Any]) -> None:
        try:
            call.answer(op, handler, args)
        finally:
            del self._calls[call.link, call.number]

    def _detach(self, link: Link) -> None:
        self._link = self._greeted = None
        self._report_to(None)
        for call in list(self._calls.values()):
            if call.link is link:
                call.cancel()

    def _send_reports(self, call: Call) -> None:
        self._report_to(call.link)

    def _report_to(self, link: Link | None) -> None:
        with self._spool_lock:
            self._reporting = link
            for spool in self._spools.values():
                spool.send_to(link)

    def _beat(self) -> None:
        self._put_off_beat()
        link = self._link
        if link and (link is self._greeted or self._calls):  # until it asks, the server reads the launcher
            link.send(b"\n")

    def _put_off_beat(self) -> None:
        """The sampler's push each second stands in for a heartbeat, which saves the loop a wake-up."""
        self._next_beat.cancel()
        self._next_beat = self.loop.call_later(HEARTBEAT_SECONDS, self._beat)
        epoch, self._epoch = self._epoch, time.time() - time.monotonic()
        if abs(self._epoch - epoch) > CLOCK_STEP:
            self.push("clock", None)

    def _hello(self, call: Call, settings: dict[str, Any]) -> dict[str, object]:
        with self._hello_lock:
            answer = self._greet(settings)
            self._save_settings(settings)
        self.loop.call_soon(self._welcome, call.link)
        answer["agent"] = {
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "boot_id": boot_id(),
            "python": sys.version.split()[0],
            "delegated": self.delegated,
            "warnings": self.warnings,
        }
        return answer

    def _welcome(self, link: Link) -> None:
        if link is self._link:
            self._greeted = link

    def _greet(self, settings: dict[str, Any]) -> dict[str, object]:
        return {part: greeter(settings[part]) for part, greeter in self._greeters.items() if part in settings}

    def _save_settings(self, settings: dict[str, Any]) -> None:
        if settings == self._settings:
            return
        try:
            with open(self._settings_file + ".new", "wb") as file:
                file.write(encode(settings))
            os.replace(file.name, self._settings_file)
            self._settings = settings
        except OSError as error:
            log(f"cannot save the settings: {error}")

    def _replay_settings(self) -> None:
        try:
            if os.path.exists(self._settings_file):
                with open(self._settings_file, "rb") as file:
                    self._greet(json.load(file))
        except Exception:  # they may come from another version
            log_exception("the saved settings")
        finally:
            self._hello_lock.release()

    def _shut_down(self, call: Call) -> None:
        with self._hello_lock:
            while self._closers:
                guarded(self._closers.pop())
        self.stopped_for_good = True
        self.loop.call_soon(self._stop_when_quiet, time.monotonic() + PARTING_SECONDS)
