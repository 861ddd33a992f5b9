"""Acting on nodes and queues."""

from collections.abc import AsyncIterator

from backend.api.nodes import ActOnNodes, HostKey, SetQueues, TrustNodes
from backend.api.request import Outcome
from backend.clusters.base import Cluster
from backend.clusters.targets import known_nodes, named_queue
from backend.fleet.fleet import Fleet
from backend.model.errors import UsageError
from backend.server.routes import Call, Routes
from backend.store.ledger import Ledger

MAX_REASON = 1000


class NodeRequests:
    def __init__(self, ledger: Ledger, fleet: Fleet, cluster: Cluster) -> None:
        self._ledger = ledger
        self._fleet = fleet
        self._cluster = cluster

    def routes(self) -> Routes:
        return {ActOnNodes: self._act, TrustNodes: self._trust, SetQueues: self._set_queues}

    async def _act(self, call: Call, request: ActOnNodes) -> AsyncIterator[Outcome]:
        self._cluster.must_allow(call.caller, request.action.verb)
        self._ledger.must_be_writable()
        if len(request.action.reason) > MAX_REASON:
            raise UsageError(f"a reason has at most {MAX_REASON:,} characters")
        names = known_nodes(self._ledger, request.nodes)
        async for outcome in self._cluster.act_on_nodes(call.caller, names, request.action):
            yield outcome

    async def _trust(self, call: Call, request: TrustNodes) -> AsyncIterator[HostKey]:
        self._cluster.must_allow(call.caller, "trust")
        self._ledger.must_be_writable()
        trusted = []
        async for key in self._fleet.trust(known_nodes(self._ledger, request.nodes), request.force):
            if key.trusted:
                trusted.append(key.node)
            yield key
        if trusted:
            await self._ledger.commit(
                lambda change: change.event(
                    "NODE_TRUSTED", "host key trusted", nodes=trusted, actor=call.caller.name
                )
            )

    async def _set_queues(self, call: Call, request: SetQueues) -> AsyncIterator[Outcome]:
        self._cluster.must_allow(call.caller, "queue")
        self._ledger.must_be_writable()
        queues = self._ledger.queues
        names = list(queues) if request.name is None else [named_queue(request.name, queues)]
        async for outcome in self._cluster.set_queues(call.caller, names, request.started):
            yield outcome
