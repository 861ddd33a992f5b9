"""What a scheduler's privacy settings hide from a caller."""

from backend.clusters.base import Cluster
from backend.model.callers import Caller
from backend.model.errors import CorralError


def must_be_open(cluster: Cluster, caller: Caller, view: str) -> None:
    if refusal := cluster.refusals(caller).get(view):
        raise CorralError(refusal)
