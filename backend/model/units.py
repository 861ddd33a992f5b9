"""Sizes, durations, times and CPU lists, as admins type and read them."""

import re
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import groupby

from backend.agent import units
from backend.agent.units import format_duration as format_duration
from backend.agent.units import format_size as format_size
from backend.model.errors import UsageError

MAX_SIZE = 1 << 60
MAX_DURATION = 100 * 365 * 86400
MAX_CPU = 65535

_LONGEST_TEXT = 64
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}


def _cleaned(text: str, what: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise UsageError(f"{text[:20]!r}... is too long to be {what}")
    return " ".join(text.lower().split())


def parse_size(text: str) -> int:
    value = _cleaned(text, "a size")
    if re.fullmatch(_NUMBER, value):
        raise UsageError(f"{text!r} has no unit: write {value}M or {value}G")
    match = re.fullmatch(rf"{_NUMBER} ?(?:([kmgtp])(?:i?b|i)?|b|bytes?)", value)
    if not match:
        raise UsageError(f"{text!r} is not a size: write it like 512M, 4G or 1.5GiB")
    whole, _, fraction = match[1].partition(".")
    size: int = int(whole + fraction) * 1024 ** units.SIZE_UNITS.index(match[2] or "b") // 10 ** len(fraction)
    if size > MAX_SIZE:
        raise UsageError(f"{text!r} is more than the largest size, {format_size(MAX_SIZE)}")
    return size


def parse_duration(text: str) -> float:
    value = _cleaned(text, "a duration")
    if re.fullmatch(_NUMBER, value):
        raise UsageError(f"{text!r} has no unit: write {value}s, {value}m or {value}h")
    if pair := re.fullmatch(r"(\d+):(\d+)", value):
        raise UsageError(f"{text!r} is ambiguous: write {pair[1]}h{pair[2]}m or {pair[1]}m{pair[2]}s")
    part = rf"{_NUMBER} ?([a-z]+) ?"
    parts = re.findall(part, value)
    seconds: float
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", value):
        seconds = sum(
            int(n or 0) * unit for n, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    elif parts and not re.sub(part, "", value) and all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    else:
        raise UsageError(f"{text!r} is not a duration: write it like 90s, 2h, 1h30m, 1:30:00 or 2-00:00:00")
    if seconds > MAX_DURATION:
        raise UsageError(f"{text!r} is more than the longest duration, 100 years")
    return float(seconds)


def parse_when(text: str, now: float | None = None) -> float:
    """A moment: `+10m`, `22:00` (the next one), or an ISO 8601 date and time, local unless it has a zone."""
    now = time.time() if now is None else now
    value = _cleaned(text, "a time")
    if value == "now":
        return now
    if ahead := re.fullmatch(r"(?:(?:now ?)?\+|in )(.+)", value):
        return now + parse_duration(ahead[1])
    try:
        if clock := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", value):
            hour, minute, second = (int(number or 0) for number in clock.groups())
            moment = datetime.fromtimestamp(now).replace(
                hour=hour, minute=minute, second=second, microsecond=0
            )
            return (moment if moment.timestamp() > now else moment + timedelta(days=1)).timestamp()
        return datetime.fromisoformat(value.upper()).timestamp()
    except ValueError, OverflowError:
        raise UsageError(f"{text!r} is not a time: write it like +10m, 22:00 or '2030-01-31 22:00'") from None


def parse_cpu_list(text: str) -> tuple[int, ...]:
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_CPU:
            raise UsageError(f"{text[:40]!r} is not a list of CPUs: write it like 0-3,8")
    return tuple(units.parse_cpu_list(text))


def format_cpu_list(cpus: Iterable[int]) -> str:
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
