"""Simulated nodes that speak the real protocol over real SSH connections on loopback.

One process plays every node. It runs no job and reads no counter, but sends what an agent would: a tick a
second, and each minute's samples until they are acknowledged.
"""

import asyncio
import base64
import gc
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path

import asyncssh
import msgspec

from backend.agent.samples import METRICS, NODE, encode_block

CPUS = 32
MEMORY = 256 << 30
PHASES = 20
USAGE = {"cpu_user": 50.0, "cpu_system": 2.0, "mem_peak": 2 << 30}
encode_lines, decode = msgspec.json.Encoder().encode_lines, msgspec.json.decode


@lru_cache(maxsize=4096)
def _minute(start, seconds, is_node):
    cores = [0.9 + 0.01 * (second * 7 % 10) for second in range(seconds)]
    block = encode_block(start, cores, [(1 << 30) + (second << 20) for second in range(seconds)])
    return {
        "time": start - start % 60,
        "seconds": seconds,
        "block": base64.b64encode(block).decode(),
        "metrics": [0.95, 1.0, 1.1e9, 1.2e9] + [1234.567] * (2 * len(METRICS) - 4),
        "named": {"eth0 received": [1e6, 2e6], "eth0 sent": [1e6, 2e6]} if is_node else {},
        "loads": [[45] * CPUS, [90] * CPUS] if is_node else [],
        "usage": {} if is_node else USAGE,
    }


