"""The filter language of the job list, such as `user:ana state:running node:n[01-04] mem>80% idle`.

A job matches when every term does. Filters choose what to kill, so whatever could be read in two ways is
refused, and a value that is not known matches no comparison, negated or not.
"""

import operator
import re
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from backend.model.errors import UsageError
from backend.model.jobs import ENDED, JobState
from backend.model.nodesets import names_in
from backend.model.units import parse_duration, parse_size

MAX_LENGTH = 8192
MAX_TERMS = 32
MAX_PATTERNS = 32
MAX_IDS = 100_000
MAX_VALUES = 200_000
FLAGS = ("idle", "underused", "near-limit", "unbalanced", "at-limit", "stale")

_STATES: dict[str, frozenset[JobState]] = {state.lower(): frozenset({state}) for state in JobState} | {
    "pending": frozenset({JobState.WAITING}),
    "held": frozenset({JobState.HOLD}),
    "finished": ENDED,
}
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_EXAMPLES = {
    "user": "user:ana",
    "state": "state:running",
    "node": "node:n[01-04]",
    "name": "name:train*",
    "queue": "queue:default",
    "id": "id:12,20-25",
    "reason": "reason:*memory*",
    "flag": "flag:idle",
    "exit": "exit:0",
    "cpu": "cpu<0.5 or cpu<10%",
    "mem": "mem>4G or mem>80%",
    "peak": "peak>4G",
    "time": "time>2h or time>90%",
    "left": "left<10m",
    "cpus": "cpus>=16",
    "nodes": "nodes>1",
}
_ALIASES = {"partition": "queue", "memory": "mem", "flags": "flag", "job": "id"}

_QUOTED = r""" "[^"]*" | '[^']*' """
_SIGN = r"(?::?[<>]=?|!=|==?|:)"
_TERM = re.compile(
    rf"""(?>(?P<no>[-!](?=\S))?)
    (?: (?>(?P<key>[a-z_]+) \s* (?P<sign>{_SIGN}) (?P<gap>\s*)
           (?P<value>(?: {_QUOTED} | \[[^\]]*\] | (?<=[\d.])\s+[kmgtp]i?b?(?!\S) | [^\s"'] )*))
      | (?![a-z_]+\s*{_SIGN}) (?P<word>{_QUOTED}|[^\s"']\S*) )
    (?:\s+|\Z)""",
    re.VERBOSE | re.IGNORECASE,
)
_ITEM = re.compile(rf"""({_QUOTED}|[^,"']+)(?:,(?!\Z)|\Z)""", re.VERBOSE)


@dataclass(frozen=True)
class OneOf:
    column: str
    values: frozenset[Any]
    negated: bool = False

    def test(self) -> Callable[[Any], object]:
        values = self.values
        if self.negated:
            return lambda value: value is not None and value not in values
        return values.__contains__


@dataclass(frozen=True)
class Overlaps:
    """For a column that holds several values."""

    column: str
    values: frozenset[str]
    negated: bool = False

    def test(self) -> Callable[[Any], object]:
        apart = self.values.isdisjoint
        return apart if self.negated else lambda values: not apart(values)


@dataclass(frozen=True)
class Like:
    """A pattern is its lower-case pieces, with anything between them."""

    column: str
    patterns: tuple[tuple[str, ...], ...]
    negated: bool = False

    def test(self) -> Callable[[Any], object]:
        match = re.compile("|".join(map(_regex, self.patterns)), re.DOTALL).fullmatch
        negated = self.negated
        return lambda text: (match(text.lower()) is None) is negated


@dataclass(frozen=True)
class Word:
    """Found anywhere in a job's id, name, user, queue or nodes."""

    text: str
    negated: bool = False
    column: str = "words"

    def test(self) -> Callable[[Any], object]:
        text, negated = self.text, self.negated
        return lambda words: (text in words.lower()) is not negated


@dataclass(frozen=True)
class Compare:
    column: str
    sign: str
    number: float

    def test(self) -> Callable[[Any], object]:
        holds, number = _TESTS[self.sign], self.number
        return lambda value: value is not None and holds(value, number)


Term = OneOf | Overlaps | Like | Word | Compare
Filter = tuple[Term, ...]


