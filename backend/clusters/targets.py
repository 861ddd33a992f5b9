"""Finding and naming what an action is aimed at."""

from collections.abc import Collection, Sequence

from backend.model.errors import CorralError
from backend.model.jobs import Job
from backend.model.nodesets import expand, fold
from backend.store.database import DatabaseAway
from backend.store.ledger import Ledger

_SHOWN = 20


def named_nodes(ledger: Ledger, nodeset: str) -> list[str]:
    """The names in a node set. Host names match in any letter case, and are spelled as the cluster does."""
    names = expand(nodeset)
    if not all(name in ledger.nodes for name in names):
        spelled = {name.lower(): name for name in ledger.nodes}
        names = [name if name in ledger.nodes else spelled.get(name.lower(), name) for name in names]
    return list(dict.fromkeys(names))


def known_nodes(ledger: Ledger, nodeset: str) -> list[str]:
    """As `named_nodes`: at least one, and all must exist."""
    names = named_nodes(ledger, nodeset)
    if not names:
        raise CorralError(f"{nodeset[:60]!r} leaves no node")
    if unknown := [name for name in names if name not in ledger.nodes]:
        shown = fold(unknown[:_SHOWN])[:100] + ("..." if len(unknown) > _SHOWN else "")
        raise CorralError(
            f"there is no node {shown}: the nodes are {fold(ledger.nodes)[:200] or 'not known yet'}"
        )
    return names


def named_queue(name: str, queues: Collection[str]) -> str:
    matches = (
        [name] if name in queues else [queue for queue in queues if queue.lower() == name.strip().lower()]
    )
    if len(matches) != 1:
        raise CorralError(f"there is no queue {name[:40]!r}: the queues are {', '.join(queues)}")
    return matches[0]


async def job_if_known(ledger: Ledger, id: str) -> Job | None:
    """However old. Raises where the database cannot say."""
    try:
        return await ledger.find_job(id)
    except DatabaseAway:
        raise
    except CorralError:
        return None


def listed_jobs(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - _SHOWN:,} more" if len(ids) > _SHOWN else ""
    return f"{'job' if len(ids) == 1 else 'jobs'} {', '.join(ids[:_SHOWN])}{more}"
