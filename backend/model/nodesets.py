"""Node sets such as n[01-16,20]."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import prod

lazy from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from backend.model.errors import UsageError

MAX_NODES = 100_000
MAX_TEXT = 1 << 20
MAX_OPERANDS = 50
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_TERM = re.compile(r"(?:[^\[,!&^]|\[[^\]]*\])+")


def natural_key(name: str) -> tuple[str | int, ...]:
    """Sorts n2 before n10."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,30})", name)))


def _most_nodes(text: str) -> int:
    """An upper bound, found without expanding anything."""

    def length(ranges: str) -> int:
        spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
        return sum(abs(int((last or first)[:18]) - int(first[:18])) + 1 for first, last in spans)

    if re.search(r"\d{19}", "".join(re.findall(r"\[[^\[\]]*\]", text))):
        return MAX_NODES + 1
    return sum(prod(map(length, re.findall(r"\[([^\]]*)\]", term))) for term in _TERM.findall(text))


def expand(text: str) -> list[str]:
    """The names in a node set, in natural order."""
    if len(text) > MAX_TEXT:
        raise UsageError(f"a node set has at most {MAX_TEXT:,} characters")
    return list(_expand(text))


@lru_cache(maxsize=4096)
def members(text: str) -> frozenset[str]:
    """For a node set that is consulted again and again."""
    return frozenset(expand(text))


@lru_cache(maxsize=64)
def _expand(text: str) -> tuple[str, ...]:
    shown = repr(text[:60])
    tight = ",".join(re.sub(r" ?([,!&^-]) ?|(\[) | (\])", r"\1\2\3", " ".join(text.split())).split()).strip(
        ","
    )
    malformed = UsageError(f"{shown} is not a node set: write it like n1,n2 or n[01-16,20]")
    if not re.fullmatch(r"(?:[\w.,!&^-]|\[[\d,/-]+\])+", tight, re.ASCII):
        raise malformed
    if _most_nodes(tight) > MAX_NODES:
        raise UsageError(f"{shown} names more than {MAX_NODES:,} nodes")
    # Term by term, because the library's unions take quadratic time.
    has_operators = re.search(r"[!&^]", tight)
    terms = _TERM.findall(tight)
    if has_operators and len(terms) > MAX_OPERANDS:
        raise UsageError(f"a node set with !, & or ^ has at most {MAX_OPERANDS} parts")
    names: set[str] = set()
    for term in [tight] if has_operators else terms:
        if has_operators or "[" in term:
            try:
                names.update(NodeSet(term, resolver=RESOLVER_NOGROUP))
            except NodeSetException, ValueError:
                raise malformed from None
        else:
            names.add(term)
    if (not names and not has_operators) or not all(map(_NAME.fullmatch, names)):
        raise malformed
    return tuple(sorted(names, key=lambda name: (natural_key(name), name)))


def fold(names: Iterable[str]) -> str:
    unique = frozenset(names)
    return "".join(unique) if len(unique) < 2 else _fold(unique)


@lru_cache(maxsize=1024)
def _fold(names: frozenset[str]) -> str:
    return str(NodeSet(",".join(names), resolver=RESOLVER_NOGROUP))
