"""The site's sensors: what agents are told of them, and the events for those that fail."""

import time
from collections import Counter

from backend.agent.samples import NODE, SensorSettings
from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet, Report
from backend.model.text import printable
from backend.server.sample_messages import SensorTrouble
from backend.store.ledger import Ledger

_MOST_COMPLAINTS = 10  # events an hour about one sensor, which may be broken on every node


class Sensors:
    def __init__(self, settings: Settings, ledger: Ledger, fleet: Fleet, cluster: Cluster) -> None:
        self._settings = settings
        self._ledger = ledger
        self._cluster = cluster
        self._complaints: Counter[tuple[int, str]] = Counter()
        fleet.on_report("sensor", SensorTrouble, self._record_trouble)

    def for_agents(self) -> list[SensorSettings]:
        return [
            {
                "name": sensor.name,
                "command": sensor.command,
                "per": sensor.per,
                "interval": float(sensor.interval),
                "timeout": float(sensor.timeout),
            }
            for sensor in self._settings.config.sensors
        ]

    async def _record_trouble(self, node: str, report: Report[SensorTrouble]) -> None:
        trouble, hour = report.body, int(time.monotonic() // 3600)
        if trouble.sensor not in (sensor.name for sensor in self._settings.config.sensors):
            return
        self._complaints = Counter({key: count for key, count in self._complaints.items() if key[0] == hour})
        if self._complaints[hour, trouble.sensor] >= _MOST_COMPLAINTS:
            return
        job = None if trouble.label == NODE else await self._cluster.find_job_of(node, trouble.label)
        message = printable(f"sensor {trouble.sensor} on {node} {trouble.message[:400]}")
        await self._ledger.commit(
            lambda change: change.event("SENSOR_FAILED", message, job=job, nodes=[node])
        )
        self._complaints[hour, trouble.sensor] += 1