def parse(text: str, is_user: Callable[[str], bool] = lambda name: False) -> Filter:
    """`is_user` tells a user whose name has capitals from a name that was only typed in capitals."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"a filter has at most {MAX_LENGTH:,} characters")
    text, at = text.strip(), 0
    if not "".join(text.split()).isprintable():
        raise UsageError("a filter cannot hold control characters")
    terms: list[Term] = []
    while at < len(text):
        found = _TERM.match(text, at)
        if not found:
            raise UsageError(f"a quote is not closed, or has no space after it, in {text[at:][:40]!r}")
        if len(terms) == MAX_TERMS:
            raise UsageError(f"a filter has at most {MAX_TERMS} terms")
        terms.append(_keyed(found, is_user) if found["key"] else _bare(found["word"], bool(found["no"])))
        must_be_few(term.values for term in terms if isinstance(term, OneOf | Overlaps))
        if sum(len(term.patterns) for term in terms if isinstance(term, Like)) > MAX_PATTERNS:
            raise UsageError(f"a filter has at most {MAX_PATTERNS} names and patterns in all")
        at = found.end()
    return tuple(terms)


def must_be_few(values: Iterable[Sized]) -> None:
    if sum(map(len, values)) > MAX_VALUES:
        raise UsageError(f"a filter names at most {MAX_VALUES:,} nodes and ids in all")


def must_be_exact(terms: Filter) -> None:
    """For a filter that an action follows."""
    if not terms:
        raise UsageError("the filter is empty; say which jobs, such as user:ana or state:running")
    for term in terms:
        if isinstance(term, Word):
            raise UsageError(
                f"{term.text[:40]!r} alone could be part of any name, user or node, which is too loose to "
                "act on\nsay which: user:NAME, node:NAME, name:NAME or name:*PART*"
            )


def asks_for_finished(terms: Filter) -> bool:
    return any(
        term.column == "exit_status"
        or (isinstance(term, OneOf) and term.column == "state" and not term.negated and term.values & ENDED)
        for term in terms
    )


def join_words(words: Iterable[str]) -> str:
    """A command's arguments as one filter. The shell took the quotes off `name:"my job"`; they go back on."""

    def quoted(word: str) -> str:
        found = re.fullmatch(r"""([-!]?(?:name|reason)[:=])([^\s"'][^"':<>=*]*)""", word.strip(), re.I)
        others = found[2].lower().split()[1:] if found else []
        if not found or all(_is_keyword(other.lstrip("-!")) for other in others):
            return word
        return f'{found[1]}"{found[2]}"'

    return " ".join(map(quoted, words))


def _regex(pieces: Sequence[str]) -> str:
    first, *rest = map(re.escape, pieces)
    # Atomic groups keep the time linear however many stars there are.
    return first + "".join(f"(?>.*?{piece})" for piece in rest[:-1]) + (f".*{rest[-1]}" if rest else "")


def _is_keyword(word: str) -> bool:
    return word in FLAGS or word in _STATES


def _bare(word: str, negated: bool) -> Term:
    word = word.lower()
    if word in FLAGS:
        return Overlaps("flags", frozenset({word}), negated)
    if word in _STATES:
        return OneOf("state", _STATES[word], negated)
    if word[0] in "\"'":
        word = word[1:-1]
    elif word in ("-", "!") or re.search(r"[<>]|^[:=]|!$", word):
        word = ""
    if not word:
        raise UsageError("a term is not finished: write a word, or one like user:ana or mem>80%")
    return Word(word, negated)


