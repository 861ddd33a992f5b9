"""A job's processes in the order of their tree, for the console and the CLI alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from backend.api.jobs import Process
from backend.model.nodesets import natural_key

DEEPEST_INDENT = 12


class Descendant(NamedTuple):
    process: Process
    depth: int
    last: bool  # among its parent's children


def as_tree(processes: Sequence[Process]) -> Iterator[Descendant]:
    """Node by node, children after their parent."""
    present = {(process.node, process.pid) for process in processes}
    children: dict[tuple[str, int] | None, list[Process]] = defaultdict(list)
    for process in sorted(processes, key=lambda p: (natural_key(p.node), p.pid), reverse=True):
        parent = (process.node, process.ppid)
        children[parent if parent in present and process.ppid != process.pid else None].append(process)

    def below(parent: tuple[str, int] | None, depth: int) -> list[Descendant]:
        return [Descendant(child, depth, at == 0) for at, child in enumerate(children[parent])]

    stack = below(None, 0)
    while stack:
        yield (found := stack.pop())
        stack += below((found.process.node, found.process.pid), found.depth + 1)
