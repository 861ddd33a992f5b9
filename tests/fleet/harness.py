"""A running fleet that notes what it is told."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

from backend.config.home import Home
from backend.config.schema import Cluster, Config, Settings
from backend.config.ssh import Ssh
from backend.fleet.fleet import Fleet
from tests.support.waiting import eventually


class NotingFleet(Fleet):
    def __init__(self, home, names, ssh_config=None, *, package=None, cluster_id=None, python="python3"):
        self.cluster_id = cluster_id or f"t{os.urandom(4).hex()}"
        cluster = Cluster(transport="ssh" if ssh_config else "local", python=python)
        self.config = Config(cluster=cluster, ssh=Ssh(config=ssh_config and str(ssh_config)))
        super().__init__(Settings(self.config), Home(home), self.cluster_id, package)
        self.names, self.greetings, self.losses = list(names), [], []
        self.on_connect(self._note_greeting)
        self.on_disconnect(lambda node, reason: self.losses.append((node, reason)))
        self.set_nodes(names)

    async def _note_greeting(self, node, answer):
        self.greetings.append((node, answer))

    @asynccontextmanager
    async def running(self, stop_agents=True):
        watching = asyncio.create_task(self.run())
        try:
            yield self
        finally:
            if stop_agents:
                await self.stop_agents()
            await self.close()
            watching.cancel()

    async def all_connected(self):
        await eventually(lambda: all(map(self.connected, self.names)), "every node to be connected")

    async def failure(self, node):
        return await eventually(lambda: self.error(node), f"{node} to fail")

    async def shell(self, node, command):
        chunks = [chunk async for chunk in self.stream(node, "run", {"command": command})]
        return b"".join(map(base64.b64decode, chunks)).decode()

    async def trusted(self, nodes, force=False):
        return {key.node: (key.trusted, key.message) async for key in self.trust(nodes, force)}