def _keyed(found: re.Match[str], is_user: Callable[[str], bool]) -> Term:
    key = _ALIASES.get(found["key"].lower(), found["key"].lower())
    if key not in _EXAMPLES:
        raise UsageError(f"there is no filter {key[:40]!r}; there are {', '.join(_EXAMPLES)}")
    value, sign = found["value"], found["sign"].lstrip(":")
    negated = bool(found["no"]) != (sign == "!=")
    shown = found[0].strip()[:60]
    wrong = UsageError(f"{shown!r} is unfinished or wrong: write it like {_EXAMPLES[key]}")
    if not value or (re.search(r"\d\s+[a-z]+$", value, re.I) and key not in ("mem", "peak")):
        raise wrong
    if sign in _TESTS:
        column, number = _amount(key, value, wrong)
        return Compare(column, _OPPOSITE[sign] if negated else sign, number)
    if found["gap"] and key not in ("exit", "state", "flag"):
        # In `-user:$NAME idle` with NAME unset, the next term must not pass for the value.
        is_term = _is_keyword(value.lower()) or re.search(r"[:<>=]|^[-!]", value)
        if negated or is_term:
            raise wrong
    if key == "node" or (key == "nodes" and not value[0].isdigit()):
        if value[-1] in ",!&^":
            raise wrong
        names = names_in(value.strip("\"'"))
        return Overlaps("nodes", names.union(map(str.lower, names)), negated)
    items = _ITEM.findall(value)
    if ",".join(items) != value or {'""', "''"} & set(items):
        raise wrong
    return replace(_listed(key, items, is_user, wrong), negated=negated)


def _listed(
    key: str, items: list[str], is_user: Callable[[str], bool], wrong: UsageError
) -> OneOf | Overlaps | Like:
    plain = [item[1:-1] if item[0] in "\"'" else item for item in items]
    if key in ("name", "queue", "reason") or (key == "id" and any("*" in item for item in items)):
        pieces = (
            [text] if text != item else text.split("*") for item, text in zip(items, plain, strict=True)
        )
        return Like(key, tuple(tuple(piece.lower() for piece in pattern) for pattern in pieces))
    if key == "user":
        if any(re.search(r"[*?]|^[-!]", name) for name in plain):
            raise UsageError("user: takes whole names, such as user:ana,bob; -user:ana is everyone else")
        lowered = (name.lower() for name in plain if name != name.lower() and not is_user(name))
        return OneOf("user", frozenset(plain).union(lowered))
    if key == "id":
        return OneOf("id", _ids(plain, wrong))
    if key == "state":
        states = (_STATES[_completed(item, list(_STATES), "state")] for item in plain)
        return OneOf("state", frozenset().union(*states))
    if key == "flag":
        return Overlaps("flags", frozenset(_completed(item, FLAGS, "flag") for item in plain))
    if key in ("exit", "cpus", "nodes"):
        amounts = [_amount(key, item, wrong) for item in plain]
        return OneOf(amounts[0][0], frozenset(number for _, number in amounts))
    raise wrong


def _completed(start: str, choices: Sequence[str], what: str) -> str:
    fitting = [choice for choice in choices if choice.startswith(start.lower())]
    if len(fitting) != 1:
        raise UsageError(f"{start[:40]!r} is not a {what}: choose from {', '.join(fitting or choices)}")
    return fitting[0]


def _ids(items: list[str], wrong: UsageError) -> frozenset[str]:
    ids: list[str] = []
    for item in items:
        if span := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", item):
            numbers = range(int(span[1]), int(span[2]) + 1)
            if not numbers:
                raise wrong
            if len(ids) + len(numbers) > MAX_IDS:
                raise UsageError(f"id: takes at most {MAX_IDS:,} ids")
            ids.extend(map(str, numbers))
        elif re.fullmatch(r"[0-9]+(?:[_+].+)?", item):
            ids.append(item)
        else:
            raise wrong
    return frozenset(ids)


def _amount(key: str, value: str, wrong: UsageError) -> tuple[str, float]:
    """The column that a comparison is about, and its number."""
    number = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15})(%?)", value)
    if number and number[2]:
        if key not in ("cpu", "mem", "time"):
            raise wrong
        return f"{key}_fraction", float(number[1]) / 100
    if key in ("mem", "peak"):
        return "mem_peak" if key == "peak" else key, 0 if value == "0" else parse_size(value)
    if key in ("time", "left"):
        return "time_left" if key == "left" else "run_seconds", 0 if value == "0" else parse_duration(value)
    if number and key == "cpu":
        return key, float(value)
    if number and value.isdigit() and key in ("exit", "cpus", "nodes"):
        return {"exit": "exit_status", "nodes": "node_count"}.get(key, key), int(value)
    raise wrong
