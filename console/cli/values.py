"""Readers for the values of options. Sizes and durations are in backend.model.units."""

from collections.abc import Callable, Iterable
lazy from signal import SIGRTMAX, Signals

from backend.model.errors import UsageError
from backend.model.units import parse_duration

SCHEDULERS = ("slurm", "oar")
MAX_COUNT = 1_000_000_000
MAX_SECONDS = 10 * 365 * 86400


def count(text: str) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) <= 10 and 1 <= int(digits) <= MAX_COUNT):
        raise UsageError(f"{text!r} is not a whole number from 1 to {MAX_COUNT:,}")
    return int(digits)


def seconds(text: str) -> float:
    """For options whose unit is in their name, so that a bare number is not ambiguous."""
    try:
        value = float(text)
    except ValueError:
        value = parse_duration(text)
    if not 0 <= value <= MAX_SECONDS:
        raise UsageError(f"{text!r} is not a number of seconds from 0 to ten years")
    return value


def one_of[Word: str](choices: Iterable[Word]) -> Callable[[str], Word]:
    known = {choice.lower(): choice for choice in choices}

    def read(text: str) -> Word:
        if (word := text.strip().lower()) not in known:
            raise UsageError(f"{text!r} is not one of {', '.join(known.values())}")
        return known[word]

    return read


def signal_number(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    if name.isdecimal() and len(name) <= 2 and 1 <= int(name) <= SIGRTMAX:
        return int(name)
    if f"SIG{name}" not in Signals.__members__:
        raise UsageError(f"{text!r} is not a signal; give a name such as TERM or USR1, or its number")
    return Signals[f"SIG{name}"].value