class Node:
    def __init__(self, name, counts):
        self.name, self.counts = name, counts
        self.send = None
        self.reporting = self.paired = False
        self.ticks = []
        self.jobs = {}
        self.unreported = {}  # the first second of each label's samples that are not in a report yet
        self.spool = {}
        self.second = int(time.time())
        self.spread = zlib.crc32(name.encode())

    def tick(self, now):
        while self.second < int(now):
            self.second = second = self.second + 1
            for label in (NODE, *self.jobs):
                self.unreported.setdefault(label, second)
            self.counts["samples"] += 1 + len(self.jobs)
            load, mem = 900 + second * 7 % 100, (1 << 30) + (second % 60 << 20)
            jobs = [(label, load, mem, second % 10**6 * 950, 2 << 30) for label in self.jobs]
            body = (second + now % 1, load * len(jobs), mem * len(jobs), MEMORY, "j" * CPUS, jobs)
            self.ticks.append({"push": "tick", "body": body})
            if not (self.paired and (second + self.spread) % 2):
                if self.send:
                    self.send(*self.ticks)
                self.ticks = []
            if second % 60 == 2 + self.spread % 30 and not self.counts["flushed"]:
                self.report(list(self.unreported), until=second - second % 60)

    def report(self, labels, until, last=False):
        minutes = []
        for label in labels:
            while (start := self.unreported[label]) < until:
                end = self.unreported[label] = min(until, start - start % 60 + 60)
                minute = _minute(start, end - start, label == NODE)
                minutes.append({**minute, "label": label, "last": last and end == until})
        if minutes:
            seq = time.monotonic_ns()
            self.spool[seq] = {"report": "samples", "seq": seq, "body": {"minutes": minutes, "age": 0}}
            if self.reporting:
                self.send(self.spool[seq])

    def hello(self, settings):
        self.paired = settings["sampling"]["paired"]
        cpus = [
            {"cpu": n, "core": n, "socket": n // 16, "numa": n // 16, "mems": [n // 16]} for n in range(CPUS)
        ]
        hardware = {"cpus": cpus, "memory": MEMORY, "containment": "cgroup2", "boot_id": "simulated"}
        return {
            "agent": {"pid": os.getpid(), "uid": 0, "boot_id": "simulated"},
            "jobs": {"hardware": hardware, "jobs": self.jobs},
            "sampling": {"time": time.time(), "unsent": []},
        }

    def check(self, disks, **_):
        return {
            "boot_id": "simulated",
            "cpus": CPUS,
            "memory": MEMORY,
            "free_memory": MEMORY // 2,
            "processes": {},
            "mounts": {},
            "paths": {path: {"size": 1 << 40, "free": 1 << 39} for path in disks},
            "commands": {},
        }

    def answer(self, op, args):
        job = (args or {}).get("job")
        if op == "hello":
            return self.hello(**args)
        if op == "check":
            return self.check(**args)
        if op == "clock":
            return time.time()
        if op == "sample_clock":
            return {"time": time.time(), "offset": 0}
        if op == "reports" and not self.reporting:
            self.reporting = True
            for frame in self.spool.values():
                self.send(frame)
        elif op == "prepare":
            held = {"frozen": False, "paused": False, "started": False, "ended": False, "known": True}
            self.jobs.setdefault(job, held)
        elif op == "start":
            self.jobs[job]["started"] = True
        elif op in ("freeze", "thaw"):
            self.jobs[job]["frozen"] = op == "freeze"
        elif op in ("end", "tally"):
            if op == "end" and self.jobs.pop(job, None) and job in self.unreported:
                self.report([job], until=self.second + 1, last=True)
                del self.unreported[job]
            return {"usage": USAGE, "tasks": [], "exit_status": None, "failures": []}
        return {"recent": [], "processes": [], "latest": {}}.get(op)


class Session(asyncssh.SSHServerSession):
    """Plays the launcher, asking for the package as a new node would, and then the agent."""

    def __init__(self, nodes, counts):
        self._nodes, self._counts = nodes, counts
        self._buffer = b""
        self._node = self._marker = None
        self._step = self._read_order

    def connection_made(self, channel):
        self._channel = channel

    def exec_requested(self, command):
        self._launcher_size = int(re.search(r"read\((\d+)\)", command)[1])
        return True

    def data_received(self, data, datatype):
        self._buffer += data
        self._step()

    def connection_lost(self, error):
        if self._node and self._node.send == self._send:
            self._node.send, self._node.reporting = None, False
            self._counts["connected"] -= 1

    def _send(self, *frames):
        if not self._channel.is_closing():
            self._channel.write(encode_lines(frames))

    def _read_order(self):
        if self._buffer[self._launcher_size :].endswith(b"\n"):
            order = decode(self._buffer[self._launcher_size :])
            self._marker, name = order["marker"].encode(), order["node"]
            self._node = self._nodes.get(name) or self._nodes.setdefault(name, Node(name, self._counts))
            self._buffer, self._step = b"", self._read_package
            self._channel.write(self._marker + b" code\n")

    def _read_package(self):
        size, _, package = self._buffer.partition(b"\n")
        if len(package) == int(size):
            self._buffer, self._step = b"", self._read_frames
            self._channel.write(self._marker + b" ready\n")

    def _read_frames(self):
        *lines, self._buffer = self._buffer.split(b"\n")
        node = self._node
        for frame in map(decode, lines):
            if "ack" in frame:
                node.spool = {seq: report for seq, report in node.spool.items() if seq > frame["seq"]}
            elif "op" in frame:
                self._send({"id": frame["id"], "result": node.answer(frame["op"], frame["args"])})
                if frame["op"] == "hello" and node.send != self._send:
                    self._counts.update(connections=1, connected=int(not node.send))
                    node.send, node.reporting = self._send, False
                elif frame["op"] == "shutdown":
                    self._channel.exit(0)


async def _serve(folder):
    nodes, counts = {}, Counter()

    class Server(asyncssh.SSHServer):
        def session_requested(self):
            return Session(nodes, counts)

    async def keep_ticking(phase):
        late = 0.75 * phase / PHASES
        while True:
            await asyncio.sleep(1.001 - (time.time() - late) % 1)
            for node in list(nodes.values())[phase::PHASES]:
                node.tick(time.time() - late)

    listener = await asyncssh.listen(
        "127.0.0.1",
        0,
        server_factory=Server,
        server_host_keys=[f"{folder}/host_key"],
        authorized_client_keys=f"{folder}/key.pub",
        encoding=None,
        line_editor=False,
    )
    ticking = asyncio.gather(*map(keep_ticking, range(PHASES)))
    print(listener.get_port(), flush=True)
    while order := (await asyncio.to_thread(sys.stdin.readline)).strip():
        if order == "flush":
            for node in nodes.values():
                node.report(list(node.unreported), until=node.second + 1)
            counts["flushed"] = counts["samples"]
        counts["unacknowledged"] = sum(len(node.spool) for node in nodes.values())
        counts["frozen"] = sum(job["frozen"] for node in nodes.values() for job in node.jobs.values())
        print(json.dumps(counts), flush=True)
    ticking.cancel()


class SimulatedNodes:
    """Nodes s1…sN."""

    def __init__(self, count):
        self.count = count

    def __enter__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="corral-simulated-"))
        for name in ("host_key", "key"):
            key = asyncssh.generate_private_key("ssh-ed25519")
            key.write_private_key(folder / name)
            key.write_public_key(folder / f"{name}.pub")
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, folder],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        port = int(self.process.stdout.readline())
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
        self.ssh_config = folder / "ssh_config"
        self.ssh_config.write_text(
            f"HostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/key\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\n"
        )
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self.folder)

    def config(self):
        return f'[cluster]\nnodes = ["s[1-{self.count}]"]\n[ssh]\nconfig = "{self.ssh_config}"\n'

    def counts(self, order="count"):
        """connected, connections (ever), samples, frozen, unacknowledged. "flush" first reports every sample,
        sets `flushed` to their number, and ends the reports of each minute."""
        print(order, file=self.process.stdin, flush=True)
        return Counter(json.loads(self.process.stdout.readline()))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(100_000, 50, 100)
    asyncio.run(_serve(sys.argv[1]))
