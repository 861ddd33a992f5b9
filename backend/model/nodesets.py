"""Node sets such as n[01-16,20]."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from typing import Any

lazy from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from backend.model.errors import UsageError

MAX_NODES = 100_000
MAX_TEXT = 1 << 20
MAX_NAMES_TEXT = 4 << 20
MAX_NAME = 253
MAX_NUMBERS = 20_000
_RANGE = r"\d+(?:-\d+(?:/\d+)?)?"
_SYNTAX = re.compile(rf"(?:[\w.,!&^-]|\[{_RANGE}(?:,{_RANGE})*+\])++", re.ASCII)
_BRACKET = re.compile(r"\[[^\]]*\]")
_NUMBER = re.compile(r"(\d{1,30})")
_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME - 1}}}")
_TERM = re.compile(r"(?:[^\[,!&^]|\[[^\]]*\])+")
_OPERATORS: dict[str, Callable[[set[str], set[str]], None]] = {
    ",": set.update,
    "!": set.difference_update,
    "&": set.intersection_update,
    "^": set.symmetric_difference_update,
}


def natural_key(name: str) -> tuple[str | int, ...]:
    """Sorts n2 before n10."""
    parts: list[Any] = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts)


def _most_nodes(term: str) -> int:
    """An upper bound, found without expanding anything."""

    def length(ranges: str) -> int:
        spans = re.findall(r"(\d+)(?:-(\d+)(?:/\d+)?)?", ranges)
        return sum(abs(int(last or first) - int(first)) + 1 for first, last in spans)

    brackets = _BRACKET.findall(term)
    return MAX_NODES + 1 if re.search(r"\d{19}", "".join(brackets)) else prod(map(length, brackets))


def _must_be_small(terms: list[str], shown: str) -> None:
    """Any user's node set is expanded on the server's loop."""
    nodes = characters = numbers = 0
    for term in terms:
        count, shortest = 1, term
        if "[" in term:
            count, shortest = _most_nodes(term), _BRACKET.sub("0", term)
            numbers += max(term.count("["), len(_NUMBER.findall(shortest)))
        nodes += count
        characters += count * len(shortest)
        if nodes > MAX_NODES:
            raise UsageError(f"{shown} names more than {MAX_NODES:,} nodes")
        if len(shortest) > MAX_NAME:
            raise UsageError(f"a node's name has at most {MAX_NAME} characters")
        if numbers > MAX_NUMBERS:
            raise UsageError(f"the names with brackets in a node set hold at most {MAX_NUMBERS:,} numbers")
    if characters > MAX_NAMES_TEXT:
        raise UsageError(f"the names in {shown} have more than {MAX_NAMES_TEXT:,} characters in all")


def expand(text: str) -> list[str]:
    """The names in a node set, in natural order."""
    return sorted(sorted(names_in(text)), key=natural_key)


@lru_cache(maxsize=4096)
def members(text: str) -> frozenset[str]:
    """For a node set in the configuration, which is consulted again and again."""
    return names_in(text)


def names_in(text: str) -> frozenset[str]:
    if len(text) > MAX_TEXT:
        raise UsageError(f"a node set has at most {MAX_TEXT:,} characters")
    shown = repr(text[:60])
    tight = ",".join(re.sub(r" ?([,!&^-]) ?|(\[) | (\])", r"\1\2\3", " ".join(text.split())).split()).strip(
        ","
    )
    malformed = UsageError(f"{shown} is not a node set: write it like n1,n2 or n[01-16,20]")
    if not _SYNTAX.fullmatch(tight):
        raise malformed
    terms = _TERM.findall(tight)
    _must_be_small(terms, shown)
    # Term by term, because the library's own operators can take minutes.
    names: set[str] = set()
    *signs, trailing = _TERM.split(tight)
    if not terms or signs[0] or trailing:
        raise malformed
    for sign, term in zip(signs, terms, strict=True):
        try:
            operand = set(NodeSet(term, resolver=RESOLVER_NOGROUP)) if "[" in term else {term}
            _OPERATORS[sign if sign.strip(",") else ","](names, operand)
        except NodeSetException, ValueError, KeyError:
            raise malformed from None
        if not all(map(_NAME.fullmatch, operand)):
            raise malformed
    return frozenset(map(sys.intern, names))  # so that cached sets share their names


def fold(names: Iterable[str]) -> str:
    listed = tuple(names)  # as a key, a sixth of a set's size
    return "".join(listed) if len(listed) < 2 else _fold(listed)


@lru_cache(maxsize=1024)
def _fold(names: tuple[str, ...]) -> str:
    return str(NodeSet(",".join(set(names)), resolver=RESOLVER_NOGROUP))
