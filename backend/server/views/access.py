"""What a scheduler's privacy settings hide from a caller."""

from backend.clusters.base import Cluster
from backend.model.callers import Caller
from backend.model.errors import CorralError
from backend.model.jobs import Job
from backend.store.ledger import Ledger, no_such_job


async def visible_job(ledger: Ledger, cluster: Cluster, caller: Caller, id: str) -> Job:
    """A job that is hidden from the caller looks like one that does not exist."""
    job = await ledger.find_job(id)
    if not cluster.may_see(caller, job):
        raise no_such_job(id.strip())
    return job


def must_be_open(cluster: Cluster, caller: Caller, view: str) -> None:
    if refusal := cluster.refusals(caller).get(view):
        raise CorralError(refusal)
