"""A cluster that Slurm or OAR schedules. The scheduler stays the authority; the ledger mirrors it."""

from backend.clusters.base import Cluster
from backend.config.schema import Settings
from backend.fleet.fleet import Fleet
from backend.store.ledger import Ledger


def attach(settings: Settings, ledger: Ledger, fleet: Fleet) -> Cluster:
    # Imported late: the schedulers' parts build on this package.
    from backend.clusters.attached.cluster import AttachedCluster
    from backend.clusters.oar.scheduler import Oar
    from backend.clusters.slurm.scheduler import Slurm

    scheduler = Slurm() if settings.config.cluster.kind == "slurm" else Oar()
    return AttachedCluster(settings, ledger, fleet, scheduler)
