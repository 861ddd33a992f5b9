"""A cluster that Slurm or OAR schedules. The scheduler stays the authority; the ledger mirrors it."""

from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.store.ledger import Ledger

# Lazy, because the schedulers' parts build on this package.
lazy from backend.clusters.attached.cluster import AttachedCluster
lazy from backend.clusters.oar.scheduler import Oar
lazy from backend.clusters.slurm.scheduler import Slurm


def attach(settings: Settings, ledger: Ledger, fleet: Fleet) -> Cluster:
    scheduler = Slurm() if settings.config.cluster.kind == "slurm" else Oar()
    return AttachedCluster(settings, ledger, fleet, scheduler)
